"""From a pipeline's settings to its run. Until all checks have passed, --out is left as it is."""

import dataclasses
import logging
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from trainer.engine.task import Context, Task
from trainer.host import volumes
from trainer.host.libraries import share_cores_if_short
from trainer.host.signals import StopRequest
from trainer.models.source import ModelSource, find_model
from trainer.pipelines.restarts import with_restarts
from trainer.runs.display import Display
from trainer.runs.folder import RunFolder
from trainer.runs.manifest import Manifest
from trainer.runs.restart import Restart, Start
from trainer.settings.declare import Kind
from trainer.settings.errors import InputError
from trainer.settings.layers import Resolved
from trainer.settings.training import TrainSettings, image_name

log = logging.getLogger(__name__)


def launch(
    pipeline: type[Task], resolved: Resolved[TrainSettings], stop: StopRequest, display: Display
) -> Resolved[TrainSettings]:
    """Train, or under --dry-run stop short of it. Returns the settings as they were settled."""
    folder = RunFolder(Path(resolved.settings.out))
    volumes.require_writable(folder.path)
    if Path(resolved.settings.data).resolve() == resolved.settings.out_folder:
        raise InputError("--data and --out are the same folder.", "Choose another --out.")
    attempt = partial(_attempt, pipeline, folder, stop, display)
    if resolved.settings.dry_run:
        return attempt(resolved)
    stop.segments_left = getattr(resolved.settings, "max_segments", None)
    try:
        return with_restarts(attempt, resolved, folder, stop, display)
    finally:
        folder.lock.release()


def _attempt(
    pipeline: type[Task],
    folder: RunFolder,
    stop: StopRequest,
    display: Display,
    resolved: Resolved[TrainSettings],
) -> Resolved[TrainSettings]:
    is_dry = resolved.settings.dry_run
    if folder.lock.path.exists() and not is_dry:
        folder.lock.acquire()
    restart = Restart(folder, resolved.command, resolved.settings)
    parent = restart.parent
    resolved = _with_shape_of(parent.manifest, resolved) if parent else resolved
    restart.check_settings(resolved.settings)
    before, settings = restart.settings_before, resolved.settings
    share_cores_if_short(settings.threads or before.get("threads"))
    with volumes.cache_folder(None if is_dry else folder.path) as cache:
        from trainer.engine.arithmetic import choose_arithmetic, choose_device

        device = choose_device(resolved, before)
        trusted = getattr(settings, "trust_remote_code", False)
        saved = ModelSource(parent.path, parent.manifest, None, trusted) if parent else None
        context = Context(device, cache, saved, before, restart.inputs_before, display)
        task = pipeline(resolved, context)
        fixed = {name: each for name, each in task.inputs.items() if name not in task.grown_inputs}
        start = restart.decide(task.settings, fixed, task.steps)
        export = None
        if settings.export != "none":
            from trainer.pipelines.final_export import plan_export

            export = plan_export(resolved.command, task)
        if start.is_finished and not is_dry:
            log.info("This run has finished already: its model is in %s.", folder.model)
            if export:
                export.write(folder, stop, display)
            return resolved
        _check_start(start, task, folder)
        arithmetic, plan = choose_arithmetic(resolved, task, device, before)
        task.settings = arithmetic.applied_to(task.settings)
        task.summary = {**task.summary, "memory": plan}
        if is_dry and task.footprint.frozen:
            log.info("The plan: %s.", plan)
        if not is_dry:
            from trainer.engine.session import Session

            session = Session(resolved.command, task, arithmetic, folder, stop, display)
            session.train(start, restart.found)
            if export:
                export.write(folder, stop, display)
        return dataclasses.replace(resolved, settings=task.settings)


