"""Subsets of the examples: split for validation, and packed into micro-batches."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import numpy.typing as npt

from trainer.data.batch import IGNORED, Batch
from trainer.data.order import Indices, spread
from trainer.data.records.examples import ID_BITS, REJECTED, TRAINED, Examples
from trainer.data.tokens.tokenizer import Ids
from trainer.errors import InputError

_DEFAULT_VAL_FRACTION, _DEFAULT_MAX_VAL_EXAMPLES = 0.05, 200

Keys = npt.NDArray[np.uint64]
T = TypeVar("T")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Selection:
    """Some of a data set's examples, in order."""

    examples: Examples
    indices: Indices

    def __len__(self) -> int:
        return len(self.indices)

    @property
    def tokens(self) -> int:
        return int(self.examples.lengths[self.indices].sum())

    @property
    def sha256(self) -> str:
        """The hash of the ids and loss masks. For a whole file, it is what `inspect` shows."""
        return self.examples.sha256(self.indices)

    @property
    def keys(self) -> Keys:
        return self.examples.keys[self.indices]

    def where(self, is_chosen: npt.NDArray[np.bool_]) -> "Selection":
        return Selection(self.examples, self.indices[is_chosen])

    def spread(self, most: int) -> "Selection":
        """Up to `most` of the examples, from all along their order."""
        return Selection(self.examples, self.indices[spread(len(self), most)])

    def split(self, fraction: float | None) -> tuple["Selection", "Selection"]:
        """Split into training and validation examples.

        The split follows the hash of the content, so it needs no seed and duplicates stay together.
        """
        distinct = np.unique(self.keys)
        if fraction is None:
            count = min(_DEFAULT_MAX_VAL_EXAMPLES, int(len(distinct) * _DEFAULT_VAL_FRACTION + 0.5))
        else:
            count = min(len(distinct) - 1, max(int(fraction > 0), round(len(distinct) * fraction)))
        is_held_out = self.keys < distinct[count]
        return self.where(~is_held_out), self.where(is_held_out)

    def batches(self, micro_batch_tokens: int, share: slice = slice(None)) -> Iterator[Batch]:
        """Pack the rows of this rank's `share` into micro-batches, but for rejected answers."""
        rows = (row for index in self.indices[share].tolist() for row in self.examples.rows(index))
        return packed((row for row in rows if not row[0] & REJECTED), micro_batch_tokens)


def packed(rows: Iterable[Ids], micro_batch_tokens: int) -> Iterator[Batch]:
    """Pack rows into micro-batches, with no padding."""
    parts = in_micro_batches(map(trimmed, rows), lambda row: len(row) - 1, micro_batch_tokens)
    return map(as_batch, parts)


def trimmed(row: Ids) -> Ids:
    """The row up to its last trained token, since what follows affects no loss."""
    return row[: np.flatnonzero(row & TRAINED)[-1] + 1]


def in_micro_batches(items: Iterable[T], size: Callable[[T], int], most: int) -> Iterator[list[T]]:
    """Group the items in their order, up to `most` tokens together. A larger one is alone."""
    waiting: list[T] = []
    tokens = 0
    for item in items:
        if waiting and tokens + size(item) > most:
            yield waiting
            waiting, tokens = [], 0
        waiting.append(item)
        tokens += size(item)
    if waiting:
        yield waiting


def usable(examples: Examples, name: str, *, names_it: bool = False) -> Selection:
    """Select all the examples, and warn of whatever was dropped, cut or changed.

    It is an error if none is left. With `names_it`, each warning begins with the name.
    """
    report = examples.report
    if not report.kept:
        lost_answers = report.dropped_for["no_answer"]
        advice = [f"Raise --seq-len from {report.seq_len}."] if lost_answers else []
        raise InputError(
            f"No record of {name} is left to use.", "\n".join(report.warnings + advice)
        )
    for warning in report.warnings:
        log.warning("%s", f"{name}: {warning}" if names_it else warning)
    return Selection(examples, np.arange(len(examples)))


def as_batch(rows: Sequence[Ids]) -> Batch:
    inputs = np.concatenate([row[:-1] for row in rows]).astype(np.int64)
    following = np.concatenate([row[1:] for row in rows]).astype(np.int64)
    targets = np.where(following & TRAINED, following & ID_BITS, IGNORED)
    return Batch((inputs & ID_BITS)[None], targets[None], tuple(len(row) - 1 for row in rows))
