"""A result's model card: first what its user needs, then how it was made.

It names no folder and no time, so equal runs have equal cards.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import yaml

from trainer.reporting import card_usage
from trainer.reporting.command_line import Shorten, command_line
from trainer.reporting.markdown import code, fenced
from trainer.reporting.outcome import warning_of
from trainer.reporting.scores import change_in_words
from trainer.reporting.short_paths import short_names
from trainer.runs.folder import ADAPTER_CONFIG
from trainer.runs.manifest import RECORD_LIMIT, Manifest
from trainer.settings.declare import Declaration
from trainer.settings.sources import paths_of

_HASHED = {
    "model": "Base model",
    "adapter": "Starting adapter",
    "model_factory": "Model code",
    "reward": "Rewards",
    "data": "Training data",
    "val_data": "Validation data",
    "tokenizer": "Tokenizer",
}
_OWN_HASH = "These weights"
_LOSSES = {
    "initial_val_loss": "Validation loss before training",
    "loss": "Training loss of the last step",
    "val_loss": "Validation loss",
    "probe_loss": "Probe loss",
}
_ORIGIN = "## Base model and licence"


def model_card(
    run: Manifest, declared: Mapping[str, Declaration], saved: Mapping[str, Any] | None = None
) -> str:
    """The README.md of a run's result, or of a model that it saved on the way.

    `saved` describes that model as a result does, and has its `step`.
    """
    result, short = saved or run.result or {}, short_names(run, declared)
    is_adapter, base = ADAPTER_CONFIG in result["files"], _base_name(run)
    hashes = {label: run.inputs[key] for key, label in _HASHED.items() if run.inputs.get(key)}
    hashes[_OWN_HASH] = result["weights_sha256"]
    command, warning = command_line(run, declared, short), warning_of(result.get("outcome"))
    scores = _scores(run, result)
    sections = [
        f"---\n{yaml.safe_dump(_metadata(run, is_adapter=is_adapter))}---",
        f"# {'An adapter' if is_adapter else 'A model'} from `trainer {run.pipeline}`",
        _what_it_is(run, declared, short),
        *([f"**Warning.** {warning}"] if warning else []),
        "## Use",
        *card_usage.usage(run, result["files"], short, is_chat="prompt_field" in declared),
        _ORIGIN,
        _listed(_origin(run, short)) if base else "It has no base model, and states no licence.",
        *(["## Scores", _listed(scores)] if scores else []),
        "## Training",
        _listed(_length(run, saved)),
        "## SHA-256",
        _listed({label: f"`{digest}`" for label, digest in hashes.items()}),
        "## Settings",
        *(["These are the settings of the whole run."] if saved else []),
        command.promise,
        fenced(command.text, "sh"),
        _machine(run),
    ]
    return "\n\n".join(sections) + "\n"


def merged_card(card: str, quantize: str | None, weights_sha256: str) -> str:
    """Adapt a result's card to a transformers export of it, which may be merged or converted."""
    merged = card.replace("library_name: peft", "library_name: transformers", 1)
    merged = merged.replace("base_model_relation: adapter", "base_model_relation: finetune", 1)
    merged = merged.replace("# An adapter from", "# A model with an adapter from", 1)
    merged = card_usage.for_merged(merged)
    changes = ["merged with its base model"] if merged != card else []
    if weights_sha256 not in card:
        theirs = "The adapter" if changes else "The weights that the run saved"
        own = f"- {_OWN_HASH}: `{weights_sha256}`\n- {theirs}:"
        merged = merged.replace(f"- {_OWN_HASH}:", own, 1)
    if quantize:
        changes.append(f"in {quantize}")
    note = f"\n## This copy\n\nIt holds that result {', '.join(changes)}.\n"
    return merged + note if changes else merged


def published_card(card: str, repository: str, base: str | None, ggufs: Sequence[str]) -> str:
    """Adapt a card to its place on the hub. `base` is the name there of a base that was local.

    Of a card that is not ours, at most the metadata changes.
    """
    card = card.replace(card_usage.NAME_LINE, f'name = "{repository}"', 1)
    title = f"# {repository.rpartition('/')[2]}\n\n\\1. "
    card = re.sub(r"^# (An? [a-z ]+ from `trainer \w+`)\n\n", title, card, count=1, flags=re.M)
    if base:
        card = card.replace(
            f"{_ORIGIN}\n\n", f"{_ORIGIN}\n\n- On the hub, its base is `{base}`\n", 1
        )
        if card.startswith("---\n") and not re.search("^base_model:", card, re.M):
            card = card.replace("---\n", f"---\n{yaml.safe_dump({'base_model': base})}", 1)
    if ggufs:
        said = (
            "`llama-cli -m FILE` runs a model. An adapter needs its base as GGUF too: "
            "`llama-cli -m BASE.gguf --lora FILE`."
        )
        names = "\n".join(f"- {code(name)}" for name in ggufs)
        card = card.replace(_ORIGIN, f"## GGUF for llama.cpp\n\n{names}\n\n{said}\n\n{_ORIGIN}", 1)
    return card


