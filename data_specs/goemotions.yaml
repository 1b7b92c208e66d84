# GoEmotions (Demszky et al., 2020): Reddit comments with 28 emotion labels, several a row.
#
#   tfpipe shard data_specs/goemotions.yaml --data-dir goemotions -o shards
#   tfpipe train shards --config data_specs/goemotions.train.yaml -o run
#
# The files hold label numbers; their names are the lines of the data set's list of emotions.
splits:
  train: {files: train.tsv, header: [text, labels, id]}
  validation: {files: dev.tsv, header: [text, labels, id]}
features:
  id: {kind: string}
  text: {kind: text, tokenizer: sentence-transformers/all-MiniLM-L6-v2, max_length: 64}
  labels: {kind: multilabel, separator: ","}
