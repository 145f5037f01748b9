"""Reads a preference pair: one prompt, with a chosen and a rejected answer."""

import re
from dataclasses import dataclass

from trainer.data.readers.fields import Fields, as_text, is_blank
from trainer.data.records.messages import Conversation, gist
from trainer.data.records.sides import (
    end_of_repeat,
    in_place_of,
    is_whole_chat,
    joined,
    read_answer,
)
from trainer.data.records.turns import read_turns

# The field of the chosen answer, and that of the rejected one.
PAIR_FIELDS = {
    "chosen": "rejected",
    "chosen_response": "rejected_response",
    "response_chosen": "response_rejected",
    "chosen_messages": "rejected_messages",
    "preferred_output": "non_preferred_output",
}
_SPEAKER = re.compile(r"\n\n(Human|Assistant): ?")  # as in Anthropic's HH-RLHF
_OTHER_PROMPT = "have a prompt that differs from the one in the chosen chat, which is the one used"


@dataclass(frozen=True)
class Pair:
    """Each answer as a whole conversation, in which all that comes before it is only context."""

    chosen: Conversation
    rejected: Conversation | None


def chosen_field(fields: Fields) -> str | None:
    return next((name for name in PAIR_FIELDS if name in fields), None)


def is_transcript(value: object) -> bool:
    """Whether it is a chat in one text. A table may have lost the line breaks that open one."""
    if not isinstance(value, str):
        return False
    is_trimmed = value.lstrip().startswith("Human:") and "\n\nAssistant:" in value
    return is_trimmed or value.startswith("\n\nHuman:")


def read_transcript(text: str, name: str) -> Conversation:
    _, *pieces = _SPEAKER.split(f"\n\n{text.lstrip()}")
    turns = zip(pieces[::2], pieces[1::2], strict=True)
    return read_turns([{"role": role, "content": text} for role, text in turns], name)


def read_pair(fields: Fields, name: str, prompt: Conversation) -> Pair:
    """Read the pair whose chosen answer is in the field `name`.

    The answers may be whole chats, and then `prompt` need have no turns.
    """
    count = len(prompt.messages)
    while count and prompt.messages[count - 1]["role"] == "assistant":
        count -= 1  # a chat's own last answer gives way
    prompt = prompt.first(count)
    prompt.make_context(count)
    answer = _read_answer(fields, name, prompt)
    chosen = _after(prompt, answer)
    if is_blank(fields.peek(PAIR_FIELDS[name])):
        return Pair(chosen, None)
    other = _read_answer(fields, PAIR_FIELDS[name], prompt)
    if not (is_whole_chat(other) or any(turn["role"] == "user" for turn in prompt.messages)):
        prompt = chosen.first(max(chosen.answers(), default=0))  # only that side has it
    rejected = _after(prompt, other)
    if is_whole_chat(answer):
        shared = _num_shared(chosen, rejected)
        chosen.make_context(shared)
        rejected.make_context(shared)
    return Pair(chosen, rejected)


def _read_answer(fields: Fields, name: str, prompt: Conversation) -> Conversation:
    if any(turn["role"] == "user" for turn in prompt.messages) or not is_transcript(
        fields.peek(name)
    ):
        return read_answer(fields, name)
    return read_transcript(as_text(fields.get(name), name), name)


def _after(prompt: Conversation, answer: Conversation) -> Conversation:
    if is_whole_chat(answer) and end_of_repeat(prompt, answer) is None:
        answer.remarks.add(_OTHER_PROMPT)
        return in_place_of(prompt, answer, 0)
    return joined(prompt, answer)


def _num_shared(chosen: Conversation, rejected: Conversation) -> int:
    """The number of opening turns that both have, short of the last chosen answer."""
    last = max(chosen.answers(), default=0)
    both = zip(chosen.messages[:last], rejected.messages, strict=False)
    differing = (index for index, (ours, theirs) in enumerate(both) if gist(ours) != gist(theirs))
    return next(differing, min(last, len(rejected.messages)))
