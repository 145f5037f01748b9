"""`trainer reproduce` and `trainer diff`, in words and as JSON."""

import json
import logging
import sys
from collections.abc import Mapping
from contextlib import redirect_stdout
from typing import TYPE_CHECKING, Any

from trainer.cli.display import shown_value, write_result
from trainer.cli.recorded_environment import how_to_get
from trainer.errors import InputError, MismatchError
from trainer.host.image import describe_image
from trainer.host.signals import StopRequest
from trainer.pipelines.registry import PIPELINES
from trainer.progress import Display
from trainer.runs.comparison import Differences
from trainer.runs.record import Record
from trainer.runs.stored.download import Need
from trainer.settings.declare import flag
from trainer.settings.layers import Resolved
from trainer.settings.tools import ReproduceSettings
from trainer.tools.diff import diff
from trainer.units import counted

if TYPE_CHECKING:
    from trainer.tools.reproduce.verdict import Verdict

_MEANINGS = {
    "recipe": "Recipe",
    "input": "Input settings",
    "arithmetic": "Arithmetic, which changes rounding",
    "free": "Free settings, which never change the weights",
    None: "Settings that this version does not know",
}

log = logging.getLogger(__name__)


def run_reproduce(
    name: str, given: Resolved[ReproduceSettings], stop: StopRequest, display: Display
) -> None:
    from trainer.tools.reproduce.verdict import reproduce

    run, asked = Record.open(name, Need.RESULTS), given.settings
    flags = [f"{flag(name)}={text}" for name, text in given.texts.items() if name != "out"]
    if (pipeline := run.manifest.pipeline) not in PIPELINES:
        raise InputError(f"{name} is a run of {pipeline!r}, a pipeline that this version lacks.")
    try:
        with redirect_stdout(sys.stderr):  # standard output is for the verdict
            verdict = reproduce(run, PIPELINES[pipeline], asked, stop, display)
    except InputError as error:
        added = run.manifest.environment.get("added_packages")
        if not added or added == describe_image()["added_packages"]:
            raise
        advice = how_to_get(run.manifest, None, ["added_packages"], flags)
        raise InputError(
            str(error), "\n".join([f"Its image also had {added}.", *advice])
        ) from error
    advice = how_to_get(run.manifest, verdict.environment_step, verdict.environment, flags)
    if asked.json:
        write_result(json.dumps(_facts(verdict, run, asked)))
    if not verdict.is_reproduced:
        raise MismatchError(_failure(verdict, run, asked, advice))
    if advice:
        log.info("%s", "\n".join(["The replay used other software than the run.", *advice]))
    if not asked.json:
        began = f" It began from a checkpoint at step {verdict.from_step:,}, which is not replayed."
        write_result(_success(verdict, run, asked) + (began if verdict.from_step else ""))


def _facts(verdict: "Verdict", run: Record, asked: ReproduceSettings) -> dict[str, Any]:
    def paired(found: Differences) -> dict[str, Any]:
        return {name: {"recorded": a, "replayed": b} for name, (a, b) in found.items()}

    metrics = verdict.metrics
    return {
        "run": str(run.folder.path),
        "reproduced": verdict.is_reproduced,
        "tolerance": asked.tolerance,
        "from_step": verdict.from_step,
        "steps_compared": metrics.steps,
        "last_equal_step": metrics.last_equal_step,
        "first_differing_step": metrics.first_differing_step,
        "metrics": paired(metrics.differences or {}),
        "largest_loss_gap": metrics.largest_gap,
        "weights_sha256": {"recorded": run.weights_sha256, "replayed": verdict.weights_sha256},
        "mismatches": verdict.mismatches,
        "edited_settings": verdict.edited_settings,
        "environment": paired(verdict.environment),
    }


def _success(verdict: "Verdict", run: Record, asked: ReproduceSettings) -> str:
    metrics = verdict.metrics
    steps = counted(metrics.steps, "logged step")
    if asked.tolerance is not None:
        return (
            f"Reproduced {run.folder.path} within {asked.tolerance:g}: over {steps}, the losses "
            f"are at most {metrics.largest_gap:.2g} apart. The weights were not compared."
        )
    if verdict.weights_sha256:
        return f"Reproduced {run.folder.path}: {steps} and the weights, {verdict.weights_sha256}."
    return (
        f"Reproduced {run.folder.path} to step {metrics.last_equal_step:,}: {steps}, to the bit. "
        "The weights were not compared."
    )


