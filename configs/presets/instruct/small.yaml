# The first 200 records.
max_examples: 200
epochs: 3
learning_rate: 5e-5
