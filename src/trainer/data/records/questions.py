"""Records as questions for a model to answer: the prompt, and the reference answer if any."""

from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from trainer.data.records.encoder import strip_end_tokens
from trainer.data.records.messages import Conversation, Message
from trainer.data.records.reader import Findings, RecordReader
from trainer.data.records.shapes import Record
from trainer.data.records.turns import holds_turns
from trainer.errors import BadRecordError


@dataclass(frozen=True)
class Question:
    """A record up to its last answer, which is the reference."""

    where: str
    messages: list[Message]
    tools: list[Any]
    reference: str | None
    columns: Mapping[str, object]  # the record as its file has it

    @property
    def has_turns(self) -> bool:
        """Whether the file gives it as turns, and not as texts."""
        return any(isinstance(cell, list) and holds_turns(cell) for cell in self.columns.values())

    @property
    def prompt(self) -> str | list[Message]:
        return self.messages if self.has_turns else self.messages[-1]["content"]


def read_questions(
    reader: RecordReader,
    findings: Findings,
    ends: Sequence[str],
    keys: Container[int] | None = None,
    *,
    skips_text: bool = False,
) -> Iterator[Question]:
    """Yield the question of each record, or of those with these content keys.

    A record is left out if its prompt is blank, or if a label marks its answer as bad. Plain text
    is a broken record, unless it is to be skipped.
    """
    use = partial(_as_conversation, skips_text=skips_text)
    for where, record in reader.read(use, findings, needs_answers=False):
        if record is None:
            continue
        strip_end_tokens(record, ends)
        if record.false_label or (keys is not None and reader.key_of(record) not in keys):
            continue
        messages, reference = record.messages, None
        if answers := record.answers() if messages[-1]["role"] == "assistant" else []:
            reference, messages = messages[answers[-1]]["content"], messages[: answers[-1]]
        if messages[-1]["role"] != "assistant" and messages[-1]["content"].strip():
            reference = reference if reference and reference.strip() else None
            yield Question(where, messages, record.tools, reference, record.columns)
        else:
            findings.unasked += 1


def _as_conversation(record: Record, *, skips_text: bool) -> Conversation | None:
    if isinstance(record, str):
        if skips_text:
            return None
        raise BadRecordError("it is plain text, with no prompt. Name one with --prompt-field.")
    if not record.messages:
        raise BadRecordError("it has no turns.")
    return record
