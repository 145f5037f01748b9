"""How a run is doing, read from its folder without disturbing it."""

import os
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from trainer.errors import InputError
from trainer.reporting.history import History
from trainer.reporting.outcome import outcome_of
from trainer.reporting.scores import metrics_so_far
from trainer.reporting.skimming import last_val_loss
from trainer.runs.checkpoints import MARKER
from trainer.runs.folder import MANIFEST, RunFolder
from trainer.runs.journal import DIED
from trainer.runs.manifest import Manifest
from trainer.runs.stored.reading import is_held

MAX_DEPTH = 3
_RECENT_BYTES = 1 << 19
_ENDINGS = {"stop": "stopped", "failure": "failed", "finish": "finished"}


def is_run(path: Path) -> bool:
    folder = RunFolder(path)
    has_work = os.path.exists(folder.lock.path) and bool(folder.checkpoints.steps())
    return os.path.isfile(path / MANIFEST) or has_work


def runs_below(path: Path, depth: int = MAX_DEPTH) -> Iterator[Path]:
    with suppress(OSError):
        for child in sorted(path.iterdir()):
            if os.path.isdir(child) and not child.name.startswith("."):
                if is_run(child):
                    yield child
                if depth > 1:  # also in a run: adapters of a family may lie beside a single one
                    yield from runs_below(child, depth - 1)


def read_status(folder: RunFolder) -> tuple[dict[str, Any], Manifest]:
    """The facts that `trainer status` shows of a run, as --json prints them, and its manifest."""
    # The lock is checked before and after, since the run may end or begin in between.
    was_live, run, is_live = is_held(folder), folder.read_manifest(), is_held(folder)
    if run is None:
        raise InputError(f"{folder.path} has no readable {MANIFEST} and no intact checkpoint.")
    is_live = is_live or was_live
    history, best = History.read(folder, _RECENT_BYTES), folder.best_record()
    val_loss = history.curves["val_loss"].last
    if run.model_step != run.step:
        val_loss = best.get("val_loss")
    elif best and val_loss is None:  # it was evaluated long ago
        val_loss = last_val_loss(folder)
    events, reading = list(folder.listed_events()), history.last_reading
    state = _state(run, is_live, events[-1]["event"] if events else None)
    step = max(run.step, history.last_step.get("step", 0), reading.get("step", 0))
    ages = [_age(line["time"]) for line in (reading, *events[-1:]) if line]
    silence = min((age for age in ages if age is not None), default=None)
    eta = None if state in ("finished", "failed") else reading.get("eta_seconds")
    if eta and state == "running":
        eta = max(0, round(eta - (silence or 0)))
    newest = max(history.last_step, reading, key=lambda line: line.get("step", 0))
    saved = list(map(folder.checkpoints.path, folder.checkpoints.steps()))
    checkpoint = next((path for path in reversed(saved) if (path / MARKER).is_file()), None)
    facts = {
        "path": str(folder.path),
        "pipeline": run.pipeline,
        "state": state,
        "status": run.status,
        "is_live": is_live,
        "step": step if run.status == "running" else run.step,
        "steps": run.steps or run.settings["max_steps"],
        "tokens": history.last_step.get("tokens"),
        "loss": newest.get("loss"),
        "val_loss": val_loss,
        "best_val_loss": best.get("val_loss"),
        "best_step": best.get("step"),
        "metrics": metrics_so_far(run, history, best),
        "stopped_early": run.has_stopped_early,
        "outcome": outcome_of(run),
        "tokens_per_second": reading.get("tokens_per_second")
        or history.curves["tokens_per_second"].last,
        "eta_seconds": eta,
        "silent_seconds": silence,
        "checkpoint": checkpoint and str(checkpoint),
        "checkpoint_step": checkpoint and int(checkpoint.name.removeprefix("step-")),
        "last_stop": _last_stop(events, step if state == "dead" else None),
        "model": str(folder.model) if state == "finished" and folder.model.is_dir() else None,
        "report": str(folder.report) if folder.report.is_file() else None,
    }
    return facts, run


def _state(run: Manifest, is_live: bool | None, last_event: str | None) -> str:
    if run.status == "running" and is_live is False and last_event in _ENDINGS:
        return _ENDINGS[last_event]  # it is a checkpoint's copy, in place of a damaged run.json
    if run.status == "running":
        return {True: "running", False: "dead", None: "unknown"}[is_live]
    return "starting" if is_live and run.status != "finished" else run.status


def _last_stop(events: list[dict[str, Any]], died_at: int | None) -> dict[str, Any] | None:
    """The event that last ended the run. A killed process writes none, so one is made up for it."""
    if died_at is not None:
        return {"time": None, "event": "death", "step": died_at, "reason": DIED}
    for event in reversed(events):
        if event["event"] in _ENDINGS:
            return {name: event[name] for name in ("time", "event", "step", "reason")}
        if event["reason"] == DIED:
            return {"time": None, "event": "death", "step": event["step"], "reason": DIED}
    return None


def _age(time: str) -> int | None:
    with suppress(ValueError, TypeError, OverflowError):
        return max(0, round((datetime.now(UTC) - datetime.fromisoformat(time)).total_seconds()))
    return None
