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
