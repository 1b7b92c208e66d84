# Passes the macro-F1 that Demszky et al. (2020) report for BERT-base on GoEmotions, with a fifth
# of its weights and on a CPU. docs/benchmarks.md has the score and the time.
#
#   tfpipe shard data_specs/goemotions.yaml --data-dir goemotions -o shards
#   tfpipe train shards --config data_specs/goemotions.train.yaml -o run
model: sentence-transformers/all-MiniLM-L6-v2
target: labels
pooling: mean # as the model was pretrained
epochs: 2
batch_size: 64
learning_rate: 2.0e-4
# Macro-F1 weighs grief (77 rows) like neutral (14,219), so rare labels come more often.
balance: labels
temperature: 2
monitor: macro_f1