def _base_name(run: Manifest) -> str | None:
    name = run.settings.get("base_model" if "adapter" in run.inputs else "model")
    return name if run.inputs.get("model") else None


def _metadata(run: Manifest, *, is_adapter: bool) -> dict[str, Any]:
    """The front matter, by which the hub files a model."""
    header = {"pipeline_tag": "text-generation", **(run.card or {}).get("license", {})}
    if not run.settings.get("model_factory"):
        header["library_name"] = "peft" if is_adapter else "transformers"
    if (base := _base_name(run)) and run.inputs.get("revision"):
        header |= {
            "base_model": base,
            "base_model_relation": "adapter" if is_adapter else "finetune",
        }
    found = (re.match(r"hf:([\w.-]+/[\w.-]+)", path) for path in paths_of(run.settings["data"]))
    if datasets := list(dict.fromkeys(name[1] for name in found if name)):
        header["datasets"] = datasets
    return header


def _what_it_is(run: Manifest, declared: Mapping[str, Declaration], short: Shorten) -> str:
    names = [code(short(path)) for path in paths_of(run.settings["data"])]
    data = ", ".join(names) if len(names) <= 3 else f"{len(names)} sources"
    if not (base := _base_name(run)):
        return f"It is a language model trained from scratch on {data}."
    if run.has_rewards:
        how = "tuned by reinforcement learning on the prompts of"
    elif "rejected_field" in declared:
        how = "tuned on the preferences of"
    else:
        how = "fine-tuned on" if "prompt_field" in declared else "trained further on the text of"
    return f"It is {code(short(base))}, {how} {data}."


def _origin(run: Manifest, short: Shorten) -> dict[str, str]:
    base, revision = str(_base_name(run)), run.inputs.get("revision")
    facts = {"Base model": code(f"{base}@{revision}" if revision else short(base))}
    if "adapter" in run.inputs:
        facts["Starting adapter"] = code(short(run.settings["model"]))
    if terms := (run.card or {}).get("license"):
        link = f" (<{terms['license_link']}>)" if "license_link" in terms else ""
        name = code(terms.get("license_name", terms["license"]))
        said = f"{name}{link}, as the base model's card states. The data may have terms of its own"
    else:
        said = "unknown. Check the terms of the base model and of the data"
    return facts | {"Licence": said}


def _scores(run: Manifest, result: Mapping[str, Any]) -> dict[str, str]:
    scores = {
        f"Validation score {code(metric)}": change_in_words(values)
        for metric, values in result.get("metrics", {}).items()
    }
    losses = {} if run.has_rewards else _LOSSES
    return scores | {
        label: f"{result[key]:.4f}" for key, label in losses.items() if result.get(key) is not None
    }


def _length(run: Manifest, saved: Mapping[str, Any] | None) -> dict[str, str]:
    if saved:
        length = f"the first {saved['step']:,} steps of the run"
    else:
        length = f"{run.step:,} steps, {(run.result or {})['tokens']:,} tokens"
        if run.model_step != run.step:
            length += f"; these are the weights of the best step, {run.model_step:,}"
    limit = run.summary.get(RECORD_LIMIT)
    return {"Length": length, **({"Data": limit} if limit else {})}


def _machine(run: Manifest) -> str:
    machine = run.environment
    versions = ", ".join(
        f"{name} {machine['packages'][name]}"
        for name in ("trainer-images", "torch", "transformers")
    )
    image = f", in the image {machine['image']}" if machine["image"] else ""
    notes = [f"It ran on {machine['gpu'] or machine['cpu']}{image}, with {versions}."]
    if len(run.arithmetic) > 1:
        notes.append("Earlier steps were computed otherwise, which changes rounding: see run.json.")
    return "\n".join(notes)


def _listed(facts: Mapping[str, str]) -> str:
    return "\n".join(f"- {label}: {text}" for label, text in facts.items())
