"""A micro-batch: the tokens of one forward pass, and their targets."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import ClassVar, NamedTuple

import numpy as np

from trainer.data.order import Indices

IGNORED = -100

Prefix = tuple[int, int]  # an earlier row, and how many tokens at its start are shared


class MicroBatching(NamedTuple):
    """How one rank splits its share of a step's sequences into micro-batches."""

    tokens: int  # the most in one micro-batch
    share: slice = slice(None)  # this rank's part of the sequences of all ranks


def with_row_before(rows: Sequence[Indices]) -> list[Prefix]:
    """What each row has in common with the one before. It keeps at least its last token."""
    prefixes = [(0, 0)]
    for index, (before, row) in enumerate(pairwise(rows)):
        most = min(len(before), len(row) - 1)
        prefixes.append((index, int((before[:most] == row[:most]).cumprod().sum())))
    return prefixes


@dataclass(frozen=True)
class SharedRows:
    """Packed rows, of which each leaves out a prefix that an earlier one holds."""

    lengths: tuple[int, ...]  # of what each row holds itself
    prefixes: tuple[Prefix, ...]
    held: Indices  # which tokens of the whole rows are left
    places: Indices  # for each token of the whole rows, its place among those

    @classmethod
    def of(cls, lengths: Sequence[int], prefixes: Sequence[Prefix]) -> "SharedRows":
        own = [length - shared for length, (_, shared) in zip(lengths, prefixes, strict=True)]
        held: list[Indices] = []
        places: list[Indices] = []
        ends = zip(accumulate(lengths), accumulate(own), strict=True)
        for (source, shared), length, (whole_end, end) in zip(prefixes, own, ends, strict=True):
            held.append(np.arange(whole_end - length, whole_end))
            tail = np.arange(end - length, end)
            places.append(np.concatenate([places[source][:shared], tail]) if shared else tail)
        return cls(tuple(own), tuple(prefixes), np.concatenate(held), np.concatenate(places))


@dataclass(frozen=True)
class Batch:
    """One micro-batch, as rows of equal length or as rows packed into one."""

    inputs: Indices  # rows x positions
    targets: Indices  # the token that follows each input, or IGNORED
    row_lengths: tuple[int, ...] | None = None  # set if the rows are packed into one

    attends_in_blocks: ClassVar[bool] = False  # see `packing.Rows`

    @classmethod
    def idle(cls, rows: int | None) -> "Batch":
        """A micro-batch that goes through the whole model and trains nothing.

        It has so many packed rows, or with None is not packed.
        """
        inputs = np.zeros((1, 2 * (rows or 1)), np.int64)
        return cls(inputs, np.full_like(inputs, IGNORED), (2,) * rows if rows else None)

    @property
    def tokens(self) -> int:
        return int(self.inputs.size)

    @property
    def trained_tokens(self) -> int:
        return int(np.count_nonzero(self.targets != IGNORED))

    @property
    def trained_per_row(self) -> list[int]:
        """The number of trained tokens in each row."""
        is_trained = self.targets != IGNORED
        rows = (
            np.split(is_trained[0], np.cumsum(self.row_lengths)[:-1])
            if self.row_lengths
            else is_trained
        )
        return [int(row.sum()) for row in rows]

    @property
    def positions(self) -> Indices:
        """The position of each packed token within its row."""
        assert self.row_lengths
        return np.concatenate([*map(np.arange, self.row_lengths)])[None]

    @property
    def rows(self) -> list[Indices]:
        """The inputs of each packed row."""
        assert self.row_lengths
        return np.split(self.inputs[0], np.cumsum(self.row_lengths)[:-1])

    def shared_rows(self) -> SharedRows:
        assert self.row_lengths
        return SharedRows.of(self.row_lengths, self._prefixes())

    def _prefixes(self) -> list[Prefix]:
        """The untrained tokens that all rows start with, such as a system prompt."""
        lengths = np.array(self.row_lengths)
        starts = (np.cumsum(lengths) - lengths)[:, None] + np.arange(lengths.min() - 1)
        ids = self.inputs[0, starts]
        is_common = ((ids == ids[0]) & (self.targets[0, starts] == IGNORED)).all(0)
        return [(0, 0)] + [(0, int(is_common.cumprod().sum()))] * (len(lengths) - 1)
