"""Tensors in safetensors files, read a few rows at a time.

They are read and not memory-mapped: mapped pages count as this process's memory, and an I/O error
in a mapped file ends the process with no chance to save.
"""

import json
import math
import os
import threading
import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from trainer.errors import ChangedFileError, InputError, first_line
from trainer.host.faults import explain_fault
from trainer.runs.checkpoints import PICKLED_ADAPTER_WEIGHTS
from trainer.storage.unchanged import HashedFile, OpenFile, Version

_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
_BLOCK = 4096  # direct I/O must be aligned to this, in the file and in memory


def aligned_buffer(size: int, *, pinned: bool) -> Tensor:
    """A buffer of at least `size` bytes that starts on a block boundary, for direct I/O."""
    buffer = torch.empty(size + 3 * _BLOCK, dtype=torch.uint8, pin_memory=pinned)
    return buffer[-buffer.data_ptr() % _BLOCK :]


class WeightFile(OpenFile):
    """An open safetensors file. A read fails if the file has changed since it was hashed.

    Checksums of each tile would slow every step, so the timestamps say when to hash it again.
    """

    def __init__(self, path: Path, hashed: HashedFile | None = None) -> None:
        """Open it. With no hash to compare, any write since now counts as a change."""
        super().__init__(path)
        self._hashed = hashed
        self._checking = threading.Lock()
        self._uncached: int | None = None
        if hashed:
            self.version = hashed.version
            self._has_held_still(hashed.version)

    def bypass_cache(self) -> None:
        """Read tiles with direct I/O, which bypasses the page cache.

        For a model that the cache cannot hold, filling it costs a core and gains nothing.
        """
        with suppress(AttributeError, OSError):  # not every system or volume can
            self._uncached = os.open(self.path, os.O_RDONLY | os.O_DIRECT)
            weakref.finalize(self, os.close, self._uncached)
            if not os.path.sameopenfile(self._uncached, self.descriptor):
                self._uncached = None

    def _require_whole(self) -> None:
        try:
            with safe_open(self.path, "numpy"):  # checks the header, and each offset and size in it
                pass
        except SafetensorError as error:
            raise InputError(
                f"{self.path} is not a whole safetensors file: {first_line(error)}",
                "Download or copy it again.",
            ) from None

    def tensors(self) -> dict[str, "StoredTensor"]:
        self._require_whole()
        length = bytearray(8)
        self.read(0, memoryview(length))
        header = bytearray(int.from_bytes(length, "little"))
        self.read(8, memoryview(header))
        start = 8 + len(header)
        found = {}
        for name, entry in json.loads(header).items():
            if name != "__metadata__":
                first, end = entry["data_offsets"]
                shape, kind = tuple(entry["shape"]), entry["dtype"]
                found[name] = StoredTensor(self, name, start + first, end - first, shape, kind)
        return found

    def read(self, offset: int, into: memoryview) -> None:
        while True:
            done, version = 0, self.version
            while count := os.preadv(self.descriptor, [into[done:]], offset + done):
                if (done := done + count) == len(into):
                    break
            if self._has_held_still(version):
                break
        if done < len(into):
            raise ChangedFileError(self.path)

    def read_aligned(self, offset: int, size: int, buffer: Tensor) -> Tensor:
        """Read `size` bytes at `offset` into an `aligned_buffer`, and return the view of them."""
        skew, version = offset % _BLOCK, self.version
        if self._uncached is not None and skew % 4 == 0:
            blocks = buffer[: math.ceil((skew + size) / _BLOCK) * _BLOCK].numpy().data
            with suppress(OSError):
                if os.preadv(self._uncached, [blocks], offset - skew) >= skew + size:
                    if self._has_held_still(version):
                        return buffer[skew : skew + size]
                    return self.read_aligned(offset, size, buffer)
            self._uncached = None
        self.read(offset, buffer[:size].numpy().data)
        return buffer[:size]

    def _has_held_still(self, since: Version) -> bool:
        """Whether what was read since that version is sound. If not, it has to be read again."""
        with self._checking:
            if self.was_written and not self.accept_if(self._is_same):
                raise ChangedFileError(self.path)
            return self.version == since

    def _is_same(self) -> bool:
        if self._hashed:
            return self.sha256() == self._hashed.sha256
        now = Version.of(self.descriptor)
        return (now.size, now.modified) == (self.version.size, self.version.modified)


class _PickledAdapter(WeightFile):
    """An adapter as early versions of PEFT saved it. It is held in memory, as safetensors."""

    def _require_whole(self) -> None:
        try:
            state = torch.load(self.path, "cpu", weights_only=True)
            self._content = save({name: own.contiguous().clone() for name, own in state.items()})
        except Exception as error:  # a damaged pickle raises any type
            if explain_fault(error):
                raise
            raise InputError(
                f"{self.path} is damaged, or holds more than weights and could run code.",
                "Download or copy it again.",
            ) from None

    def read(self, offset: int, into: memoryview) -> None:
        into[:] = memoryview(self._content)[offset : offset + len(into)]


@dataclass(frozen=True, eq=False)
class StoredTensor:
    """A tensor's place, shape and type in a safetensors file."""

    file: WeightFile
    name: str
    offset: int
    size: int  # in bytes
    shape: tuple[int, ...]
    type_name: str

    @property
    def is_float(self) -> bool:
        return self.type_name in _DTYPES

    @property
    def dtype(self) -> torch.dtype:
        if not self.is_float:
            raise InputError(
                f"{self.name} in {self.file.path} is stored as {self.type_name}.",
                "Give weights in bfloat16, float16 or float32.",
            )
        return _DTYPES[self.type_name]

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    def read(self) -> Tensor:
        return self.read_rows(0, torch.empty(self.shape, dtype=self.dtype))

    def read_in_parts(self, rows: int) -> Iterator[Tensor]:
        """Yield it so many rows at a time."""
        for first in range(0, self.shape[0], rows):
            shape = min(rows, self.shape[0] - first), *self.shape[1:]
            yield self.read_rows(first, torch.empty(shape, dtype=self.dtype))

    def read_tile(self, first: int, rows: int, buffer: Tensor) -> Tensor:
        start = self.offset + first * self.row_bytes
        found = self.file.read_aligned(start, rows * self.row_bytes, buffer)
        return found.view(self.dtype).view(rows, -1)

    def read_rows(self, first: int, into: Tensor) -> Tensor:
        """Fill `into`, which has the stored type, from row `first` on."""
        memory = into.view(-1).view(torch.uint8).numpy().data
        self.file.read(self.offset + first * self.row_bytes, memory)
        return into


class StoredIntegers(StoredTensor):
    """A tensor of our own 8-bit copy. In a user's model, integers are refused."""

    @property
    def dtype(self) -> torch.dtype:
        return torch.int8


def stored_tensors(
    paths: Iterable[Path], hashed: Mapping[Path, HashedFile] | None = None
) -> dict[str, StoredTensor]:
    """The tensors of the files by name. `hashed` says what some of the files must still hold."""
    kinds = {PICKLED_ADAPTER_WEIGHTS: _PickledAdapter}
    files = (kinds.get(path.name, WeightFile)(path, (hashed or {}).get(path)) for path in paths)
    return {name: tensor for file in files for name, tensor in file.tensors().items()}