def evaluate_only(
    pipeline: type[Task], resolved: Resolved[TrainSettings], display: Display
) -> Mapping[str, Any]:
    """A run's evaluation, done on its saved model with no change to its folder."""
    settings = resolved.settings
    path = Path(settings.resume if isinstance(settings.resume, str) else settings.out).absolute()
    found = find_model(str(path), trust_remote_code=getattr(settings, "trust_remote_code", False))
    if found.manifest is None or found.manifest.pipeline != resolved.command:
        raise InputError(f"{path} is not a run of {resolved.command}.", "Use `trainer eval`.")
    resolved = _as_in_run(found.manifest, _with_shape_of(found.manifest, resolved))
    settings = resolved.settings
    with volumes.cache_folder() as cache:
        import torch

        from trainer.engine.arithmetic import choose_device
        from trainer.engine.loss import Scorer
        from trainer.engine.opening import open_model
        from trainer.host.limits import usable_cores

        device = choose_device(resolved, {})
        torch.set_num_threads(settings.threads or usable_cores())
        recorded = found.manifest.settings
        is_own_data = all(recorded[key] == getattr(settings, key) for key in ("data", "val_data"))
        inputs = found.manifest.inputs if is_own_data else {}
        task = pipeline(resolved, Context(device, cache, found, {}, inputs, display))
        base, adapter = getattr(task, "source", found), found if found.is_adapter else None
        model, shortcuts = open_model(base, adapter, settings, device, task.settings.seq_len)
        scorer = Scorer(model, torch.float32, task.longest_row, shortcuts)
        tokens = settings.tokens_per_pass or settings.batch_size * task.settings.seq_len
        with display.working("Evaluating", task.evaluation_tokens) as advance:
            losses = {
                name: scorer.mean_loss(batches, advance)
                for name, batches in task.evaluation(tokens, found.manifest.step).items()
            }
    return {"model": str(found.path), **losses}


def _as_in_run(run: Manifest, resolved: Resolved[TrainSettings]) -> Resolved[TrainSettings]:
    """Whatever decides the evaluation and was not given now."""
    declared = resolved.settings.declarations()
    names = {name for name, each in declared.items() if each.kind in (Kind.RECIPE, Kind.INPUT)}
    # Code runs only if it is named now, and never because a run folder names it.
    names = (names | {"batch_size", "eval_iters"}) - {"model_factory"}
    if resolved.is_given("data") and resolved.settings.data != run.settings["data"]:
        names.remove("val_data")
    recorded = {name: run.settings[name] for name in names & run.settings.keys()}
    return resolved.changed(
        "run", **{k: v for k, v in recorded.items() if not resolved.is_given(k)}
    )


def _with_shape_of(parent: Manifest, resolved: Resolved[TrainSettings]) -> Resolved[TrainSettings]:
    settings = resolved.settings
    shape = {name: parent.settings[name] for name in settings.SHAPE}
    for name, value in shape.items():
        if resolved.is_given(name) and value != getattr(settings, name):
            settings.pass_over(name, value)
    shape |= {
        name: parent.settings[name] for name in settings.INHERITED if not resolved.is_given(name)
    }
    return resolved.changed("checkpoint", **shape)


def _check_start(start: Start, task: Task, folder: RunFolder) -> None:
    if start.step > task.steps:
        raise InputError(
            f"The checkpoint is at step {start.step:,}, past the last step, {task.steps:,}.",
            "Raise --max-steps, which includes the steps already taken, or pass --reset-step.",
        )
    if start.changes:
        log.warning("Going on under another recipe:\n  %s", "\n  ".join(start.changes))
    if start.origin and start.step == task.steps:
        how = "raise --max-steps" if start.step == task.settings.max_steps else "add --reset-step"
        log.warning("The checkpoint is at the last step: %s to train it further.", how)
    if (task.settings.warmup_steps or 0) > task.steps:
        log.warning("The run ends during its warm-up, and never reaches --learning-rate.")
    if image_name() and not volumes.is_mounted(folder.path):
        log.warning(
            '%s is not a volume and goes with the container. To keep it: -v "$PWD/out:/output"',
            folder.path,
        )
