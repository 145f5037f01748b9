"""--extend: training a run further, with its own settings and a new schedule for the added steps.

It is --resume PATH with other defaults. So it is recorded, retried and replayed in the same way.
"""

import dataclasses
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trainer.engine.task import Task
from trainer.errors import InputError
from trainer.launch.folders import origin_path, out_folder, start_folder
from trainer.launch.recorded import located
from trainer.runs.folder import RunFolder, find_checkpoint
from trainer.runs.manifest import Manifest
from trainer.runs.start import Start
from trainer.runs.stored.download import Need
from trainer.runs.stored.reading import fetch_saved, records_of
from trainer.settings.declare import Kind
from trainer.settings.layers import Resolved
from trainer.settings.preferences import PreferenceSettings
from trainer.settings.records import EpochSettings
from trainer.settings.rewards import matching_rewards, refuse_unnamed_rewards
from trainer.settings.scoring import names_code
from trainer.settings.training import TrainSettings

_NEVER_FROM_THE_RUN = (
    # What this command does, and where.
    *("out", "config", "resume", "extend", "reset_optimizer", "reset_step", "overwrite"),
    *("dry_run", "eval_only", "json", "log_format", "adapter", "list", "all", "pagefile_info"),
    "expect_sha256",
    # The limits and the machines of one launch.
    *("max_time", "max_segments", "memory_limit", "hardware", "grace_period"),
    *("node_rank", "master_addr", "master_port"),
    # Code runs only if it is named now.
    *("model_factory", "trust_remote_code"),
)
_SHARE_OF_WARMUP, _MOST_WARMUP_STEPS = 0.1, 100


def with_settings_of_run(given: Resolved[TrainSettings]) -> Resolved[TrainSettings]:
    """Under --extend, the command as a --resume PATH that has the run's value for all not given."""
    settings = given.settings
    if not settings.extend:
        return given
    path = next(p for p in (settings.extend, settings.resume, settings.out) if isinstance(p, str))
    resolved = given.changed(given.sources["extend"], extend=True, resume=path)
    if not given.is_given("out"):
        resolved = resolved.changed("run", out=path)
    run = _recorded_run(path, resolved.settings)
    if run.pipeline != given.command:
        raise InputError(f"--extend {path} is a run of {run.pipeline}, not of {given.command}.")
    if not (given.is_given("out") or _manifest_in(path)):
        raise InputError(f"--extend {path} is a part of a run.", "Give an --out for the new run.")
    return _inheriting(resolved, run).derived_again()


def _manifest_in(place: str) -> Manifest | None:
    path = records_of(place, Need.MANIFEST)
    return RunFolder(path).read_manifest(lambda _: None)  # the launch reports any damage


def _recorded_run(path: str, settings: TrainSettings) -> Manifest:
    """The run at that path, or the one in --out if that has begun from it already.

    The path may have moved on since then, or be gone.
    """
    own = None if settings.overwrite else _manifest_in(settings.out)
    recorded = origin_path(start_folder(path, settings), out_folder(settings))
    if own and own.origins and own.origins[-1]["path"] == recorded:
        return own
    return _manifest_in(path) or find_checkpoint(fetch_saved(path, Need.CHECKPOINT)).manifest


