"""The model card of any model that a run saved. Only model/ has one on disk."""

import dataclasses
from typing import Any

from trainer.models.source import ModelSource
from trainer.pipelines.registry import PIPELINES
from trainer.reporting.card import model_card
from trainer.reporting.outcome import outcome_of, outcome_of_best
from trainer.reporting.scores import metrics_of
from trainer.runs.checkpoints import MARKER
from trainer.runs.folder import CARD
from trainer.runs.manifest import Manifest, read_if_valid
from trainer.runs.results import BEST_RECORD, SEGMENT_RECORD, weights_sha256
from trainer.runs.schemas import BestRecord, SegmentRecord


def card_of(model: ModelSource) -> str | None:
    """The card in the model's folder, or else a new one. None for a model that no run made."""
    if model.manifest and (model.path / CARD).is_file():
        return (model.path / CARD).read_text(encoding="utf-8", errors="replace")
    return new_card(model)


def new_card(model: ModelSource) -> str | None:
    """The card that this version writes for a model of a run."""
    run, path = model.manifest, model.path
    if run is None or run.pipeline not in PIPELINES:
        return None
    declared = PIPELINES[run.pipeline].settings.declarations()
    if (facts := _saved_on_the_way(model, run)) is not None:
        names = sorted(file.name for file in model.weight_files())
        facts |= {"files": [file.name for file in path.iterdir()]}
        return model_card(run, declared, facts | {"weights_sha256": weights_sha256(path, names)})
    if run.result is None:
        return None
    result = run.result | {"outcome": outcome_of(run)}
    return model_card(dataclasses.replace(run, result=result), declared)


def _saved_on_the_way(model: ModelSource, run: Manifest) -> dict[str, Any] | None:
    """The step and the losses of best/, a segment's model or a checkpoint."""
    if best := read_if_valid(model.path / BEST_RECORD, BestRecord):
        key = "probe_loss" if "stream" in run.inputs else "val_loss"
        facts = {"step": best["step"], key: best["val_loss"], "outcome": outcome_of_best(run)}
        return facts | {"metrics": metrics_of(best.get("metrics", {}), {}, best)}
    if segment := read_if_valid(model.path / SEGMENT_RECORD, SegmentRecord):
        return segment
    return {"step": run.checkpoint_step or run.step} if (model.path / MARKER).is_file() else None
