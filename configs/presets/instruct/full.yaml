# All records, slowly.
max_examples: 0
epochs: 10
learning_rate: 1e-5
