"""The keys, data sets and defaults of TRL, and of the alignment handbook's scripts for it."""

import re

from trainer.settings.convert import METHODS
from trainer.settings.familiar.conversions import dataset_path, number, validation_size
from trainer.settings.familiar.meaning import Context, automatic, differs, is_off, mapped
from trainer.tools.convert.draft import Draft, Keys, as_text, into
from trainer.tools.convert.shared import take_template

_OF_AN_ADAPTER = {"lora_r": "16", "lora_alpha": "32", "lora_dropout": "0.05"}
_PART = differs("All of the data set is read, not a share. max_examples keeps the first N.")
_SUPERVISED = "sft"
_NAMED_METHODS = (*METHODS, "grpo")
_SIGNS = (
    ("grpo", {"reward_funcs", "num_generations"}),
    ("kto", {"desirable_weight", "undesirable_weight"}),
    ("simpo", {"simpo_gamma"}),
)


def method_and_adapter(keys: Keys, name: str) -> tuple[str, bool]:
    """TRL's command names the method, and not its file: tell by the keys, then by the names."""
    found = [method for method, signs in _SIGNS if signs & keys.left.keys()]
    words = re.findall("[a-z]+", f"{keys.text('output_dir')} {name}".lower())[::-1]
    named = [word for word in words if word in _NAMED_METHODS]
    if keys.left.keys() & {"beta", "max_prompt_length", "label_smoothing"}:
        named = [word for word in named if word != _SUPERVISED] + ["dpo"]
    return [*found, *named, _SUPERVISED][0], not is_off(keys.text("use_peft"))


def read(draft: Draft) -> None:
    keys, is_preference = draft.keys, draft.pipeline.trains_on_preferences
    draft.defaults |= {"max_length": "1024", "learning_rate": "1e-6" if is_preference else "2e-5"}
    keys.take("use_peft", into("the command"))
    if is_preference:
        draft.our_defaults["beta"] = "0.1"
        keys.take("lora_dropout", automatic("TRL turns dropout off for preferences, as we do."))
    else:
        _take_supervised_loss(draft)
    if draft.has_adapter:
        draft.defaults |= _OF_AN_ADAPTER
        if "lora_target_modules" not in keys.left:
            draft.our_defaults["target_modules"] = "q_proj,v_proj"
            draft.warnings.append(
                "PEFT picks target_modules by the model's family. q_proj,v_proj is its choice "
                "for Llama, Mistral, Qwen and Gemma."
            )
    take_template(draft, "chat_template")
    _take_mixer(draft)
    _take_mixture(draft, keys)
    _take_mixture(draft, mixture := keys.inside("dataset_mixture"))
    mixture.take_rest({"seed": automatic("The validation split is chosen by content.")})
    if not keys.left.keys() & {"eval_strategy", "evaluation_strategy"}:
        keys.take("dataset_test_split", automatic("With no eval_strategy, TRL does not read it."))


def _take_supervised_loss(draft: Draft) -> None:
    keys = draft.keys
    is_usual = keys.text("loss_type") in ("nll", "chunked_nll")
    note = "The supervised loss is cross-entropy."
    keys.take("loss_type", automatic(note) if is_usual else differs(note))
    if is_off(keys.text("assistant_only_loss")):
        keys.take("assistant_only_loss", mapped())
    if not keys.left.keys() & {"assistant_only_loss", "completion_only_loss"}:
        draft.our_defaults["train_on"] = "all"
        draft.warnings.append(
            "train_on is all, as TRL trains chats and text. If the records have `prompt` and "
            "`completion`, TRL trains only the completion: then write `train_on: answers`."
        )


def _take_mixer(draft: Draft) -> None:
    """`dataset_mixer` maps each name to a share, and `dataset_splits` are those of all."""
    if "dataset_mixer" not in draft.keys.left:
        return
    splits = as_text(draft.keys.left.get("dataset_splits", "train,test")).split(",")
    draft.keys.take("dataset_splits", into("data and val_data"))
    mixer = draft.keys.inside("dataset_mixer")
    for name in list(mixer.left):
        for split in splits:
            setting = "val_data" if "test" in split else "data"
            draft.add_source(setting, {"path": dataset_path(name, "", split)})
        mixer.take(name, into("data") if number(mixer.text(name)) == 1 else _PART)


def _take_mixture(draft: Draft, keys: Keys) -> None:
    for dataset in keys.each("datasets"):
        name = dataset.text("path") or dataset.text("id")
        config = dataset.text("name") or dataset.text("config")
        if name:
            draft.add_source("data", {"path": dataset_path(name, config, dataset.text("split"))})
        for key in ("weight", "fraction"):
            dataset.take(key, into("data") if number(dataset.text(key, "1")) == 1 else _PART)
        known = dict.fromkeys(("path", "id", "name", "config", "split"), into("data"))
        dataset.take_rest(known | {"columns": automatic("Fields that are not used are named.")})
    if size := keys.text("test_split_size"):
        keys.take("test_split_size", validation_size(size, Context({}, {})))
