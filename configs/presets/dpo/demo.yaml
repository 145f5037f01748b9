# About a minute on a CPU: a small chat model learns to answer in a word or two.
# Short answers are unlikely under it, so the supervised loss has to raise them.
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: builtin:brevity
val_fraction: 0.2
epochs: 2
grad_accum: 4
sft_weight: 1
learning_rate: 5e-4
log_interval: 2
sample_prompt: What is the capital of Italy?
sample_tokens: 40
