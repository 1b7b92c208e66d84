# Kaggle's Jigsaw Multilingual Toxic Comment Classification (2020). The README has a whole entry.
#
#   tfpipe shard data_specs/jigsaw_multilingual.yaml --data-dir jigsaw -o shards
#   tfpipe train shards --model FacebookAI/xlm-roberta-base --target toxic --balance toxic,lang -o run
#   tfpipe predict run shards --split test --like jigsaw/sample_submission.csv -o submission.csv
splits:
  train:
    - {files: jigsaw-toxic-comment-train.csv, constants: {lang: en}}
    - {files: jigsaw-unintended-bias-train.csv, constants: {lang: en}}
    # The competition trains in English only. Add a line for each translation that you have:
    # - {files: translated-es.csv, constants: {lang: es}}
  validation: validation.csv
  test: {files: test.csv, rename: {content: comment_text}}
# By id, so that a comment and its translations are in the same fold.
folds: {count: 5, stratify: [toxic, lang], group_by: id}
features:
  id: {kind: string}
  comment_text: {kind: text, tokenizer: FacebookAI/xlm-roberta-base, max_length: 224}
  toxic: {kind: label, threshold: 0.5}  # The 2019 file holds the share of raters, not 0 or 1.
  lang: {kind: label}
