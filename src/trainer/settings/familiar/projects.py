"""Which trainer a file of settings is written for."""

from collections.abc import Collection

AXOLOTL, LLAMA_FACTORY, TRL = "axolotl", "LLaMA-Factory", "TRL"

# In order: the first two also take most of transformers' names.
_MARKS = {
    LLAMA_FACTORY: {"stage", "finetuning_type", "cutoff_len", "lora_target", "template"},
    AXOLOTL: {"sequence_len", "micro_batch_size", "num_epochs", "val_set_size", "rl"},
    TRL: {"model_name_or_path", "dataset_name", "per_device_train_batch_size", "num_train_epochs"},
}


def project_of(keys: Collection[str]) -> str | None:
    if "base_model" in keys and "datasets" in keys:
        return AXOLOTL
    return next((name for name, marks in _MARKS.items() if marks.intersection(keys)), None)
