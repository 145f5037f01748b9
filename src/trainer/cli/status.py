"""The output of `trainer status`."""

import json
import shutil
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from trainer.cli.display import aligned, table, write_result
from trainer.errors import InputError, first_line
from trainer.pipelines.registry import PIPELINES
from trainer.reporting.history import History
from trainer.reporting.outcome import warning_of
from trainer.reporting.ranking import Listed, ranked
from trainer.reporting.scores import best_in_words, change_in_words, format_score
from trainer.reporting.skimming import skimmed_history
from trainer.reporting.status import MAX_DEPTH, is_run, read_status, runs_below
from trainer.runs.folder import MANIFEST, RunFolder, run_that_owns
from trainer.runs.stored.reading import records_of, run_around, stored_runs_below
from trainer.settings.image import image_name
from trainer.settings.urls import is_url
from trainer.storage.objects.places import as_urls
from trainer.units import format_duration, format_rate

_PLOT_ROWS, _MAX_PLOT_COLUMNS = 10, 64
_MAX_SETTINGS, _MAX_CELL = 5, 32
_AGAIN = "Give its command again to continue."
_MEANINGS = {
    "starting": "a process has taken the folder, and is not training yet",
    "dead": f"its process was killed, ran out of memory or lost its machine. {_AGAIN}",
    "unknown": "it had not ended when it last wrote, and its lock cannot be read from here",
    "stopped": f"its work is saved. {_AGAIN}",
}


def run_status(name: str | None, as_json: bool) -> None:
    if name and is_url(name):
        name = str(records_of(run_around(name) or name))
    path = Path(name or ("/output" if image_name() else "." if is_run(Path()) else "runs"))
    path = run_that_owns(path) or path
    path = path.parent if path.name == MANIFEST and path.is_file() else path
    if is_run(path):
        facts = read_status(RunFolder(path))[0]
        write_result(json.dumps(facts) if as_json else _describe(facts))
        return
    if not (runs := find_runs(as_urls(str(path)))):
        raise InputError(
            f"{path} holds no run, in up to {MAX_DEPTH} levels of folders."
            if path.is_dir() or as_urls(str(path)) != str(path)
            else f"{path} is not a folder.",
            "Give a run's --out, or a folder of runs. A new run shows once its data is prepared.",
        )
    list_runs(runs, as_json=as_json)


def find_runs(place: str) -> list[Path]:
    """The runs below a folder, or copies of the records of those below a URL."""
    if is_url(place):
        return [records_of(url) for url in stored_runs_below(place, MAX_DEPTH)]
    return list(runs_below(Path(place)))


def list_runs(paths: Sequence[Path], *, as_json: bool) -> None:
    """Print a line for each run, best first."""
    listed, unreadable = [], []
    for path in paths:
        folder = RunFolder(path)
        try:
            status, run = read_status(folder)
        except (InputError, OSError) as error:
            problem = first_line(error)
            unreadable.append({"path": str(path), "state": "unreadable", "problem": problem})
            continue
        pipeline = PIPELINES.get(run.pipeline)
        listed.append(Listed(status, run, pipeline.settings.declarations() if pipeline else {}))
    runs = ranked(listed)
    write_result(json.dumps({"runs": runs + unreadable}) if as_json else _listing(runs, unreadable))


def _describe(run: Mapping[str, Any]) -> str:
    state, stop = run["state"], run["last_stop"]
    history = skimmed_history(RunFolder(Path(run["path"])))
    curve = "reward" if "flat_groups" in history.last_step else "loss"
    losses = {"loss": _loss(run["loss"]), "val loss": _loss(run["val_loss"])}
    lines = {
        "run": f"{run['pipeline']} in {run['path']}",
        "state": f"{state}: {_MEANINGS[state]}" if state in _MEANINGS else state,
        "warning": warning_of(run["outcome"]),
        "step": _progress(run),
        **(losses if curve == "loss" else {curve: format_score(history.curves[curve].last)}),
        **{f"val {name}": change_in_words(metric) for name, metric in run["metrics"].items()},
        "best": run["best_step"] and f"{_best(run)} at step {run['best_step']:,}",
        "speed": run["tokens_per_second"] and format_rate(run["tokens_per_second"]),
        "ETA" if state == "running" else "time to go": _duration(run["eta_seconds"]),
        "last wrote": run["silent_seconds"] and f"{_duration(run['silent_seconds'])} ago",
        "checkpoint": run["checkpoint"] or "none",
        "last stop": stop and _stop(stop),
        "model": run["model"],
        "report": run["report"],
    }
    text = aligned({name: line for name, line in lines.items() if line})
    return "\n\n".join(filter(None, [text, _plot(history, curve)]))