def _failure(verdict: "Verdict", run: Record, asked: ReproduceSettings, advice: list[str]) -> str:
    def listed(found: Differences) -> list[str]:
        return [f"  {name}: {a} recorded, {b} now" for name, (a, b) in found.items()]

    metrics = verdict.metrics
    lines = [f"{run.folder.path} is not reproduced.", *(f"  {text}" for text in verdict.mismatches)]
    if metrics.differences:
        assert metrics.first_differing_step
        lines += [_first_difference(metrics.first_differing_step, metrics.last_equal_step)]
        lines += listed(metrics.differences)
    lines += [f"{edit}." for edit in _edits(verdict, run)]
    if verdict.environment:
        lines += ["The environment differs:", *listed(verdict.environment), *advice]
        if asked.tolerance is None:
            lines += [
                "To compare across machines, pass --tolerance, or on x86-64 train with --portable."
            ]
    elif (metrics.differences or verdict.weights_sha256) and not verdict.edited_settings:
        cause = "the run is not deterministic"
        if run.manifest.settings.get("deterministic", True):
            cause = "its files were edited, or trainer's code has changed"
        lines += [f"Its inputs and environment are as recorded. Perhaps {cause}."]
    return "\n".join(lines)


def _edits(verdict: "Verdict", run: Record) -> list[str]:
    settings = run.manifest.settings
    return [
        f"run.json was edited: the run was not trained with this {name}"
        + (f", {settings[name]}" if name in settings else "")
        for name in verdict.edited_settings
    ]


def _first_difference(step: int, last_equal: int | None) -> str:
    before = f"step {last_equal:,} is the last that agrees" if last_equal else "the first compared"
    return f"The first step that differs is {step:,} ({before}):"


def run_diff(first: str, second: str, as_json: bool) -> None:
    a, b = Record.open(first), Record.open(second)
    pipeline = PIPELINES.get(a.manifest.pipeline)
    facts = diff(a, b, pipeline.settings.declarations() if pipeline else {})
    write_result(json.dumps(facts) if as_json else _describe_diff(facts))


def _describe_diff(facts: Mapping[str, Any]) -> str:
    def section(title: str, pairs: Mapping[str, Any], width: int | None = None) -> list[str]:
        rows = [
            f"  {name}: {shown_value(pair['a'])[:width]} in A, "
            f"{shown_value(pair['b'])[:width]} in B"
            for name, pair in pairs.items()
        ]
        return ["", title, *rows] if rows else []

    lines = [f"{letter.upper()}: {_describe_run(facts[letter])}" for letter in "ab"]
    for kind, title in _MEANINGS.items():
        own = {name: pair for name, pair in facts["settings"].items() if pair["kind"] == kind}
        lines += section(f"{title}:", own)
    lines += section("Inputs, by content:", facts["inputs"], 12)
    lines += section("Environment:", facts["environment"])
    if step := facts["first_differing_step"]:
        lines += section(_first_difference(step, facts["last_equal_step"]), facts["metrics"])
    elif count := facts["steps_compared"]:
        lines += ["", f"They agree to the bit at the {counted(count, 'step')} that both logged."]
    else:
        lines += ["", "There is no step that both logged."]
    if facts["same_weights"] is not None:
        lines.append(
            "They record the same weights."
            if facts["same_weights"]
            else "They record other weights."
        )
    return "\n".join(lines)


def _describe_run(run: Mapping[str, Any]) -> str:
    parts = [f"{run['path']}, {run['pipeline']}, {run['status']} at step {run['step']:,}"]
    parts += [f"val_loss {run['val_loss']:.4f}"] if run["val_loss"] is not None else []
    for what in ("recipe", "arithmetic"):
        if steps := run[f"{what}_changed_at"]:
            parts.append(f"another {what} after step {' and '.join(map(str, steps))}")
    return ", ".join(parts)
