"""Whether what a run will write fits on its volume, asked before step 1."""

import logging
from collections.abc import Iterable
from pathlib import Path

from trainer.engine.task import Task
from trainer.host.units import format_bytes
from trainer.host.volumes import free_bytes
from trainer.runs.folder import RunFolder
from trainer.settings.errors import TrainerError

log = logging.getLogger(__name__)


def require_room(task: Task, folder: RunFolder, first_step: int) -> None:
    """Only tensors are counted, so that no run which would fit is refused."""
    if (free := free_bytes(folder.path)) is None:
        return
    settings = task.settings
    replaced = _size((folder.checkpoints.folder, folder.best, folder.model))
    needed = _peak_bytes(task, first_step, settings.keep_checkpoints or 1) - replaced
    if needed > free:
        fits_with_one = _peak_bytes(task, first_step, 1) - replaced <= free
        raise TrainerError(
            f"The disk is full, or would be: this run needs {format_bytes(needed)} more in "
            f"{folder.path}, and {format_bytes(free)} is free.",
            "Free some space"
            + (", pass --keep-checkpoints 1," if fits_with_one else "")
            + " or choose another --out.",
        )
    # What piles up without bound can be moved away as the run goes on.
    last = task.position(task.steps)
    segments = last.segment - (not last.ends_segment) if last.segment else 0
    segments = min(segments, getattr(settings, "keep_segments", 0) or segments)
    in_all = _peak_bytes(task, first_step, settings.keep_checkpoints or task.steps) - replaced
    in_all += segments * _model_bytes(task) - _size([folder.segments.folder])
    if in_all > free:
        log.warning(
            "By its end this run needs %s more in %s, and %s is free. Limit --keep-checkpoints%s.",
            format_bytes(in_all),
            folder.path,
            format_bytes(free),
            " and --keep-segments" * bool(segments),
        )


def _peak_bytes(task: Task, first_step: int, keep: int) -> int:
    """An old checkpoint goes only once the new one is whole."""
    interval = task.settings.save_interval
    saves = (first_step > 0) + -(-task.steps // interval) - first_step // interval
    saves = 1 if first_step == task.steps else saves
    model, checkpoint = _model_bytes(task), _model_bytes(task) + _optimizer_bytes(task)
    best = model if task.inputs["val_data"] else 0
    return best + max(min(saves, keep + 1) * checkpoint, min(saves, keep) * checkpoint + model)


def _model_bytes(task: Task) -> int:
    return 4 * task.footprint.trained_parameters


def _optimizer_bytes(task: Task) -> int:
    settings = task.settings
    moments = {"adamw": 2, "muon": 1, "sgd": int(settings.momentum > 0)}[settings.optimizer]
    return moments * _model_bytes(task)


def _size(folders: Iterable[Path]) -> int:
    return sum(path.lstat().st_size for folder in folders for path in folder.rglob("*.safetensors"))
