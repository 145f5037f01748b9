"""Frozen matrices, handed out a tile of rows at a time: from memory, or from their files.

On a CPU both kinds give the same tiles, so uncompiled results are the same to the bit.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import torch
from torch import Tensor

from trainer.models.streaming.stored import StoredTensor, aligned_buffer

# Large enough for a product to run at full speed.
TILE_VALUES = 1 << 22
MOST_TILE_ROWS = 4096
# A GPU would wait for many small products to be launched. This holds any layer of an 8B model.
_GPU_PRODUCT_VALUES = 1 << 26
# Two tiles as they are stored and one as it is multiplied, each in float32 at most.
STREAMING_BYTES = 3 * 4 * TILE_VALUES


def held_dtype(stored: torch.dtype, dtype: torch.dtype, device: str) -> torch.dtype:
    """The type in which a matrix is kept in memory to compute in `dtype`. It loses no precision."""
    return torch.float32 if (device, dtype) == ("cpu", torch.float32) else stored


class Matrix(ABC):
    """A frozen weight matrix that is read in tiles: blocks of consecutive rows."""

    def __init__(
        self, shape: tuple[int, ...], *, is_on_gpu: bool = False, is_int8: bool = False
    ) -> None:
        self.shape = shape
        values = TILE_VALUES * (2 if is_int8 else 1)  # faster products need larger tiles
        # A multiple of 16 keeps each tile aligned, and alignment can change a kernel's rounding.
        self.tile_rows = min(MOST_TILE_ROWS, max(16, values // shape[1] // 16 * 16))
        self.product_rows = (
            _GPU_PRODUCT_VALUES // shape[1] // 64 * 64 if is_on_gpu else self.tile_rows
        )
        self.whole: Tensor | None = None  # the full tensor, if it is in memory and not quantised
        self.stored: StoredTensor | None = None  # where it is streamed from
        self.before_tile: Callable[[], None] = lambda: None

    def tiles(self, dtype: torch.dtype, purpose: str) -> Iterator[tuple[slice, Tensor]]:
        """Yield each tile's rows and values. A tile is valid until the next is asked for.

        `purpose` (forward, backward or loss) helps to predict which tile that will be.
        """
        # The loss takes small tiles on a GPU too, to bound the memory of its logits.
        count = self.tile_rows if purpose == "loss" else self.product_rows
        for first in range(0, self.shape[0], count):
            self.before_tile()
            rows = slice(first, min(first + count, self.shape[0]))
            yield rows, self._tile(rows, dtype, purpose)

    def times(self, left: Tensor, purpose: str, onto: Tensor | None, *, transposed: bool) -> Tensor:
        """`left` times the matrix or its transpose, added to `onto` if that is given."""
        inputs, outputs = self.shape[:: -1 if transposed else 1]
        result = left.new_empty(*left.shape[:-1], outputs) if onto is None else onto
        flat, into, adds = left.reshape(-1, inputs), result.view(-1, outputs), onto is not None
        tiles = self.tiles(left.dtype, purpose)
        if transposed:
            for rows, tile in tiles:
                into[:, rows].addmm_(flat, tile.T, beta=int(adds))
        elif left.dtype == torch.float32 or self.shape[0] <= self.product_rows:
            for rows, tile in tiles:
                into.addmm_(flat[:, rows], tile, beta=int(adds or rows.start > 0))
        else:  # the tiles' products are summed, which must be done in float32
            total = into.float() if adds else torch.zeros_like(into, dtype=torch.float32)
            for rows, tile in tiles:
                total += flat[:, rows] @ tile
            into.copy_(total)
        return result

    @abstractmethod
    def rows(self, ids: Tensor) -> Tensor:
        """Look up rows, as an embedding does: float32, shaped like `ids` plus one dimension."""

    @abstractmethod
    def _tile(self, rows: slice, dtype: torch.dtype, purpose: str) -> Tensor: ...


class HeldMatrix(Matrix):
    """A matrix that is resident in memory."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__(tuple(weight.shape), is_on_gpu=weight.is_cuda)
        self.whole = self._weight = weight

    @classmethod
    def read(cls, stored: StoredTensor, dtype: torch.dtype, device: str) -> "HeldMatrix":
        held = held_dtype(stored.dtype, dtype, device)
        weight = torch.empty(stored.shape, dtype=held, device=device)
        matrix = cls(weight)
        rows = matrix.tile_rows
        for part, values in zip(weight.split(rows), stored.read_in_parts(rows), strict=True):
            part.copy_(values)
        return matrix

    def rows(self, ids: Tensor) -> Tensor:
        return self._weight[ids].float()

    def _tile(self, rows: slice, dtype: torch.dtype, purpose: str) -> Tensor:
        return self._weight[rows].to(dtype)


class _Request(NamedTuple):
    matrix: "StreamedMatrix"
    first: int
    purpose: str


class TileReader:
    """Reads the next tile in the background while the caller multiplies this one.

    Micro-batches read matrices in the same order, so it prefetches what came next last time.
    """

    def __init__(self, device: str) -> None:
        self._thread = ThreadPoolExecutor(1, "tile-reader")
        self._stored = [aligned_buffer(4 * TILE_VALUES, pinned=device == "cuda") for _ in range(2)]
        self._converted = torch.empty(4 * TILE_VALUES, dtype=torch.uint8, device=device)
        self._ahead: tuple[_Request, Future[Tensor]] | None = None
        self._last: _Request | None = None
        self._came_after: dict[_Request | None, _Request] = {}

    def tile(self, request: _Request, dtype: torch.dtype) -> Tensor:
        is_prefetched = self._ahead is not None and self._ahead[0] == request
        tile = (self._ahead if self._ahead and is_prefetched else self._start(request))[1].result()
        self._came_after[self._last], self._last = request, request
        following = request._replace(first=request.first + len(tile))
        guess = following if following.first < request.matrix.shape[0] else None
        guess = guess or self._came_after.get(request)
        if tile.dtype != dtype or tile.device != self._converted.device or tile.data_ptr() % 64:
            space = self._converted[: tile.numel() * dtype.itemsize]
            tile = space.view(dtype).view(tile.shape).copy_(tile)
        self._ahead = self._start(guess) if guess else None
        return tile

    def _start(self, request: _Request) -> tuple[_Request, Future[Tensor]]:
        stored, first = request.matrix.stored, request.first
        rows = min(request.matrix.tile_rows, stored.shape[0] - first)
        self._stored.reverse()
        return request, self._thread.submit(stored.read_tile, first, rows, self._stored[0])


class StreamedMatrix(Matrix):
    """A matrix that stays in its file, and is read again at every use."""

    def __init__(self, stored: StoredTensor, reader: TileReader) -> None:
        super().__init__(stored.shape, is_int8=stored.dtype == torch.int8)
        self.stored: StoredTensor = stored
        self._reader = reader

    def rows(self, ids: Tensor) -> Tensor:
        distinct, places = ids.unique(return_inverse=True)
        found = torch.empty(len(distinct), self.shape[1], dtype=self.stored.dtype)
        for index, row in zip(distinct.tolist(), found, strict=True):
            if not 0 <= index < self.shape[0]:  # or the next tensor in the file would be read
                raise IndexError(f"{self.stored.name} has no row {index}")
            self.stored.read_rows(index, row)
        return found.to(ids.device)[places].float()

    def _tile(self, rows: slice, dtype: torch.dtype, purpose: str) -> Tensor:
        return self._reader.tile(_Request(self, rows.start, purpose), dtype)
