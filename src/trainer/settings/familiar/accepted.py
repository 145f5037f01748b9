"""The names of TRL, transformers, PEFT, axolotl and LLaMA-Factory that set something here."""

from trainer.settings.familiar import conversions as c
from trainer.settings.familiar.meaning import (
    Rule,
    automatic,
    differs,
    mapped,
    no_equal,
    one_of,
    renamed,
    switch,
)

_ALWAYS_SAVED = automatic("Checkpoints are always saved, so that a stopped run can resume.")
_INT8 = differs(
    "bitsandbytes' 8 bits are not offered. quantize_base is nf4 on a GPU, or int8 on a CPU; "
    "without it the base is not quantised, and takes more memory."
)
_ON_ANSWERS, _ON_ALL = mapped(train_on="answers"), mapped(train_on="all")

_BY_NAMES = {
    # The model and the data
    "model_name_or_path": renamed("model"),
    "model_revision revision_of_model": renamed("revision"),
    "chat_template_path": renamed("chat_template"),
    "output_dir": renamed("out"),
    "dataset_name": Rule(c.dataset_name, "data"),
    "dataset_config dataset_train_split": Rule(c.part_of_dataset_name, "data"),
    "dataset_test_split": Rule(c.test_split, "val_data"),
    "dataset_text_field": renamed("text_field"),
    "val_set_size val_size": Rule(c.validation_size, "val_fraction"),
    "max_samples": renamed("max_examples"),
    "max_length max_seq_length sequence_len cutoff_len": renamed("seq_len"),
    "assistant_only_loss completion_only_loss": switch("train_on", _ON_ANSWERS, _ON_ALL),
    "train_on_inputs train_on_prompt": switch("train_on", _ON_ALL, _ON_ANSWERS),
    # Length, batches and the optimizer
    "num_train_epochs num_epochs": Rule(c.epochs, "epochs"),
    "per_device_train_batch_size micro_batch_size": Rule(c.per_device_batch, "batch_size"),
    "lr_scheduler_type lr_scheduler": Rule(c.schedule, "schedule"),
    "lr_scheduler_kwargs": Rule(c.schedule_options, "min_lr", "map"),
    "cosine_min_lr_ratio": Rule(c.min_lr_share, "min_lr"),
    "optim": Rule(c.optimizer, "optimizer"),
    "adam_beta1": renamed("beta1"),
    "adam_beta2": renamed("beta2"),
    "max_grad_norm": renamed("grad_clip"),
    # The adapter
    "use_peft": Rule(c.use_peft, "rank", "switch"),
    "r lora_r lora_rank": renamed("rank"),
    "lora_alpha": renamed("alpha"),
    "lora_dropout": renamed("lora_dropout"),
    "lora_target_modules lora_target": renamed("target_modules", "list"),
    "lora_modules_to_save additional_target": renamed("train_modules", "list"),
    "use_rslora peft_use_rslora": renamed("rslora", "switch"),
    "use_dora peft_use_dora": renamed("dora", "switch"),
    "load_in_4bit": switch("quantize_base", mapped(quantize_base="nf4")),
    "load_in_8bit": switch("quantize_base", _INT8),
    # Preferences
    "pref_beta rl_beta dpo_beta": renamed("beta"),
    "pref_ftx": renamed("sft_weight"),
    "dpo_label_smoothing": renamed("label_smoothing"),
    "kto_chosen_weight kto_desirable_weight": renamed("desirable_weight"),
    "kto_rejected_weight kto_undesirable_weight": renamed("undesirable_weight"),
    # Hardware
    "bf16": Rule(c.bf16, "dtype", "switch"),
    "fp16": switch("dtype", mapped(dtype="float16")),
    "use_cpu": switch("device", mapped(device="cpu")),
    "torch_compile": renamed("compile", "switch"),
    "full_determinism": renamed("deterministic", "switch"),
    "activation_checkpointing": renamed("gradient_checkpointing", "switch"),
    # Evaluation, checkpoints and logging
    "eval_steps": c.interval("eval_interval"),
    "logging_steps": c.interval("log_interval"),
    "eval_strategy evaluation_strategy": Rule(c.eval_strategy, "eval_interval"),
    "save_strategy": one_of(
        "save_interval",
        {"steps": mapped(), "epoch": mapped(save_each_epoch="true")},
        _ALWAYS_SAVED,
    ),
    "logging_strategy": one_of(
        "log_interval", {"steps": mapped()}, no_equal("Metrics are logged by steps: log_interval.")
    ),
    "save_total_limit": renamed("keep_checkpoints"),
}
ACCEPTED = {name: rule for names, rule in _BY_NAMES.items() for name in names.split()}

# Names of ours too, which take more values there. A value that is valid here keeps its meaning.
WIDER_THERE = {
    "max_steps": Rule(c.max_steps, "warmup_ratio"),
    "warmup_steps": Rule(c.warmup_steps, "warmup_ratio"),
    "optimizer": Rule(c.optimizer, "optimizer"),
    "save_steps": c.interval("save_interval"),
}
# Switches of ours that TRL's users follow with True or False.
SHARED_SWITCHES = ("gradient_checkpointing", "trust_remote_code", "mask_truncated_completions")
