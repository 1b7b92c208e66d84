# Pictures in one folder for each class: train/dress/1.jpg, validation/hat/2.png, and so on.
#
#   tfpipe shard data_specs/image_folder.yaml --data-dir pictures -o shards
#   tfpipe train shards --model timm/resnet18.a1_in1k --target label --augment flip -o run
#   tfpipe predict run pictures/validation -o predictions.csv
#
# With a single folder, keep only `train` and add `holdout: {validation: 0.2, stratify: label}`.
splits:
  train: {folder: train}
  validation: {folder: validation}
features:
  path: {kind: string}
  image: {kind: image, column: path, size: 224}
  label: {kind: label, column: folder}
