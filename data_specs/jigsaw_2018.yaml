# Kaggle's Toxic Comment Classification Challenge (2018): English comments, six labels.
#
#   tfpipe shard data_specs/jigsaw_2018.yaml --data-dir jigsaw-2018 -o shards
#   tfpipe train shards --target labels -o run
#   tfpipe predict run shards --split test --like jigsaw-2018/sample_submission.csv -o submission.csv
#
# `--target toxic` learns one of the six. The tokenizer suits any uncased English BERT.
splits:
  train: train.csv
  test: test.csv
holdout: {validation: 0.1, stratify: toxic}
features:
  id: {kind: string}
  comment_text: {kind: text, tokenizer: sentence-transformers/all-MiniLM-L6-v2, max_length: 256}
  toxic: {kind: label, classes: [0, 1]}
  labels:
    kind: multilabel
    columns: [toxic, severe_toxic, obscene, threat, insult, identity_hate]
