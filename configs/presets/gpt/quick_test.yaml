# A short run to try data and set-up on a GPU.
n_layer: 6
n_head: 6
n_embd: 384
seq_len: 256
batch_size: 8
grad_accum: 8
max_steps: 1000
