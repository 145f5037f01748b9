"""Micro-batches of pairs or labelled answers, with the reference model's log-probabilities."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import numpy.typing as npt

from trainer.data.batch import IGNORED, Batch, MicroBatching, Prefix, with_row_before
from trainer.data.order import Indices
from trainer.data.records.examples import REJECTED, TRAINED
from trainer.data.records.selection import Selection, as_batch, in_micro_batches, trimmed
from trainer.data.tokens.tokenizer import Ids

Floats = npt.NDArray[np.float64]
Flags = npt.NDArray[np.bool_]


@dataclass(frozen=True, kw_only=True)
class PreferenceBatch(Batch):
    """A row for each answer. Of a pair, the rejected one follows the chosen one."""

    is_rejected: Flags  # of each row
    is_answer: Flags  # of each trained token: --train-on all adds those of a chosen row's prompt
    reference: Floats  # each answer's log-probability under the reference model
    # The trained tokens of chosen rows for each example, on average over the whole step.
    chosen_tokens: float = 0.0
    # For KTO: each row's prompt with another's answer, and the KL estimate of the whole step.
    mismatched: "PreferenceBatch | None" = None
    baseline: float = 0.0

    def _prefixes(self) -> list[Prefix]:
        """A pair's prompt with any equal start of its answers, or else a system prompt."""
        return with_row_before(self.rows)


class PreferenceSet:
    """The examples of some sources, numbered through all of them."""

    def __init__(
        self,
        parts: Sequence[Selection],
        *,
        with_prompts: Sequence[bool] = (),
        mismatched_up_to: int | None = None,
    ) -> None:
        """`with_prompts` says for each source whether its chosen rows train their prompts too.

        With `mismatched_up_to`, each micro-batch has mismatched rows of at most that length.
        """
        self._parts, self._longest_mismatch = parts, mismatched_up_to
        self.has_mismatched = mismatched_up_to is not None
        self._with_prompts = with_prompts or [False] * len(parts)
        self._starts = np.cumsum([0, *map(len, parts)])
        # For each example: of its chosen and its rejected row, or of its own and its mismatched.
        self.reference: Floats = np.zeros((self._starts[-1], 2))

    def __len__(self) -> int:
        return len(self.reference)

    def numbers_of(self, examples: Sequence[tuple[int, int]]) -> Indices:
        """The numbers of examples that are each given as a source and an index there."""
        places = (
            self._starts[source] + np.searchsorted(self._parts[source].indices, index)
            for source, index in examples
        )
        return np.fromiter(places, np.int64)

    def numbers_in(self, source: int) -> Indices:
        return np.arange(self._starts[source], self._starts[source + 1])

    def count_tokens(self, numbers: Indices) -> int:
        """About how many tokens the reference model reads for these examples."""
        return int(self._lengths[numbers].sum()) * (2 if self.has_mismatched else 1)

    def chosen_tokens(self, numbers: Indices) -> float:
        """`PreferenceBatch.chosen_tokens` for a step of these examples."""
        rows = (row for number in numbers.tolist() for row in self._targets(number))
        trained = (np.count_nonzero(row & TRAINED) for row in rows if not row[0] & REJECTED)
        return float(sum(trained)) / len(numbers)

    def batches(
        self, numbers: Indices, micro_batching: MicroBatching, chosen_tokens: float = 0.0
    ) -> Iterator[PreferenceBatch]:
        """This rank's share of the examples in micro-batches. A pair is never divided."""
        own = numbers[micro_batching.share].tolist()
        for part in in_micro_batches(own, self._size, micro_batching.tokens):
            reference = self.reference[part]
            rows = [row for number in part for row in self._rows(number)]
            targets = [row for number in part for row in self._targets(number)]
            mismatched = None
            if self._longest_mismatch:
                others = [self._mismatched(number, self._longest_mismatch) for number in part]
                mismatched = _batch(others, others, reference[:, 1])
            own_reference = reference.ravel() if len(rows) > len(part) else reference[:, 0]
            yield _batch(rows, targets, own_reference, chosen_tokens, mismatched)

    def _size(self, number: int) -> int:
        return sum(len(row) - 1 for row in self._rows(number))

    def _source(self, number: int) -> int:
        return int(np.searchsorted(self._starts, number, "right")) - 1

    def _rows(self, number: int) -> list[Ids]:
        part = self._parts[source := self._source(number)]
        index = int(part.indices[number - self._starts[source]])
        return [trimmed(row) for row in part.examples.rows(index)]

    def _targets(self, number: int) -> list[Ids]:
        """The example's rows, in which a chosen one may train its prompt too."""
        rows = self._rows(number)
        if self._with_prompts[self._source(number)] and not rows[0][0] & REJECTED:
            rows[0] = np.concatenate([rows[0][:1], rows[0][1:] | np.uint32(TRAINED)])
        return rows

    def _mismatched(self, number: int, longest: int) -> Ids:
        """The example's prompt, followed by its partner's answer."""
        (row,), (other,) = self._rows(number), self._rows(int(self._partners[number]))
        prompt = row[: np.flatnonzero(row & TRAINED)[0]]
        return np.concatenate([prompt, other[other & TRAINED != 0]])[:longest]

    @cached_property
    def _lengths(self) -> Indices:
        return np.concatenate([part.examples.lengths[part.indices] for part in self._parts])

    @cached_property
    def _partners(self) -> Indices:
        """For each example another, halfway round the order of their prompts' hashes.

        So it has another prompt even in a sorted file. It never changes, so that the reference
        model reads each mismatched row once.
        """
        order = np.argsort(np.concatenate([part.keys for part in self._parts]), kind="stable")
        partners = np.empty_like(order)
        partners[order] = np.roll(order, len(order) // 2)
        return partners


def _batch(
    rows: Sequence[Ids],
    targets: Sequence[Ids],
    reference: Floats,
    chosen_tokens: float = 0.0,
    mismatched: PreferenceBatch | None = None,
) -> PreferenceBatch:
    """Pack the rows. `targets` are the same rows, perhaps with more tokens trained."""
    answers, whole = as_batch(rows), as_batch(targets)
    return PreferenceBatch(
        whole.inputs,
        whole.targets,
        whole.row_lengths,
        is_rejected=np.array([bool(row[0] & REJECTED) for row in rows]),
        is_answer=answers.targets[whole.targets != IGNORED] != IGNORED,
        reference=reference,
        chosen_tokens=chosen_tokens,
        mismatched=mismatched,
    )


@dataclass(frozen=True)
class ReferenceBlock:
    """Examples whose reference log-probabilities are computed, and stored, together."""

    examples: PreferenceSet
    numbers: Indices
    is_validation: bool
