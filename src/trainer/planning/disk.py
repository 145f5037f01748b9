"""Whether what a run will write fits on its volume, asked before step 1."""

import logging
from collections.abc import Iterable
from pathlib import Path

from trainer.engine.pace import count_evaluations_and_saves
from trainer.engine.task import Task
from trainer.errors import TrainerError
from trainer.runs.folder import RunFolder
from trainer.settings.urls import is_url
from trainer.settings.weight_types import LLAMA_CPP_TYPES
from trainer.storage.objects import places
from trainer.storage.volumes import free_bytes
from trainer.units import format_bytes

_BYTES_PER_EXPORTED = {"f32": 4, "f16": 2, "bf16": 2, "q8_0": 34 / 32, "q4_0": 18 / 32}
# llama-quantize reads an f16 file, which lies beside its output until that is whole.
_BYTES_PER_EXPORTED |= {name: 2 + bits / 8 for name, bits in LLAMA_CPP_TYPES.items()}

log = logging.getLogger(__name__)


def require_room(task: Task, folder: RunFolder, first_step: int) -> None:
    """Refuse a run whose checkpoints cannot fit on its volume, and warn if it may fill it later.

    Only tensors are counted, so that no run which would fit is refused.
    """
    if (free := free_bytes(folder.path)) is None:
        return
    settings = task.settings
    where = places.root() if is_url(settings.out) else folder.path
    replaced = _size((folder.checkpoints.folder, folder.best, folder.model))
    needed = _peak_bytes(task, first_step, settings.keep_checkpoints or 1) - replaced
    if needed > free:
        fits_with_one = _peak_bytes(task, first_step, 1) - replaced <= free
        raise TrainerError(
            f"The disk is full, or would be: this run needs {format_bytes(needed)} more in "
            f"{where}, and {format_bytes(free)} is free.",
            "Free some space"
            + (", pass --keep-checkpoints 1," if fits_with_one else "")
            + (
                " or give the cache a larger volume."
                if is_url(settings.out)
                else " or choose another --out."
            ),
        )
    # What piles up without bound can be moved away while the run trains.
    in_all = bytes_at_most(task, first_step) - replaced - _size([folder.segments.folder])
    if in_all > free:
        log.warning(
            "By its end this run needs %s more in %s, and %s is free. Limit --keep-checkpoints%s.",
            format_bytes(in_all),
            where,
            format_bytes(free),
            " and --keep-segments" if _segments(task) else "",
        )


def bytes_at_most(task: Task, first_step: int = 0) -> int:
    """The most bytes that --out will hold, with every kept checkpoint, segment and export."""
    settings, segments = task.settings, _segments(task)
    segments = min(segments, task.segments_kept or segments)
    keep = settings.keep_checkpoints or task.steps
    if settings.always_save_checkpoint:
        keep += count_evaluations_and_saves(first_step + 1, task)[0]
    exported = _BYTES_PER_EXPORTED[settings.quantize] if settings.export != "none" else 0
    besides = segments * _model_bytes(task) + exported * task.footprint.trained_parameters
    by_time = settings.keep_checkpoints + 1 if settings.save_every else 0
    return _peak_bytes(task, first_step, keep, by_time) + int(besides)


def bytes_moved(task: Task, evaluations: int, saves: int) -> int:
    """The bytes that a run reads and writes as weights, if each evaluation is the best so far."""
    frozen, has_best = task.footprint.frozen, bool(task.inputs["val_data"])
    models = 1 + (evaluations if has_best else 0) + saves + _segments(task)
    pretrained = _model_bytes(task) if task.weights.is_pretrained else 0
    base = frozen.file_bytes if frozen else pretrained
    return base + models * _model_bytes(task) + saves * _optimizer_bytes(task)


def checkpoint_bytes(task: Task) -> int:
    return _model_bytes(task) + _optimizer_bytes(task)


def _segments(task: Task) -> int:
    """How many segments the run completes."""
    last = task.position(task.steps)
    return last.segment - (not last.ends_segment) if last.segment else 0


def _peak_bytes(task: Task, first_step: int, keep: int, saves_by_time: int = 0) -> int:
    """The peak bytes of checkpoints, best/ and model/, if `keep` checkpoints are kept.

    An old checkpoint is deleted only once the new one is complete.
    """
    saves = (first_step > 0) + count_evaluations_and_saves(first_step + 1, task)[1]
    saves = 1 if first_step == task.steps else max(saves, saves_by_time)
    model, checkpoint = _model_bytes(task), checkpoint_bytes(task)
    best = model if task.inputs["val_data"] else 0
    return best + max(min(saves, keep + 1) * checkpoint, min(saves, keep) * checkpoint + model)


def _model_bytes(task: Task) -> int:
    return 4 * task.footprint.trained_parameters


def _optimizer_bytes(task: Task) -> int:
    settings, footprint = task.settings, task.footprint
    if settings.optimizer == "muon":  # one value for a weight in a layer, and two for the others
        return 2 * _model_bytes(task) - 4 * (footprint.in_layers or footprint.parameters)
    moments = 2 if settings.optimizer == "adamw" else int(settings.momentum > 0)
    return moments * _model_bytes(task)


def _size(folders: Iterable[Path]) -> int:
    return sum(path.lstat().st_size for folder in folders for path in folder.rglob("*.safetensors"))