def _inheriting(resolved: Resolved[TrainSettings], run: Manifest) -> Resolved[TrainSettings]:
    settings, declared = resolved.settings, resolved.settings.declarations()
    has_other_preset = resolved.is_given("preset") and settings.preset != run.settings.get("preset")
    chosen = {
        name
        for name, source in resolved.sources.items()
        if resolved.is_given(name) or (has_other_preset and source == "preset")
    }
    # The rest of the arithmetic is kept as on any resume: as far as this machine allows.
    names = {name for name in declared if declared[name].kind is not Kind.ARITHMETIC}
    names |= {"batch_size", "grad_accum", "portable"}
    if "device" not in chosen:
        names |= {"processes", "device"} if run.settings["device"] == "cpu" else {"processes"}
    # One way to give a value replaces the run's other way.
    if isinstance(settings, EpochSettings) and "epochs" in chosen:
        names -= {"max_steps", "time_budget"}
    if chosen & {"data", "max_examples", "reset_step"} and _is_of_whole_epochs(run):
        names -= {"max_steps"}
    if "max_steps" in chosen:
        names -= {"time_budget"}
    if "save_interval" in chosen:
        names -= {"save_every"}
    if "warmup_ratio" in chosen:
        names -= {"warmup_steps"}
    if (
        isinstance(settings, PreferenceSettings)
        and "loss" in chosen
        and settings.loss != run.settings.get("loss")
    ):
        names -= {"beta", "sft_weight", "train_on"}  # whose defaults follow from it
    for side in ("prompt", "response"):
        if chosen & (pair := {f"{side}_field", f"{side}_template"}):
            names -= pair
    record = run.settings | {name: located(run, name) for name in ("data", "val_data")}
    if "data" in chosen and settings.data not in (record["data"], run.settings["data"]):
        names -= {"data_weights"}
    # The checkpoint has its text. A run that may only resume keeps the path, which a replay needs.
    if run.status == "finished" and not Path(run.settings.get("chat_template") or "").is_file():
        names -= {"chat_template"}
    if "metric" not in chosen and any(map(names_code, metrics := run.settings.get("metric") or [])):
        raise InputError(
            "This run has a metric of your own, whose code runs only if you name it now.",
            f"Give --metric again. The run had {', '.join(metrics)}.",
        )
    if "reward" not in chosen:
        refuse_unnamed_rewards(run.settings)
    elif weights := run.settings.get("reward_weights"):
        record["reward_weights"] = _same_weights(weights, run.settings["reward"], resolved)
    resolved = resolved.with_recorded(record, names - chosen - {*_NEVER_FROM_THE_RUN})
    if "min_lr" in chosen:
        return resolved
    before = resolved.values_in(record, ["learning_rate"]).get("learning_rate")
    if before in (None, resolved.settings.learning_rate):
        return resolved
    scaled = resolved.settings.min_lr * resolved.settings.learning_rate / before
    return resolved.changed("run", min_lr=float(f"{scaled:.12g}"))


def _same_weights(
    weights: list[float], before: list[str], resolved: Resolved[TrainSettings]
) -> list[float]:
    """The weights that the rewards given now had, in whatever order they are given."""
    now: list[str] = resolved.settings.as_dict()["reward"]
    of_given = dict(zip(matching_rewards(before, now), weights, strict=True))
    if not (resolved.is_given("reward_weights") or set(now) <= of_given.keys()):
        raise InputError(
            f"The run's --reward-weights are for other rewards: {', '.join(before)}.",
            "Give --reward-weights too.",
        )
    return [of_given.get(spec, 1.0) for spec in now]


def _is_of_whole_epochs(run: Manifest) -> bool:
    """Whether the run's steps are its --epochs.

    It records `max_steps` in either case, so only its summary tells. Every version words it so.
    """
    epochs = None if run.settings.get("time_budget") else run.settings.get("epochs")
    is_of_records = epochs and "stream" not in run.inputs
    return bool(is_of_records) and f", {epochs:.2f} " in run.summary.get("length", "")


def keep_schedule(task: Task, resolved: Resolved[TrainSettings], run: Manifest) -> None:
    """Give the task the schedule that the run has."""
    recorded = resolved.values_in(run.settings, ["schedule_start", "warmup_steps"])
    _set_schedule(task, resolved, {"schedule_start": 0, **recorded})


def needs_new_schedule(task: Task, start: Start) -> bool:
    """Whether the run's length changes now. Each segment of a stream has a schedule already."""
    if start.origin is None or task.steps_per_segment:
        return False
    return bool(start.origin["reset_step"] or start.origin["settings"]["max_steps"] != task.steps)


def begin_schedule(task: Task, resolved: Resolved[TrainSettings], step: int) -> None:
    """Give the steps after this one a short warmup, and a decay of their own."""
    warmup = min(_MOST_WARMUP_STEPS, math.ceil(_SHARE_OF_WARMUP * max(0, task.steps - step)))
    is_flat = task.settings.schedule == "constant" and not task.settings.warmup_steps
    _set_schedule(
        task, resolved, {"schedule_start": step, "warmup_steps": 0 if is_flat else warmup}
    )


def _set_schedule(task: Task, resolved: Resolved[TrainSettings], values: Mapping[str, Any]) -> None:
    """Set those of the values that the user has not given."""
    own = {name: value for name, value in values.items() if not resolved.is_given(name)}
    task.settings = settings = dataclasses.replace(task.settings, **own)
    given = resolved.settings
    if isinstance(given, EpochSettings) and resolved.is_given("warmup_ratio"):
        warmup = math.ceil(given.warmup_ratio * max(0, task.steps - settings.schedule_start))
        if not resolved.is_given("warmup_steps"):
            task.settings = dataclasses.replace(settings, warmup_steps=warmup)
