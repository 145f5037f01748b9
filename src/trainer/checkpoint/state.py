"""Saving and loading a learner's weights and optimizer state, which rank 0 holds whole.

Rank 0 alone reads a checkpoint, whatever wrote it, and sends each tensor to the other ranks.
"""

from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from trainer.checkpoint.writing import Outline, write_all, write_tensors
from trainer.distributed.strategy import ParallelStrategy
from trainer.errors import InputError
from trainer.export.folder import ModelFolder
from trainer.host import memory
from trainer.optim.optimizer import Optimizer
from trainer.runs.checkpoints import MARKER, OPTIMIZER, Saving, shards_of
from trainer.settings.training import TrainSettings
from trainer.storage.json_files import read_json

_LEAST_DEFERRED_BYTES = 4 << 20  # less is written at once
_LEAST_SPARE_BYTES = 256 << 20

# By key: this rank's part of a tensor, and its full shape, or None if it is never sharded.
Parts = dict[str, tuple[Tensor, torch.Size | None]]


class State:
    """Saves and loads a model and optimizer that are not sharded."""

    def __init__(
        self,
        layout: ModelFolder,
        strategy: ParallelStrategy,
        optimizer: Optimizer,
        settings: TrainSettings,
    ) -> None:
        self._settings = settings
        self._peak_without_copy: int | None = None
        self._layout = layout
        self._strategy, self._group, self._model = strategy, strategy.group, strategy.model
        self._optimizer = optimizer

    def on_rank_zero(self, record: Callable[[], object]) -> None:
        """Call `record`, which may save, on rank 0 only. Every rank must call this."""
        if self._group.is_rank_zero:
            record()

    def save_result(self, folder: Path) -> None:
        self._layout.save_result(folder, self._model)

    def save_checkpoint(self, folder: Path, *, may_defer: bool = False) -> Saving:
        """Begin a checkpoint. If it `may_defer` and there is room, it works from a copy."""
        layout, model = self._layout, self._model
        layout.save_description(folder, model)
        contents = {
            layout.weights_file: {**layout.trained(model), **layout.buffers(model)},
            OPTIMIZER: self._optimizer.state(),
        }
        size = sum(tensor.nbytes for tensors in contents.values() for tensor in tensors.values())
        is_copied = may_defer and self._is_worth_deferring(size) and self._has_room_for(size)
        for tensors in contents.values() if is_copied else ():
            tensors.update({key: own.detach().to("cpu", copy=True) for key, own in tensors.items()})

        def finish() -> dict[str, str]:
            checksums = {}
            for name in list(contents):
                with (folder / name).open("wb") as file:
                    checksums[name] = write_all(file, contents.pop(name))
            return checksums

        return Saving(finish, is_copied)

    @torch.no_grad()
    def load(self, folder: Path, *, with_optimizer: bool) -> None:
        unloaded, constants = self._weights(), self._layout.buffers(self._model)
        for name, tensor in self._read(folder, self._layout.weights_file):
            if name in constants:
                continue
            weight, shape = unloaded.pop(self._layout.current_key(name), (None, None))
            if weight is None or shape != tensor.shape:
                raise InputError(f"{name} in {folder} does not fit the model of these settings.")
            weight.copy_(self._strategy.part(tensor))
        if unloaded:
            raise InputError(f"{folder} lacks {next(iter(unloaded))}, which this run trains.")
        if with_optimizer:
            self._optimizer.load_state(
                (name, self._strategy.part(tensor) if tensor.ndim else tensor)
                for name, tensor in self._read(folder, OPTIMIZER)
            )

    def _weights(self) -> dict[str, tuple[Tensor, torch.Size]]:
        """This rank's part of each trained weight and its full shape, by its key in the file."""
        return {
            key: (weight, weight.shape) for key, weight in self._layout.trained(self._model).items()
        }

    def _is_worth_deferring(self, size: int) -> bool:
        return self._settings.async_save and size >= _LEAST_DEFERRED_BYTES

    def _has_room_for(self, size: int) -> bool:
        """Whether a copy of that size leaves the steps their memory, with as much to spare."""
        is_on_cpu = self._strategy.device == "cpu"
        self._peak_without_copy = self._peak_without_copy or memory.peak_memory()
        for_steps = max(0, self._peak_without_copy - memory.resident_memory()) if is_on_cpu else 0
        limit = self._settings.memory_limit if is_on_cpu else None
        spare = memory.spare_memory(limit, self._group.local_size)
        return spare - for_steps > 2 * size + _LEAST_SPARE_BYTES

    def _read(self, folder: Path, whole_name: str) -> Iterator[tuple[str, Tensor]]:
        """Yield the tensors of a file, or of its shards, on every rank."""
        names = []
        if self._group.is_rank_zero:
            names = shards_of(whole_name, read_json(folder / MARKER)["files"]) or [whole_name]
        for name in self._group.broadcast(names):
            yield from self._read_file(folder / name)

    def _read_file(self, path: Path) -> Iterator[tuple[str, Tensor]]:
        if self._group.size == 1:
            with safe_open(path, "pt") as file:
                yield from ((name, file.get_tensor(name)) for name in file.offset_keys())
            return
        from trainer.distributed.torch_group import broadcast_tensor

        names = []
        if self._group.is_rank_zero:
            with safe_open(path, "pt") as file:
                names = file.offset_keys()
        for name in self._group.broadcast(names):
            tensor = torch.empty(())
            if self._group.is_rank_zero:
                with safe_open(path, "pt") as file:  # reopened, or mapped pages would pile up
                    tensor = file.get_tensor(name)
            shape, dtype = self._group.broadcast((tensor.shape, tensor.dtype))
            yield (
                name,
                broadcast_tensor(
                    tensor if self._group.is_rank_zero else torch.empty(shape, dtype=dtype)
                ),
            )


class StreamedState(State):
    """Writes a result one tensor at a time, since transformers would first copy all to RAM."""

    def save_result(self, folder: Path) -> None:
        self._save_result(folder)

    def _save_result(self, folder: Path | None) -> None:
        """With no folder, this rank only sends its shards."""
        layout, model, parts = self._layout, self._model, self._model_parts()
        if folder and layout.holds_buffers:  # they may be of any type
            layout.save_trained(folder, model)
        elif not layout.key_prefix and hasattr(model, "is_rearranged"):
            weights = {key: whole.cpu() for key, whole in self._wholes(parts) if folder}
            if folder:
                layout.save_pretrained(folder, model, weights)
        elif folder:
            outlines = {
                key: Outline(shape or part.shape, torch.float32)
                for key, (part, shape) in sorted(parts.items())
            }
            with (folder / layout.weights_file).open("wb") as file:
                write_tensors(file, outlines, (whole.float() for _, whole in self._wholes(parts)))
            layout.save_description(folder, model)
        else:
            deque(self._wholes(parts), maxlen=0)

    def _model_parts(self) -> Parts:
        buffers = self._layout.buffers(self._model)
        return {**self._weights(), **{name: (buffer, None) for name, buffer in buffers.items()}}

    def _wholes(self, parts: Parts) -> Iterator[tuple[str, Tensor]]:
        """Yield each full tensor in the order of the keys, gathering it if it is sharded."""
        for key, (part, shape) in sorted(parts.items()):
            yield key, self._strategy.whole(part.detach(), shape) if shape else part.detach()
