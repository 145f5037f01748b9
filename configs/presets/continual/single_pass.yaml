# Sees each token once, at a constant rate: for more data than there is time for.
epochs: 1
steps_per_epoch: auto
