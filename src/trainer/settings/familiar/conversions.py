"""The familiar names whose values have to be converted, or that depend on other names."""

import math
from typing import cast

import yaml

from trainer.settings import values as v
from trainer.settings.familiar.meaning import (
    Context,
    Fate,
    Meaning,
    Rule,
    automatic,
    differs,
    is_off,
    mapped,
    no_equal,
)
from trainer.settings.text import COMPRESSION_SUFFIXES, RECORD_SUFFIXES
from trainer.settings.urls import has_scheme

_FULL_ADAMW = ("adamw", "adamw_torch", "adamw_torch_fused", "adamw_hf", "paged_adamw_32bit")


def number(text: str) -> float:
    return cast(float, v.number().parse(text))


def count(text: str) -> int:
    return cast(int, v.integer().parse(text))


def per_device_batch(text: str, context: Context) -> Meaning:
    size = count(text)
    if "generations" in context.declared:
        return differs(
            "It counts answers, and the batch size here counts prompts: set grad_accum to "
            "this x gradient_accumulation_steps x GPUs / num_generations."
        )
    if context.processes is None:
        return differs(
            "The batch size here is for all GPUs together, and their number is not given. Set "
            "processes to that number, or batch_size to this times that number."
        )
    values = {"batch_size": str(size * context.processes)}
    return Meaning(Fate.MAPPED, values=values, defaults={"grad_accum": "1"})


def epochs(text: str, context: Context) -> Meaning:
    if "warmup_ratio" not in context.declared:
        return differs("Here `epochs` counts passes over each segment, not over all the data.")
    if (value := number(text)).is_integer():
        return mapped(epochs=str(count(text)))
    note = "Epochs are whole here. For a part of one, set max_steps."
    return differs(note, epochs=str(max(1, round(value))))


def interval(name: str) -> Rule:
    """Steps between two events, where transformers takes a value below 1 for a share of the run."""

    def read(text: str, context: Context) -> Meaning:
        if not 0 < (share := number(text)) < 1:
            return mapped(**{name: str(count(text))})
        if (steps := context.given.get("max_steps", "")).isdecimal() and int(steps):
            return mapped(**{name: str(math.ceil(int(steps) * share))})
        return no_equal(f"A share of the run needs max_steps. Otherwise set {name}, in steps.")

    return Rule(read, name)


def max_steps(text: str, _: Context) -> Meaning:
    return mapped() if text == "-1" else mapped(max_steps=text)


def warmup_steps(text: str, context: Context) -> Meaning:
    if not number(text) and "warmup_ratio" in context.given:  # transformers then takes the ratio
        return mapped()
    return mapped(warmup_ratio=text) if 0 < number(text) < 1 else mapped(warmup_steps=text)


def schedule(text: str, context: Context) -> Meaning:
    warmups = [context.given.get(name) for name in ("warmup_steps", "warmup_ratio")]
    match kind := text.lower():
        case "linear" | "cosine":
            return Meaning(Fate.MAPPED, values={"schedule": kind}, defaults={"min_lr": "0"})
        case "cosine_with_min_lr" | "cosine_warmup_with_min_lr":
            return mapped(schedule="cosine")
        case "constant_with_warmup":
            return mapped(schedule="constant")
        case "constant" if not all(is_off(warmup or "") for warmup in warmups):
            note = "There it ignores the warmup that is given, and here it would not. Remove that."
            return differs(note, schedule="constant")
        case "constant":
            defaults = {} if any(warmups) else {"warmup_steps": "0"}
            return Meaning(Fate.MAPPED, values={"schedule": kind}, defaults=defaults)
        case "warmup_stable_decay":
            return differs("Here it decays linearly, over decay_fraction.", schedule="wsd")
    return differs("The schedules are cosine, linear, wsd and constant.", schedule="cosine")


def schedule_options(text: str, context: Context) -> Meaning:
    try:
        options = yaml.load(text, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError):
        options = None
    if not isinstance(options, dict):
        raise ValueError('a map, such as {"min_lr": 1e-6}')
    if list(options) == ["min_lr"]:
        return mapped(min_lr=str(options["min_lr"]))
    if list(options) == ["min_lr_rate"]:
        return min_lr_share(str(options["min_lr_rate"]), context)
    return differs("A schedule's settings are min_lr and decay_fraction.") if options else mapped()


