"""A result's model card. It names no folder and no time, so equal runs have equal cards."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from trainer.reporting.command_line import Shorten, command_line
from trainer.reporting.outcome import warning_of
from trainer.reporting.scores import change_in_words
from trainer.runs.folder import ADAPTER_CONFIG
from trainer.runs.manifest import RECORD_LIMIT, Manifest
from trainer.settings.declare import Declaration, Kind
from trainer.settings.sources import paths_of
from trainer.settings.urls import is_url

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


def model_card(
    run: Manifest, declared: Mapping[str, Declaration], saved: Mapping[str, Any] | None = None
) -> str:
    """The README.md of a run's result, or of a model that it saved on the way.

    `saved` describes that model as a result does, and has its `step`.
    """
    result, settings = saved or run.result or {}, run.settings
    short = _short_names(run, declared)
    name = settings.get("base_model" if "adapter" in run.inputs else "model")
    base = short(name) if run.inputs.get("model") and name else None
    is_adapter = ADAPTER_CONFIG in result["files"]
    is_on_hub = bool(run.inputs.get("revision"))
    header = {
        "library_name": "peft" if is_adapter else "transformers",
        "pipeline_tag": "text-generation",
        **({"base_model": name} if is_on_hub and base else {}),
    }
    if settings.get("model_factory"):
        del header["library_name"]
    facts = {}
    if base:
        facts["Base model"] = _code(f"{name}@{run.inputs['revision']}" if is_on_hub else base)
    if "adapter" in run.inputs:
        facts["Starting adapter"] = _code(short(settings["model"]))
    if saved:
        facts["Length"] = f"the first {saved['step']:,} steps of the run"
    else:
        facts["Length"] = f"{run.step:,} steps, {result['tokens']:,} tokens"
        if run.model_step != run.step:
            facts["Length"] += f"; these are the weights of the best step, {run.model_step:,}"
    if limit := run.summary.get(RECORD_LIMIT):
        facts["Data"] = limit
    losses = {} if run.has_rewards else _LOSSES
    facts |= {
        label: f"{result[key]:.4f}" for key, label in losses.items() if result.get(key) is not None
    }
    for metric, scores in result.get("metrics", {}).items():
        facts[f"Validation score {_code(metric)}"] = change_in_words(scores)
    hashes = {label: run.inputs[key] for key, label in _HASHED.items() if run.inputs.get(key)}
    hashes[_OWN_HASH] = result["weights_sha256"]
    machine = run.environment
    versions = ", ".join(
        f"{name} {machine['packages'][name]}"
        for name in ("trainer-images", "torch", "transformers")
    )
    image = f", in the image {machine['image']}" if machine["image"] else ""
    notes = [f"It ran on {machine['gpu'] or machine['cpu']}{image}, with {versions}."]
    if len(run.arithmetic) > 1:
        notes.append("Earlier steps were computed otherwise, which changes rounding: see run.json.")
    command, warning = command_line(run, declared, short), warning_of(result.get("outcome"))
    sections = [
        f"---\n{yaml.safe_dump(header)}---",
        f"# {'An adapter' if is_adapter else 'A model'} from `trainer {run.pipeline}`",
        *([f"**Warning.** {warning}"] if warning else []),
        "\n".join(f"- {label}: {text}" for label, text in facts.items()),
        "## SHA-256",
        "\n".join(f"- {label}: `{digest}`" for label, digest in hashes.items()),
        "## Settings",
        *(["These are the settings of the whole run."] if saved else []),
        command.promise,
        _fenced(command.text),
        "\n".join(notes),
    ]
    return "\n\n".join(sections) + "\n"


def merged_card(card: str, quantize: str | None, weights_sha256: str) -> str:
    """Adapt a result's card to a transformers export of it, which may be merged or converted."""
    merged = card.replace("library_name: peft", "library_name: transformers", 1)
    merged = merged.replace("# An adapter from", "# A model with an adapter from", 1)
    changes = ["merged with its base model"] if merged != card else []
    if weights_sha256 not in card:
        theirs = "The adapter" if changes else "The weights that the run saved"
        own = f"- {_OWN_HASH}: `{weights_sha256}`\n- {theirs}:"
        merged = merged.replace(f"- {_OWN_HASH}:", own, 1)
    if quantize:
        changes.append(f"in {quantize}")
    note = f"\n## This copy\n\nIt holds that result {', '.join(changes)}.\n"
    return merged + note if changes else merged


def _as_path(name: str) -> Path:
    return Path("/", name.partition("://")[2]) if is_url(name) else Path(name)


def _short_names(run: Manifest, declared: Mapping[str, Declaration]) -> Shorten:
    """A function that cuts an absolute path to its distinctive end, since a card gets published."""
    given = (run.settings.get(name) for name in declared if declared[name].kind is Kind.INPUT)
    paths = {
        _as_path(path)
        for value in given
        if isinstance(value, str | list)
        for path in paths_of(value)
    }

    def short(name: str) -> str:
        path = _as_path(name)
        if not path.is_absolute():
            return name
        kept = 2 if path.name in ("model", "best") else 1
        while any(other.parts[-kept:] == path.parts[-kept:] for other in paths - {path}):
            kept += 1
        return "/".join(path.parts[1:][-kept:])

    return short


def _ticks(text: str, least: int) -> str:
    """A Markdown fence for the text: more backticks than it has in a row."""
    return "`" * max([least, *(len(row) + 1 for row in re.findall("`+", text))])


def _code(text: str) -> str:
    ticks, line = _ticks(text, 1), " ".join(text.split())
    return f"{ticks}{line}{ticks}" if len(ticks) == 1 else f"{ticks} {line} {ticks}"


def _fenced(command: str) -> str:
    return f"{_ticks(command, 3)}sh\n{command}\n{_ticks(command, 3)}"
