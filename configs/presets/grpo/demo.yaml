# About a minute on a CPU: a small chat model learns to answer with just the right word.
# f1 gives partial credit for the right word in a long answer, and more as the answer gets shorter.
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: builtin:errands
reward: f1
val_fraction: 0.2
max_new_tokens: 12
epochs: 2
grad_accum: 4
learning_rate: 1e-3
eval_interval: 10
sample_prompt: On Friday, Peter bought some apples. Who went shopping?
sample_tokens: 12
