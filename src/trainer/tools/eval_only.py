"""--eval-only: a run's own evaluation, on its saved model, with no change to its folder."""

import gc
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainer.data.batch import MicroBatching
from trainer.data.mixing import mean_losses
from trainer.distributed.group import ProcessGroup
from trainer.engine.task import Context, Task
from trainer.errors import InputError
from trainer.launch.recorded import located, with_shape_of
from trainer.models.lookup import find_model
from trainer.models.source import ModelSource
from trainer.pipelines.pipeline import Pipeline
from trainer.progress import Display
from trainer.runs.manifest import Manifest
from trainer.runs.stored.download import Need
from trainer.runs.stored.reading import fetch_saved
from trainer.settings.declare import Kind
from trainer.settings.layers import Resolved
from trainer.settings.records import trusts_remote_code
from trainer.settings.rewards import refuse_unnamed_rewards
from trainer.settings.sources import as_text
from trainer.settings.training import TrainSettings
from trainer.storage import volumes

if TYPE_CHECKING:
    from trainer.engine.rewarded import RewardedTask
    from trainer.objectives.loss import ModelLoss

_DATA = ("data", "val_data")

log = logging.getLogger(__name__)


def evaluate_only(
    pipeline: Pipeline, resolved: Resolved[TrainSettings], display: Display
) -> Mapping[str, Any]:
    settings = resolved.settings
    place = settings.resume if isinstance(settings.resume, str) else settings.out
    path = fetch_saved(place, Need.RESULT).absolute()
    found = find_model(str(path), trust_remote_code=trusts_remote_code(settings))
    if found.manifest is None or found.manifest.pipeline != resolved.command:
        raise InputError(f"{path} is not a run of {resolved.command}.", "Use `trainer eval`.")
    resolved = _as_in_run(found.manifest, with_shape_of(found.manifest, resolved))
    settings = resolved.settings
    with volumes.cache_folder() as cache:
        import torch

        from trainer.host.limits import usable_cores
        from trainer.planning.arithmetic import choose_device

        device = choose_device(resolved, {})
        torch.set_num_threads(settings.threads or usable_cores())
        run, now = found.manifest, settings.as_dict()
        is_own_data = all(now[key] in (run.settings[key], located(run, key)) for key in _DATA)
        inputs = run.inputs if is_own_data else {}
        task = pipeline.task(resolved, Context(device, cache, found, {}, inputs, display))
        if is_own_data:
            _check_validation(task, resolved, run, path)
        tokens = settings.tokens_per_pass or settings.batch_size * task.settings.seq_len
        return {"model": str(found.path)} | _evaluate(
            task, found, device, MicroBatching(tokens), display
        )


def _evaluate(
    task: Task, found: ModelSource, device: str, micro_batching: MicroBatching, display: Display
) -> dict[str, float | None]:
    """The saved model's losses and scores. A reference model goes first, and is then freed."""
    import torch

    from trainer.engine.predictor import ModelPredictor
    from trainer.engine.reference import compute_reference
    from trainer.engine.rewarded import RewardedTask
    from trainer.objectives.loss import ModelLoss
    from trainer.tools.loading import open_model

    source, objective, group = task.weights.source or found, task.objective, ProcessGroup()

    def opened(base: ModelSource, adapter: ModelSource | None) -> ModelLoss:
        model, fast_paths = open_model(base, adapter, task.settings, device, task.settings.seq_len)
        return ModelLoss(model, torch.float32, task.longest_row, fast_paths, objective)

    is_on_source = found.is_adapter or source.is_custom
    saved = source if is_on_source else found, found if found.is_adapter else None
    if isinstance(task, RewardedTask):
        return _evaluate_rewards(task, opened(*saved), found, display)
    if blocks := task.reference_blocks(task.steps, lambda: None):
        reference = ModelPredictor(opened(source, source.adapter).row_sums, group)
        with display.working("Computing the reference", len(blocks)) as advance:
            for block in blocks:
                compute_reference(block, reference, micro_batching)
                advance(1)
        del reference
        gc.collect()
    model_loss = opened(*saved)
    predictor = ModelPredictor(model_loss.row_sums, group)
    assert found.manifest
    with display.working("Evaluating", task.evaluation_tokens) as advance:
        totals = {
            name: model_loss.watched_total(objective.for_whole_step(batches, predictor), advance)
            for name, batches in task.evaluation(micro_batching, found.manifest.step).items()
        }
    metrics = objective.metrics(model_loss.take_totals().tolist()) if totals else {}
    return {**mean_losses(totals), **{f"val_{name}": own for name, own in metrics.items()}}


def _evaluate_rewards(
    task: "RewardedTask", model_loss: "ModelLoss", found: ModelSource, display: Display
) -> dict[str, float | None]:
    from trainer.engine.rewarded import Rewarder

    assert found.manifest
    rows = task.settings.generation_batch or found.manifest.settings["generation_batch"]
    rewarder = Rewarder.of(task, model_loss.model, ProcessGroup(), lambda: None, rows)
    with display.working("Evaluating", task.evaluation_tokens) as advance:
        if not (validation := rewarder.validate(found.manifest.step, advance)):
            return {}
    scores = {f"val_{name}": score for name, score in validation.scores.items()}
    return {**validation.losses, **scores}


def _check_validation(
    task: Task, resolved: Resolved[TrainSettings], run: Manifest, path: Path
) -> None:
    """Refuse other validation data than the run had, or only warn if settings are given."""
    settings = resolved.settings
    # A task of records finds what was held out even in a file that has grown.
    if task.is_of_records and "sources" in run.inputs:
        if settings.as_dict()["val_fraction"] != run.settings["val_fraction"]:
            log.warning("--val-fraction is ignored: this scores what the run held out.")
    elif task.inputs["val_data"] != run.inputs.get("val_data"):
        remedy = f"`trainer eval {path}` looks for what the run held out."
        if not any(map(resolved.is_given, _deciding(resolved))):
            data = as_text(settings.val_data or settings.data)
            raise InputError(f"{data} has changed since the run read it.", remedy)
        log.warning(
            "The validation tokens are not the run's, and may have been trained. %s", remedy
        )


def _deciding(resolved: Resolved[TrainSettings]) -> set[str]:
    """The settings that can decide what is evaluated."""
    declared = resolved.settings.declarations()
    names = {name for name in declared if declared[name].kind in (Kind.RECIPE, Kind.INPUT)}
    return names - {"resume", "extend"}


def _as_in_run(run: Manifest, resolved: Resolved[TrainSettings]) -> Resolved[TrainSettings]:
    """The settings with the run's values for all that decides the evaluation and is not given."""
    # Code runs only if it is named now, and never because a run folder names it.
    names = (_deciding(resolved) | {"resume", "batch_size", "eval_iters"}) - {"model_factory"}
    names -= {"chat_template"}  # the saved model has its text
    if run.has_rewards and not resolved.is_given("reward"):
        refuse_unnamed_rewards(run.settings)
    if resolved.is_given("data") and resolved.settings.data != run.settings["data"]:
        names -= {"val_data", "data_weights"}
    return resolved.with_recorded(run.settings | {key: located(run, key) for key in _DATA}, names)
