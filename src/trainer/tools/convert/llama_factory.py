"""The keys, data sets and defaults of LLaMA-Factory."""

import json
from pathlib import Path

from trainer.errors import InputError, first_line
from trainer.settings.familiar.conversions import count, dataset_path
from trainer.settings.familiar.meaning import automatic, differs, mapped
from trainer.settings.familiar.translation import LORA_METHODS
from trainer.tools.convert.draft import Draft, Keys, as_text, into, noted
from trainer.tools.convert.reading import Value
from trainer.tools.convert.shared import DETECTED, take_adapter_to_continue, take_template

_INDEX = "dataset_info.json"
_COLUMNS = {
    "prompt": ("prompt_field", "instruction"),
    "response": ("response_field", "output"),
    "chosen": ("response_field", "chosen"),
    "rejected": ("rejected_field", "rejected"),
    "kto_tag": ("label_field", "kto_tag"),
}
_FOUND_AS = {
    "query": ("input", "context"),
    "messages": ("messages", "conversations", "conversation"),
    "system": ("system", "system_prompt"),
    "history": ("history", "chat_history"),
    "tools": ("tools", "functions"),
}


def method_and_adapter(keys: Keys, _name: str) -> tuple[str, bool]:
    return keys.word("stage", "sft"), keys.word("finetuning_type") not in ("full", "freeze")


def read(draft: Draft) -> None:
    keys = draft.keys
    draft.defaults["cutoff_len"] = "2048"
    if draft.has_adapter:
        alpha = 2 * count(keys.text("lora_rank", "8"))
        draft.defaults |= {"lora_rank": "8", "lora_alpha": str(alpha), "lora_target": "all"}
    if draft.pipeline.trains_on_preferences:
        draft.defaults["pref_beta"] = "0.1"
        if keys.word("pref_loss") == "orpo":
            draft.our_defaults["train_on"] = "answers"
    keys.take("stage", into("the command"))
    nearest = differs(f"It trains {'plain LoRA' if draft.has_adapter else 'all weights'} instead.")
    is_offered = keys.word("finetuning_type") in (*LORA_METHODS, "full")
    keys.take("finetuning_type", into("the command") if is_offered else nearest)
    take_adapter_to_continue(draft, "adapter_name_or_path", "model_name_or_path")
    take_template(draft, "template")
    _take_quantization(keys)
    folder = Path(keys.text("dataset_dir", "data"))
    keys.take("dataset_dir", into("data"))
    for key, setting in (("dataset", "data"), ("eval_dataset", "val_data")):
        _take_datasets(draft, key, setting, folder)
    keys.take("interleave_probs", mapped(data_weights=as_text(keys.left.get("interleave_probs"))))


def _take_quantization(keys: Keys) -> None:
    nf4 = mapped(quantize_base="nf4")
    other = differs("The base is not quantised: quantize_base is nf4, or on a CPU int8.")
    keys.take("quantization_bit", nf4 if keys.text("quantization_bit") == "4" else other)
    is_same = keys.word("quantization_method") in ("bnb", "bitsandbytes")
    note = "4 bits are bitsandbytes' NF4 here."
    keys.take("quantization_method", automatic(note) if is_same else differs(note))


def _take_datasets(draft: Draft, key: str, setting: str, folder: Path) -> None:
    if key not in draft.keys.left:
        return
    names = [name.strip() for name in as_text(draft.keys.left[key]).split(",")]
    index = _read_index(folder / _INDEX)
    for name in names:
        source = {"path": str(folder / f"{name}.json")}
        if name in index:
            source |= _source(Keys(index[name], draft.account, f"{_INDEX}: {name}."), folder)
        draft.add_source(setting, source)
    meaning = into(setting)
    if missing := [name for name in names if name not in index]:
        meaning = noted(
            meaning,
            f"The paths of {', '.join(missing)} are guesses: no {folder / _INDEX} lists them. "
            "Convert in the folder that LLaMA-Factory runs in, or correct the paths.",
        )
    draft.keys.take(key, meaning)


def _read_index(path: Path) -> dict[str, Value]:
    try:
        index = json.loads(path.read_bytes(), parse_int=str, parse_float=str)
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"cannot read {path}: {first_line(error)}") from None
    if not isinstance(index, dict):
        raise InputError(f"{path} does not list data sets by name.")
    return index


def _source(keys: Keys, folder: Path) -> dict[str, str]:
    source = {}
    if name := keys.text("hf_hub_url"):
        source["path"] = dataset_path(name, keys.text("subset"), keys.text("split"))
    elif name := keys.text("file_name"):
        source["path"] = str(folder / name)
    if limit := keys.text("num_samples"):
        source["max_examples"] = limit
    keys.take("num_samples", differs("The first so many records are read, not a random sample."))
    columns = keys.inside("columns")
    for column, (setting, usual) in _COLUMNS.items():
        if (text := columns.text(column, usual)) != usual:
            source[setting] = text
        columns.take(column, into("data"))
    for column, usual_names in _FOUND_AS.items():
        unread = differs("A field of this name may not be read: check with `trainer inspect`.")
        columns.take(column, DETECTED if columns.text(column) in usual_names else unread)
    columns.take_rest({})
    known = dict.fromkeys(("formatting", "ranking", "tags"), DETECTED)
    if "path" in source:
        places = ("hf_hub_url", "ms_hub_url", "om_hub_url", "file_name", "subset", "split")
        known |= dict.fromkeys(places, into("data"))
    keys.take_rest(known)
    return source
