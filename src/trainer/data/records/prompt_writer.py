"""Writes records as prompts for a model to answer, with all that a reward may ask about them."""

from collections.abc import Mapping
from typing import BinaryIO, ClassVar

from trainer.data.records.encoder import Example, Row, end_texts, strip_end_tokens
from trainer.data.records.examples import Report
from trainer.data.records.question import Question
from trainer.data.records.questions import as_conversation
from trainer.data.records.reader import RecordReader
from trainer.data.records.shapes import Record
from trainer.data.records.stored_questions import stored_line
from trainer.data.records.writer import Writer
from trainer.data.tokens.tokenizer import Tokenizer


class PromptWriter(Writer):
    """An example is one row: the prompt, and one trained token that stands for the answer."""

    REASONS: ClassVar[Mapping[str, str]] = {
        "empty": "an empty prompt",
        "no_answer": "a prompt that leaves no room for an answer within --seq-len",
        "short": Writer.REASONS["short"],
        "broken": Writer.REASONS["broken"],
    }

    def __init__(
        self,
        file: BinaryIO,
        reader: RecordReader,
        tokenizer: Tokenizer,
        seq_len: int,
        questions: BinaryIO,
    ) -> None:
        super().__init__(file, reader, tokenizer, seq_len)
        self._questions, self._tokenizer = questions, tokenizer
        self._column_names: set[str] = set()

    def write_all(self) -> Report:
        report = super().write_all()
        self._questions.write(stored_line(sorted(self._column_names)))
        return report

    def _encode(self, record: Record) -> tuple[Record, list[Example | None]]:
        conversation = as_conversation(record)
        self._encoder.require_template()
        strip_end_tokens(conversation, end_texts(self._encoder.chat, self._tokenizer))
        question = Question.of("", conversation)
        if question is None:
            return record, [None]
        ids = self._encoder.prompt_ids(question.messages, question.tools)
        row = Row([*ids, ids[-1]], [False] * len(ids) + [True])
        fits = len(row.ids) <= self._report.seq_len
        return record, [Example([row] if fits else [], len(row.ids), is_cut=False)]

    def _take(self, where: str, record: Record, encoded: list[Example | None]) -> None:
        (example,), question = encoded, Question.of(where, as_conversation(record))
        if not (example and question):
            self._count("empty", where)
        elif self._is_usable(where, example):
            self._write(self._reader.key_of(record), example.rows, [False])
            self._questions.write(stored_line(vars(question)))
            self._column_names.update(question.columns)
