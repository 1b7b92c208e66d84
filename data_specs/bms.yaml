# Kaggle's Bristol-Myers Squibb Molecular Translation: a drawing and its InChI string.
#
#   tfpipe shard data_specs/bms.yaml --data-dir bms -o shards
#
# For `tfpipe.load` and a captioning model, as in examples/bms.py; batches are bucketed on the string.
splits:
  train:
    files: train_labels.csv
    derive: {path: "train/{image_id[0]}/{image_id[1]}/{image_id[2]}/{image_id}.png"}
  test:
    files: sample_submission.csv
    derive: {path: "test/{image_id[0]}/{image_id[1]}/{image_id[2]}/{image_id}.png"}
holdout: {validation: 0.02}
features:
  image_id: {kind: string}
  image: {kind: image, column: path, size: [224, 384]}
  InChI: {kind: text, tokenizer: characters, max_length: 512}
