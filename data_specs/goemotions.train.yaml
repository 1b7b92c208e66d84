# tfpipe train shards --config data_specs/goemotions.train.yaml -o run
#
# For the shards of goemotions.yaml. docs/benchmarks.md has the time and the score.
model: sentence-transformers/all-MiniLM-L6-v2
target: labels
pooling: mean
epochs: 2
batch_size: 64
learning_rate: 2e-4
# Rare emotions count as much as common ones in macro-F1, so they are drawn more often.
balance: labels
temperature: 2
monitor: macro_f1
