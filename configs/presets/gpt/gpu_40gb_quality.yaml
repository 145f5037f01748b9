# For a 40 GB card.
n_layer: 20
n_head: 16
n_embd: 1024
seq_len: 768
batch_size: 4
grad_accum: 32
max_steps: 40000
