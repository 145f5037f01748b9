"""The validation records of a fine-tuning run, as questions for its model to answer."""

import itertools
import logging
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from trainer.data.records.chat import ChatFormat
from trainer.data.records.encoder import end_texts
from trainer.data.records.examples import TRAINED
from trainer.data.records.question import Question
from trainer.data.records.questions import read_questions
from trainer.data.records.reader import Findings, RecordReader
from trainer.data.records.selection import Selection
from trainer.data.records.shapes import PLAIN_TEXT
from trainer.data.tokens.tokenizer import Tokenizer

_MOST_TO_SCORE = 1000
# For samples alone, reading a large file to its end again is not worth the time.
_RECORDS_TO_SEARCH = 20_000
_SPARE_TOKENS = 8

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ValidationQuestions:
    """Some validation examples by the name of their source, and the readers of those sources."""

    parts: Mapping[str, Selection]
    readers: Mapping[str, RecordReader]

    def to_score(self) -> "ValidationQuestions":
        """All, or of a source with very many a spread."""
        for name, part in self.parts.items():
            if len(part) > _MOST_TO_SCORE:
                log.info(
                    "--metric scores %s of the %s validation records of %s. `trainer eval` "
                    "scores all.",
                    *(f"{_MOST_TO_SCORE:,}", f"{len(part):,}", self.readers[name].name),
                )
        parts = {name: part.spread(_MOST_TO_SCORE) for name, part in self.parts.items()}
        return ValidationQuestions(parts, self.readers)

    def to_show(self, count: int) -> "ValidationQuestions":
        """About so many, of the first sources."""
        parts = {}
        for name, part in itertools.islice(self.parts.items(), count):
            early = part.where(part.indices <= max(_RECORDS_TO_SEARCH, part.indices[:count][-1]))
            parts[name] = early.spread(max(1, count // len(self.parts)))
        return ValidationQuestions(parts, self.readers)

    def __len__(self) -> int:
        return sum(map(len, self.parts.values()))

    @property
    def may_have_prompts(self) -> bool:
        return any(part.examples.report.shape != PLAIN_TEXT for part in self.parts.values())

    @property
    def tokens(self) -> int:
        return sum(part.tokens for part in self.parts.values())

    @property
    def answer_limit(self) -> int:
        """Tokens enough for an answer that is twice as long as the longest reference."""
        rows = (
            row
            for part in self.parts.values()
            for index in part.indices.tolist()
            for row in part.examples.rows(index)
        )
        longest = max((int(np.count_nonzero(row & TRAINED)) for row in rows), default=0)
        return 2 * longest + _SPARE_TOKENS

    def read(self, tokenizer: Tokenizer) -> list[Question]:
        """Read their records again. A record that does not end on an answer has no reference."""
        ends = end_texts(ChatFormat(tokenizer), tokenizer)
        questions: list[Question] = []
        for name, part in self.parts.items():
            keys = frozenset(part.keys.tolist())
            found = read_questions(self.readers[name], Findings(), ends, keys, skips_text=True)
            questions += itertools.islice(found, len(part))
        return questions
