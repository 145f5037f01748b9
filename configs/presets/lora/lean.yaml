# The same 8B model, with AdamW, longer rows and a larger adapter.
model: meta-llama/Llama-3.1-8B-Instruct
rank: 8
alpha: 16
target_modules: q_proj,v_proj
optimizer: adamw
learning_rate: 2e-4
seq_len: 256
batch_size: 1
grad_accum: 16
epochs: 3
log_interval: 2