def min_lr_share(text: str, context: Context) -> Meaning:
    if "learning_rate" not in context.given:
        return differs("A share of the peak needs learning_rate. Otherwise set min_lr.")
    return mapped(min_lr=f"{number(text) * number(context.given['learning_rate']):.12g}")


def optimizer(text: str, context: Context) -> Meaning:
    kind = text.lower()
    if kind in _FULL_ADAMW:
        return mapped(optimizer="adamw")
    if kind == "sgd":
        return Meaning(Fate.MAPPED, values={"optimizer": kind}, defaults={"momentum": "0"})
    if kind.startswith(("adamw", "paged_adamw")):
        note = "AdamW keeps its state in 32 bits here, which takes more memory."
        return no_equal(note, optimizer="adamw")
    return differs("The optimizers are adamw, sgd and our own form of muon.", optimizer="adamw")


def bf16(text: str, context: Context) -> Meaning:
    if text.lower() == "auto":
        return Meaning(Fate.MAPPED, defaults={"dtype": "auto"})
    if v.SWITCH.parse(text):
        return mapped(dtype="bfloat16")
    return Meaning(Fate.MAPPED, defaults={"dtype": "float32"})


def dataset_path(name: str, config: str = "", split: str = "") -> str:
    """A path as it is, and any other name as that of a data set on the hub."""
    is_file = name.lower().endswith((*RECORD_SUFFIXES, *COMPRESSION_SUFFIXES, ".txt"))
    if is_file or has_scheme(name) or name.startswith("hf:"):
        return name
    if name.startswith(("/", ".", "~")) and not config and split in ("", "train"):
        return name
    return f"hf:{name}:{config}:{'' if split == 'train' else split}".rstrip(":")


def _split_of(context: Context, split: str) -> str:
    given = context.given
    return dataset_path(given["dataset_name"], given.get("dataset_config", ""), split)


def dataset_name(text: str, context: Context) -> Meaning:
    split = context.given.get("dataset_train_split", "")
    return mapped(data=dataset_path(text, context.given.get("dataset_config", ""), split))


def part_of_dataset_name(_: str, context: Context) -> Meaning:
    if "dataset_name" in context.given:
        return mapped()
    return no_equal("It goes with dataset_name. In data, write hf:NAME:CONFIG:SPLIT.")


def test_split(text: str, context: Context) -> Meaning:
    if "dataset_name" not in context.given or is_off(context.given.get("eval_strategy", "steps")):
        return part_of_dataset_name(text, context)
    if not (path := _split_of(context, text)).startswith("hf:"):
        return no_equal("A file has no splits. Set val_data or val_fraction.")
    return mapped(val_data=path)


def eval_strategy(text: str, context: Context) -> Meaning:
    if is_off(text):
        return Meaning(Fate.MAPPED, defaults={"val_fraction": "0"})
    if text.lower() not in ("steps", "epoch"):
        raise ValueError("no, steps or epoch")
    defaults = {}
    if "dataset_name" in context.given and not context.given.keys() & {"data", "val_fraction"}:
        defaults = dict(test_split("test", context).values)
    if text.lower() == "steps":
        return Meaning(Fate.MAPPED, defaults=defaults)
    note = "Fine-tuning evaluates after each epoch, and also every eval_interval steps."
    return Meaning(Fate.AUTOMATIC, note, defaults=defaults)


def validation_size(text: str, _: Context) -> Meaning:
    if number(text) < 1:
        return mapped(val_fraction=text)
    note = "A validation split is a fraction here, not a count. auto is 5%, up to 200 records."
    return differs(note, val_fraction="auto")


def use_peft(text: str, context: Context) -> Meaning:
    is_on = v.SWITCH.parse(text)
    if "tune" in context.declared:
        return mapped(tune="lora" if is_on else "full")
    return mapped() if is_on else differs("To train all weights, use `trainer sft`.")


def resume(text: str, _: Context) -> Meaning:
    if is_off(text):
        return mapped()
    return automatic(
        "The same command resumes the run in `out`. Another trainer's checkpoint cannot be "
        "resumed, but it can be the `model` of a new run."
    )


def trackers(text: str, context: Context) -> Meaning:
    parse, kept = context.declared["report_to"].parser.parse, []
    names = [name for name in v.split_texts(text) if not is_off(name)]
    for name in names:
        try:
            kept.append(str(parse(name)))
        except ValueError:
            continue
    values = {"report_to": ",".join(kept) or "none"}
    if len(kept) == len(names):
        return mapped(**values)
    return no_equal("Not all of these trackers are offered here: see --report-to.", **values)
