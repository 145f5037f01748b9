"""What the files of all three projects have in common."""

from trainer.settings.convert import PREFERENCE_LOSSES
from trainer.settings.familiar import conversions
from trainer.settings.familiar.accepted import WIDER_THERE
from trainer.settings.familiar.meaning import Rule, automatic, differs, mapped, one_of, renamed
from trainer.settings.familiar.translation import RULES
from trainer.tools.convert.draft import Draft

# Those of transformers' Trainer, which all three use.
DEFAULTS = {
    "per_device_train_batch_size": "8",
    "gradient_accumulation_steps": "1",
    "num_train_epochs": "3",
    "learning_rate": "5e-5",
    "lr_scheduler_type": "linear",
    "seed": "42",
}
_SAME = (
    *("learning_rate", "weight_decay", "warmup_ratio", "seed", "trust_remote_code", "beta"),
    *("label_smoothing", "simpo_gamma", "desirable_weight", "undesirable_weight"),
)
LOSS = one_of(
    "loss",
    {loss: mapped(loss=loss) for loss in ("sigmoid", *PREFERENCE_LOSSES)},
    differs("The losses are sigmoid, ipo, simpo, orpo and kto.", loss="sigmoid"),
)
DETECTED = automatic("Found from the records under the usual names: check with `trainer inspect`.")
_CHECKPOINTING = automatic("It is used for as few layers as memory allows.")
FILE_RULES: dict[str, Rule] = {
    **RULES,
    **WIDER_THERE,
    **{name: renamed(name) for name in _SAME},
    "gradient_accumulation_steps": renamed("grad_accum"),
    "early_stopping_patience": renamed("patience"),
    "dtype": RULES["torch_dtype"],
    "num_processes": renamed("processes"),
    "report_to": Rule(conversions.trackers, "report_to", "list"),
    "gradient_checkpointing": one_of("gradient_checkpointing", {}, _CHECKPOINTING),
    "activation_checkpointing": one_of("gradient_checkpointing", {}, _CHECKPOINTING),
}


def take_template(draft: Draft, key: str) -> None:
    """Account for a chat template, which is Jinja text or the name of one of theirs."""
    text = draft.keys.text(key)
    if "{%" in text or "{{" in text:
        draft.template = text
        meaning = differs("A template is a file here. Pass --out, and it is written beside that.")
    elif text.startswith("tokenizer_default"):
        meaning = automatic("The model's own chat template is used.")
    else:
        meaning = differs(
            "The model's own chat template is used, which for a chat model is usually the one "
            "named. For another, or if the model has none, set chat_template to a Jinja file."
        )
    draft.keys.take(key, meaning)


def take_adapter_to_continue(draft: Draft, key: str, model_key: str) -> None:
    """An adapter to start from is our `model`, and their model is its base."""
    if adapter := draft.keys.text(key):
        note = "Its rank and layers must suit the adapter's settings here: check with --dry-run."
        draft.keys.take(key, differs(note, model=adapter))
        draft.keys.take(model_key, mapped(base_model=draft.keys.text(model_key)))
