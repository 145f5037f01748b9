"""The keys, data sets and defaults of axolotl."""

import json

from trainer.settings.familiar.conversions import count, dataset_path
from trainer.settings.familiar.meaning import Meaning, automatic, differs, is_off, mapped, no_equal
from trainer.settings.familiar.translation import LORA_METHODS
from trainer.tools.convert.draft import Draft, Keys, as_text, into
from trainer.tools.convert.shared import DETECTED, take_adapter_to_continue, take_template

_DEFAULTS = {
    "per_device_train_batch_size": "1",
    "num_train_epochs": "1",
    "lr_scheduler_type": "cosine",
    "sequence_len": "512",
}
_FIELDS = {
    "field_prompt": "prompt_field",
    "field_instruction": "prompt_field",
    "field_output": "response_field",
    "field_chosen": "response_field",
    "field_rejected": "rejected_field",
    "field": "text_field",
    "revision": "revision",
}
_OF_A_DATASET = dict.fromkeys(
    (
        *("field_messages", "field_system", "field_tools", "message_property_mappings", "roles"),
        *("message_field_role", "message_field_content", "ds_type"),
    ),
    DETECTED,
)
_OWN_PROMPT = differs(
    "The records' shape is detected, and the model's chat template lays them out, not this "
    "prompt format. A model with no template needs chat_template, or `trainer instruct`."
)


def method_and_adapter(keys: Keys, _name: str) -> tuple[str, bool]:
    is_text = "pretraining_dataset" in keys.left
    method = "pretraining" if is_text else keys.word("rl", "sft")
    is_reward = not is_off(keys.text("reward_model") + keys.text("process_reward_model"))
    return "reward model" if is_reward else method, "adapter" in keys.left


def read(draft: Draft) -> None:
    keys = draft.keys
    draft.defaults |= _DEFAULTS
    draft.our_defaults["warmup_ratio"] = "0.03"
    take_adapter_to_continue(draft, "lora_model_dir", "base_model")
    keys.take("base_model", mapped(model=keys.text("base_model")))
    keys.take("rl", into("the command"))
    is_lora = keys.word("adapter") in LORA_METHODS
    keys.take("adapter", into("the command") if is_lora else differs("It becomes plain LoRA."))
    if not is_off(keys.text("lora_target_linear")):
        keys.take("lora_target_linear", mapped(target_modules="all-linear"))
        keys.take("lora_target_modules", automatic("lora_target_linear takes all linear layers."))
    keys.take("lora_target_linear", mapped())
    keys.take("orpo_alpha", mapped(beta=keys.text("orpo_alpha")))
    if "batch_size" in keys.left:  # of one GPU, with its accumulation
        steps = count(keys.text("batch_size")) // count(keys.text("micro_batch_size", "1"))
        keys.take("batch_size", mapped(grad_accum=str(steps)))
    take_template(draft, "chat_template_jinja")
    if draft.template:
        keys.take("chat_template", into("chat_template"))
    take_template(draft, "chat_template")
    _take_outputs(keys)
    _take_tokens(keys)
    for key, setting in (("datasets", "data"), ("test_datasets", "val_data")):
        for dataset in keys.each(key):
            _take_dataset(draft, dataset, setting)
    draft.warnings.append("axolotl drops a record longer than sequence_len. Here it is truncated.")


def _take_outputs(keys: Keys) -> None:
    each_epoch = mapped(save_each_epoch="true")
    more = no_equal("For more than one an epoch, set save_interval.", **each_epoch.values)
    keys.take("saves_per_epoch", each_epoch if keys.text("saves_per_epoch") == "1" else more)
    trackers = ["wandb"] if "wandb_project" in keys.left else []
    trackers += [] if is_off(keys.text("use_tensorboard")) else ["tensorboard"]
    chosen = {"report_to": ",".join(trackers)} if trackers else {}
    keys.take("use_tensorboard", mapped(**chosen))
    keys.take("wandb_project", no_equal("Name the project in WANDB_PROJECT.", **chosen))


def _take_tokens(keys: Keys) -> None:
    if isinstance(tokens := keys.left.get("tokens"), list):
        keys.take("tokens", mapped(add_tokens=json.dumps(tokens)))
    own = differs(
        "The tokenizer keeps its own special tokens. That matters if this one is another."
    )
    keys.inside("special_tokens").take_rest(
        {
            "pad_token": automatic("Nothing is padded."),
            "eos_token": automatic("The end token is the one that the template ends answers with."),
            "bos_token": own,
            "unk_token": own,
        }
    )


def _take_dataset(draft: Draft, keys: Keys, setting: str) -> None:
    path, split = keys.text("path"), keys.text("split")
    if "[" in split or "+" in split:
        note = "A slice is not taken: all of the split is read. max_examples keeps the first N."
        keys.take("split", differs(note))
        split = split.partition("[")[0].partition("+")[0]
    paths = [dataset_path(path, keys.text("name"), split)] if path else []
    if "data_files" in keys.left and path in ("json", "csv", "parquet", "text", "arrow"):
        paths = as_text(keys.left["data_files"]).split(",")
        keys.take("data_files", into(setting))
    keys.take("data_files", differs("The whole split is read, not single files of it."))
    for key in ("path", "name", "split"):
        keys.take(key, into(setting))
    options = _take_fields(keys, setting)
    if isinstance(keys.left.get("type"), dict):
        options |= _take_fields(custom := keys.inside("type"), setting)
        custom.take_rest(dict.fromkeys(("format", "no_input_format"), _OWN_PROMPT))
    keys.take("type", _meaning_of_type(keys.text("type")))
    if as_text(keys.left.get("roles_to_train", "")) == "assistant":
        keys.take("roles_to_train", automatic("The loss is on assistant tokens only."))
    keys.take_rest(_OF_A_DATASET)
    for each_path in paths:
        draft.add_source(setting, {"path": each_path, **options})


def _take_fields(keys: Keys, setting: str) -> dict[str, str]:
    """A source's settings. A usual name is left to be detected, with the fields that go with it."""
    options = {}
    for key, name in _FIELDS.items():
        if (text := keys.text(key)) and text != key.removeprefix("field_"):
            options[name] = text
        keys.take(key, into(setting) if name in options else DETECTED)
    return options


def _meaning_of_type(kind: str) -> Meaning:
    if kind == "completion":
        return differs("Each text is one record, and a long one is truncated, not split.")
    return DETECTED if kind.startswith("chat_template") else _OWN_PROMPT
