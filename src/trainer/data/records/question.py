"""A record as a question for a model to answer."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from trainer.data.records.messages import Conversation, Message
from trainer.data.records.turns import holds_turns


@dataclass(frozen=True)
class Question:
    """A record up to its last answer, which is the reference."""

    where: str
    messages: list[Message]
    tools: list[Any]
    reference: str | None
    columns: Mapping[str, object]  # the record as its file has it

    @classmethod
    def of(cls, where: str, record: Conversation) -> "Question | None":
        """The record's question, or None if its prompt is blank."""
        messages, reference = record.messages, None
        if answers := record.answers() if messages[-1]["role"] == "assistant" else []:
            reference, messages = messages[answers[-1]]["content"], messages[: answers[-1]]
        if messages[-1]["role"] == "assistant" or not messages[-1]["content"].strip():
            return None
        reference = reference if reference and reference.strip() else None
        return cls(where, messages, record.tools, reference, record.columns)

    @property
    def has_turns(self) -> bool:
        """Whether the file gives it as turns, and not as texts."""
        return any(isinstance(cell, list) and holds_turns(cell) for cell in self.columns.values())

    @property
    def prompt(self) -> str | list[Message]:
        return self.messages if self.has_turns else self.messages[-1]["content"]
