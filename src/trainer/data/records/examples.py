"""Tokenised records, which are read back one at a time."""

import dataclasses
import hashlib
from functools import cached_property
from typing import cast

import numpy as np
import numpy.typing as npt

from trainer.data.records.stored_questions import StoredQuestions
from trainer.data.tokens.tokenizer import Ids
from trainer.data.tokens.windows import Sliceable

# A token is stored as its id and these bits, so that one hash covers ids, masks and boundaries.
TRAINED, STARTS_ROW, STARTS_EXAMPLE = 1 << 31, 1 << 30, 1 << 29
REJECTED = 1 << 28  # on the first token of a row whose answer is rejected, or labelled as bad
ID_BITS = REJECTED - 1
_SCAN_TOKENS = 1 << 20


@dataclasses.dataclass
class Report:
    """Counts and warnings from tokenising a data set, as `trainer inspect` shows them."""

    shape: str = ""
    records: int = 0
    kept: int = 0
    dropped: int = 0
    truncated: int = 0
    duplicates: int = 0
    tokens: int = 0
    trained_tokens: int = 0
    sha256: str = ""
    seq_len: int = 0
    longest: int = 0
    no_loss_answers: int = 0  # answers of kept records that are marked, and so only context
    preference_pairs: int = 0
    # For preference tuning: pairs whose chosen answer is the longer, and all rejected answers.
    chosen_longer: int = 0
    bad_answers: int = 0
    dropped_for: dict[str, int] = dataclasses.field(default_factory=dict)
    histogram: dict[str, int] = dataclasses.field(default_factory=dict)  # lengths, by upper bound
    unused_fields: list[str] = dataclasses.field(default_factory=list)
    warnings: list[str] = dataclasses.field(default_factory=list)


@dataclasses.dataclass(frozen=True)
class Examples:
    """The tokenised records of a data set. An example is one record, in one or more rows."""

    report: Report
    keys: npt.NDArray[np.uint64]  # a hash of each record's content, whatever the tokenizer
    _ends: npt.NDArray[np.uint64]
    _tokens: Sliceable
    questions: StoredQuestions | None = None  # if the examples are prompts

    def __len__(self) -> int:
        return len(self.keys)

    def rows(self, index: int) -> list[Ids]:
        """The rows of one example, as stored tokens: ids with their flag bits."""
        tokens = self._stored(index)
        return np.split(tokens, np.flatnonzero(tokens & STARTS_ROW)[1:])

    @cached_property
    def lengths(self) -> npt.NDArray[np.int64]:
        """The tokens of each example, in all its rows."""
        return np.diff(self._ends, prepend=np.uint64(0)).astype(np.int64)

    def distinct_ids(self) -> npt.NDArray[np.int64]:
        """The ids that occur in any example."""
        found = np.empty(0, np.int64)
        for first in range(0, len(self._tokens), _SCAN_TOKENS):
            block = self._tokens[first : first + _SCAN_TOKENS]
            found = np.union1d(found, np.flatnonzero(np.bincount(block & ID_BITS)))
        return found

    def sha256(self, indices: npt.NDArray[np.int64]) -> str:
        """The hash of those examples' stored tokens, and of what their rewards can see."""
        digest = hashlib.sha256()
        for index in indices.tolist():
            digest.update(self._stored(index).data)
            digest.update(self.questions.content(index) if self.questions else b"")
        return digest.hexdigest()

    def _stored(self, index: int) -> Ids:
        first = int(self._ends[index - 1]) if index else 0
        return cast(Ids, self._tokens[first : int(self._ends[index])])