def _best(run: Mapping[str, Any]) -> str:
    scores = {name: metric["best"] for name, metric in run["metrics"].items()}
    return best_in_words(scores, run["best_val_loss"])


def _listing(runs: list[dict[str, Any]], unreadable: list[dict[str, str]]) -> str:
    differing = list(runs[0]["settings"]) if runs else []
    shown = differing[:_MAX_SETTINGS]
    metrics = list(dict.fromkeys(name for run in runs for name in run["metrics"]))
    header = ["RUN", "PIPELINE", "STATE", "STEP", *shown, *(f"VAL {name}" for name in metrics)]
    header += ["LOSS", "VAL LOSS", "ETA", "LAST STOP"]
    rows = [
        [
            *(run["path"], run["pipeline"], run["state"], _progress(run)),
            *(_setting(run["settings"][name]) for name in shown),
            *(_score(run["metrics"].get(name)) for name in metrics),
            *(_loss(run["loss"]), _loss(run["val_loss"])),
            _duration(run["eta_seconds"]) if run["state"] == "running" else "",
            _how_it_ended(run),
        ]
        for run in runs
    ]
    blanks = [""] * (len(header) - 4)
    rows += [[run["path"], "", run["state"], *blanks, run["problem"]] for run in unreadable]
    notes = []
    if more := differing[_MAX_SETTINGS:]:
        notes.append(f"They also differ in {', '.join(more)}.")
    if sum(run["rank"] == 1 for run in runs) > 1:
        notes.append("Runs with other validation data or another metric are ranked apart.")
    return "\n".join([table([header, *rows]), *notes])


def _setting(value: object) -> str:
    text = value if isinstance(value, str) else "none" if value is None else json.dumps(value)
    return text if len(text) <= _MAX_CELL else f"...{text[3 - _MAX_CELL :]}"


def _score(metric: Mapping[str, Any] | None) -> str:
    return format_score(metric["value"]) if metric else ""


def _how_it_ended(run: Mapping[str, Any]) -> str:
    if run["state"] == "finished":
        problem = run["outcome"] and run["outcome"]["problem"]
        return str(problem or "").partition(":")[0] or ("early" if run["stopped_early"] else "")
    return str(run["last_stop"]["reason"]) if run["last_stop"] else ""


def _stop(stop: Mapping[str, Any]) -> str:
    # A failure's event holds the last step that was logged, and not the one that failed.
    step = "" if stop["event"] == "failure" else f", at step {stop['step']:,}"
    return f"{stop['reason']}{step}" + (f" ({stop['time']})" if stop["time"] else "")


def _progress(run: Mapping[str, Any]) -> str:
    step, steps = run["step"], run["steps"]
    return f"{step:,} of {steps:,} ({100 * step // steps}%)" if steps else f"{step:,}"


def _loss(loss: float | None) -> str:
    return "" if loss is None else f"{loss:.4f}"


def _duration(seconds: float | None) -> str:
    return "" if seconds is None else format_duration(seconds)


def _plot(history: History, curve: str) -> str:
    training, validation = (history.curves[name].points for name in (curve, f"val_{curve}"))
    if len(training) < 2:
        return ""
    is_unicode = (sys.stdout.encoding or "").lower().startswith("utf")
    dot, ring, side, corner, floor = "·●│└─" if is_unicode else ".o|+-"
    width = max(20, min(_MAX_PLOT_COLUMNS, shutil.get_terminal_size().columns - 12))
    last = max(point.step for point in training + validation)
    marks: dict[tuple[str, int], list[float]] = {}
    for mark, points in ((dot, training), (ring, validation)):
        for point in points:
            marks.setdefault((mark, (width - 1) * point.step // last), []).append(point.mean)
    means = {key: sum(values) / len(values) for key, values in marks.items()}
    low, high = min(means.values()), max(means.values())
    grid = [[" "] * width for _ in range(_PLOT_ROWS)]
    for (mark, column), mean in means.items():
        grid[round((_PLOT_ROWS - 1) * (high - mean) / (high - low or 1))][column] = mark
    labels = [f"{high:.4g}", *[""] * (_PLOT_ROWS - 2), f"{low:.4g}"]
    key = f"{dot} {curve}" + (f"  {ring} val {curve}" if validation else "")
    rows = [f"{label:>9} {side}{''.join(row)}" for label, row in zip(labels, grid, strict=True)]
    rows += [f"{corner:>11}{floor * width}", f"{'':11}{key}{f' step {last:,}':>{width - len(key)}}"]
    return "\n".join(row.rstrip() for row in rows)
