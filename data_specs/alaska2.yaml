# Kaggle's ALASKA2 Image Steganalysis: a cover picture, or one of three ways to hide a message.
#
#   tfpipe shard data_specs/alaska2.yaml --data-dir alaska2 -o shards
#   tfpipe train shards --model timm/resnet18.a1_in1k --target method --fold 0 --augment flip,rotate -o run
#   tfpipe predict run shards --split test --tta flip --like alaska2/sample_submission.csv \
#     --columns Label=method:JMiPOD+method:JUNIWARD+method:UERD -o submission.csv
#
# The signal is in the JPEG coefficients, so the pictures are cropped, never resized.
splits:
  train: {folder: [Cover, JMiPOD, JUNIWARD, UERD], derive: {method: "{folder}"}}
  test: {folder: Test}
# The four folders hold versions of the same pictures, under the same names.
folds: {count: 5, group_by: name}
features:
  name: {kind: string}
  image: {kind: image, column: path, crop: 512}
  method: {kind: label, classes: [Cover, JMiPOD, JUNIWARD, UERD]}
