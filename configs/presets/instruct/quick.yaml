# A first try, on the first 50 records.
max_examples: 50
epochs: 1
learning_rate: 1e-4
