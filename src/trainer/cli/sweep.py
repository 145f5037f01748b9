"""`trainer sweep`: a run for each combination of some settings, and a table of their scores."""

from collections.abc import Callable, Mapping
from typing import Any

from trainer.cli.output import Output
from trainer.cli.series import train_each
from trainer.cli.status import find_runs, list_runs
from trainer.cli.train import TrainCommand
from trainer.errors import InputError
from trainer.host.signals import StopRequest
from trainer.pipelines.pipeline import Pipeline
from trainer.reporting.status import is_run
from trainer.runs.stored.reading import records_of
from trainer.settings.layers import Resolved, resolve
from trainer.settings.sweep import SweepSettings
from trainer.settings.urls import joined

Flags = Mapping[str, str]


def run_sweep(
    pipeline: Pipeline,
    sweep: SweepSettings,
    flags: Flags,
    set_up: Callable[[Flags], Resolved[Any]],
    stop: StopRequest,
    output: Output,
) -> None:
    """Train each combination under --out. All are checked before the first begins.

    `set_up` resolves a run's flags, and also sets up the log and the libraries for them.
    """
    varied = sweep.combinations(pipeline.settings, flags)
    if "json" in flags:
        raise InputError("A sweep has no --json.", "`trainer status OUT --json` lists its runs.")
    settings = set_up({**flags, **next(iter(varied.values()))}).settings
    if is_run(records_of(out := settings.out)):
        raise InputError(f"{out} is a run, and a sweep needs a folder.", "Choose another --out.")
    shared = {name: text for name, text in flags.items() if name not in ("out_dir", "output_dir")}
    own = {name: {**shared, **values, "out": joined(out, name)} for name, values in varied.items()}
    runs = {name: resolve(pipeline.name, pipeline.settings, given) for name, given in own.items()}
    command = TrainCommand(pipeline, stop, output)
    failure = train_each(runs, "run", lambda name, run: command.run(run, own[name]), stop)
    if not settings.only_reports and (found := find_runs(out)):
        list_runs(found, as_json=settings.log_format == "json")
    if failure:
        raise failure
