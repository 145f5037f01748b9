"""A record as the messages that chat templates take, and which of its answers are trained."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

Message = dict[str, Any]
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")  # templates differ in the name


@dataclass
class Conversation:
    """One record as chat messages, with the schemas of the tools that it may call."""

    messages: list[Message]
    tools: list[Any] = field(default_factory=list)
    untrained: set[int] = field(default_factory=set)  # indices of turns that are only context
    marked: set[int] = field(default_factory=set)  # those of them that are marked as "no loss"
    false_label: str | None = None  # the field that labels the answer as bad
    remarks: set[str] = field(default_factory=set)  # each ends a warning "3 of 9 records ..."
    unused_keys: dict[str, None] = field(default_factory=dict)  # of turns, as an ordered set
    without_system: list[Message] | None = None  # its turns before --system was added
    columns: Mapping[str, object] = field(default_factory=dict)  # the record as its file has it
    rejected: "Conversation | None" = None  # the other side, if it is read as a preference pair

    def add(self, role: str, content: str) -> None:
        self.messages.append({"role": role, "content": content})

    def extend(self, other: "Conversation") -> None:
        """Append another's turns, with their marks."""
        start = len(self.messages)
        self.messages += map(copy.copy, other.messages)
        self.tools = self.tools or other.tools
        self.untrained |= {start + index for index in other.untrained}
        self.marked |= {start + index for index in other.marked}
        self.remarks |= other.remarks
        self.unused_keys |= other.unused_keys

    def first(self, count: int) -> "Conversation":
        """A copy with only the first `count` turns."""
        head = Conversation([], false_label=self.false_label)
        head.extend(self)
        del head.messages[count:]
        head.untrained &= set(range(count))
        head.marked &= set(range(count))
        return head

    def make_context(self, count: int) -> None:
        """Leave the first `count` turns untrained."""
        self.untrained.update(range(count))

    def has_system(self) -> bool:
        return any(turn["role"] == "system" and turn["content"].strip() for turn in self.messages)

    def with_system(self, text: str) -> "Conversation":
        """A copy that opens with this system prompt, in place of a blank one if it has that."""
        opening = self.messages[0]["role"] if self.messages else None
        record = Conversation([], false_label=self.false_label, without_system=self.messages)
        if opening != "system":
            record.add("system", text)
        record.extend(self)
        record.messages[0]["content"] = text
        if opening == "assistant":
            record.make_context(2)  # it still answers nothing
        return record

    def answers(self) -> list[int]:
        """The indices of the assistant turns to train.

        A turn that opens the conversation is left out, since it answers nothing.
        """
        return [
            index
            for index, message in enumerate(self.messages)
            if message["role"] == "assistant" and index > 0 and index not in self.untrained
        ]

    @property
    def prompt(self) -> list[Message]:
        """The turns before the first answer to train."""
        return self.messages[: min(self.answers(), default=len(self.messages))]

    def ends_with_an_answer(self) -> bool:
        """Whether the last turn is the assistant's, and is not blank."""
        role, *content = gist(self.messages[-1]) if self.messages else (None,)
        return role == "assistant" and any(content)

    def marked_answers(self) -> list[int]:
        return [index for index in self.marked if self.messages[index]["role"] == "assistant"]

    def has_an_empty_side(self) -> bool:
        """Whether there is no answer to train, or a blank prompt or answer up to the last one."""
        return not self.answers() or any(
            message["role"] in ("user", "assistant")
            and not (message["content"].strip() or message.get("tool_calls"))
            for message in self.messages[: self.answers()[-1] + 1]
        )


def gist(message: Message) -> tuple[object, ...]:
    """What two turns must share to be the same turn."""
    return message["role"], message["content"].strip(), message.get("tool_calls")
