"""Finds the text that is trained for an answer: what the model should write after its prompt.

The prompt is always what the model's own template gives at inference. The answer is what the
template writes after that prompt when the answer is the last turn, so neither `{% generation %}`
markers nor offsets in a whole conversation are needed.

Many templates of reasoning models write a finished turn otherwise than the model does: they drop
its reasoning, or the tags that their own prompt ends with. Such an answer is rebuilt here.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from trainer.data.records.chat import QUESTION, ChatFormat
from trainer.data.records.messages import REASONING_FIELDS, Message
from trainer.errors import BadRecordError

_THINKING_SWITCHES = ("enable_thinking", "thinking")
_REASONING, _REPLY = "Xq7reasoning", "Xq7reply"  # stand-ins that no template rewrites


class _Tags(NamedTuple):
    """The tags around reasoning, and the spaces that a model writes after the closing one."""

    opening: str
    closing: str
    gap: str

    def split(self, text: str) -> tuple[str, str]:
        """The reasoning and the reply."""
        if self.closing not in text:
            return "", text
        # The opening tag is missing from answers that were written after a prompt that held it.
        reasoning, _, reply = text.partition(self.closing)
        return reasoning.replace(self.opening, "", 1).strip(), reply.lstrip()


_THINK = _Tags("<think>", "</think>", "\n\n")
# A model's tags, by text in its template.
_TAGS = {
    "<channel|>": _Tags("<|channel>thought", "<channel|>", ""),  # Gemma 4
    "<think>": _THINK,
    "</think>": _THINK,
    "Phi, an AI math expert": _THINK,  # Phi-4-mini-reasoning, whose template names no tags
}


@dataclass(frozen=True)
class Exchange:
    """A prompt, and the answer to train after it, through its end token."""

    prompt: str
    answer: str
    switch: str | None = None  # the template's variable that was set to turn thinking on
    is_rebuilt: bool = False


class Answers:
    """Lays out single answers in a chat format."""

    def __init__(self, chat: ChatFormat) -> None:
        self.chat = chat
        self._tags = next((tags for text, tags in _TAGS.items() if text in chat.source), None)

    def exchange(self, messages: list[Message], tools: list[Any]) -> Exchange:
        """The exchange for the last of `messages`, which is an answer."""
        chat, message = self.chat, messages[-1]
        turns = [*chat.fitted(messages[:-1]), message]
        prompt = chat.render(turns[:-1], tools, for_answer=True)
        answer = self._written_after(prompt, turns, tools, None)
        found = None if answer is None else Exchange(prompt, chat.through_end(answer, message))
        if found is None or self._misplaces_reasoning(found, message):
            found = self._rebuilt(turns, tools, prompt) or found
        if found is None:
            raise BadRecordError(
                "the chat template writes this answer after other text than the prompt that it "
                "gives at inference, so what to train cannot be told.",
                "Give a template that agrees with itself with --chat-template.",
            )
        chat.require_tools_shown(turns, tools, found.prompt + found.answer)
        return found

    def split(self, message: Message) -> tuple[str, str]:
        """An answer's reasoning, from its field or from between the model's tags, and its reply."""
        content, tags = message["content"], self._tags
        if reasoning := message.get("reasoning_content", "").strip():
            return reasoning, content
        return tags.split(content) if tags else ("", content)

    def with_opening(self, prompt: str, text: str) -> str:
        """Generated text, after the tag that opens reasoning if the prompt ends with that."""
        opening = (self._tags or _THINK).opening
        return opening + text if prompt.rstrip().endswith(opening) else text

    def split_for_rewards(self, text: str) -> tuple[str, str]:
        """The reasoning and the reply of such a text. Reasoning that never ends has no reply.

        A model with no tags of its own may be learning <think>.
        """
        tags = self._tags or _THINK
        is_open = text.lstrip().startswith(tags.opening) and tags.closing not in text
        return tags.split(text + tags.closing if is_open else text)

    def has_reasoning_format(self, text: str) -> bool:
        """Whether such a text is reasoning between one pair of tags, and then a reply."""
        tags = self._tags or _THINK
        is_one_pair = text.count(tags.opening) == text.count(tags.closing) == 1
        return is_one_pair and text.lstrip().startswith(tags.opening) and all(tags.split(text))

    def loses_reasoning(self, message: Message, text: str) -> bool:
        """Whether `text` lacks some of an answer that has reasoning."""
        reasoning, reply = self.split(message)
        if reply != message["content"]:
            if message["content"].strip() in text:
                return False
            if reply.strip() not in text:
                return True
        # A very short reasoning may also be a part of the reply.
        return bool(reasoning) and text.count(reasoning) <= reply.count(reasoning)

    def loses_any_reasoning(self, messages: list[Message], text: str) -> bool:
        """Whether the text of a whole chat lacks the reasoning of one of its answers."""
        end = 0
        for message in messages:
            reasoning = self.split(message)[0] if message["role"] == "assistant" else ""
            if (start := text.find(reasoning, end)) < 0:
                return True
            end = start + len(reasoning)
        return False

    def has_foreign_tags(self, message: Message) -> bool:
        """Whether an answer has inline <think> tags, and the model marks reasoning otherwise."""
        if self._tags == _THINK or not message["content"].lstrip().startswith(_THINK.opening):
            return False
        return self._tags is not None or self._writes_reasoning

    def reopens_reasoning(self, message: Message) -> bool:
        """Whether a reply starts with the opening tag, as one cut off in its reasoning does."""
        reply = self.split(message)[1]
        return self._tags is not None and reply.lstrip().startswith(self._tags.opening)

    def _written_after(
        self, prompt: str, turns: list[Message], tools: list[Any], switch: str | None
    ) -> str | None:
        """The last turn as the template writes it, or None if that does not follow the prompt."""
        whole = self.chat.render(turns, tools, for_answer=False, switch=switch)
        if not whole.startswith(prompt):
            # Templates like Mistral's move the system text as turns are added, but write an answer
            # the same way after any prompt.
            prompt = self._thinking_prompt if switch else self.chat.plain_prompt
            whole = self.chat.render([QUESTION, turns[-1]], [], for_answer=False, switch=switch)
        return whole[len(prompt) :] if whole.startswith(prompt) else None

    def _misplaces_reasoning(self, found: Exchange, message: Message) -> bool:
        """Whether the template dropped the reasoning, or put it after an empty block of its own."""
        if self.loses_reasoning(message, found.answer):
            return True
        if self._tags is None or self.split(message)[1] == message["content"]:
            return False
        closing = self._tags.closing
        closed = found.answer.count(closing) + found.prompt.rstrip().endswith(closing)
        return bool(closed > message["content"].count(closing))

    def _rebuilt(self, turns: list[Message], tools: list[Any], prompt: str) -> Exchange | None:
        """The exchange as the model itself would write it, or None if that is not known.

        A prompt that opens a reasoning block has it closed, even if there is no reasoning.
        """
        *before, message = turns
        reasoning, reply = self.split(message)
        if switch := self._switch if reasoning else None:
            prompt = self.chat.render(before, tools, for_answer=True, switch=switch)
        is_cut_by_template = self._tags is not None and self._tags.closing in reply
        bare = {name: value for name, value in message.items() if name not in REASONING_FIELDS}
        bare["content"] = _REPLY if is_cut_by_template else reply
        reasoned = bare | dict.fromkeys(REASONING_FIELDS, _REASONING)
        answer = self._written_after(prompt, [*before, reasoned], tools, switch) or ""
        if not (_REASONING in answer if reasoning else answer.lstrip().startswith(_REASONING)):
            opening, _ = self.chat.around_an_answer
            whole = self.chat.trial(QUESTION, bare, for_answer=False)
            block = self._block_after(prompt, has_reasoning=bool(reasoning))
            if block is None or not whole.startswith(opening):
                return None
            answer = block + whole[len(opening) :]
        answer = answer.replace(_REPLY, reply, is_cut_by_template).replace(_REASONING, reasoning, 1)
        return Exchange(prompt, self.chat.through_end(answer, message), switch, is_rebuilt=True)

    def _block_after(self, prompt: str, *, has_reasoning: bool) -> str | None:
        """As much of a reasoning block as is left to write after `prompt`, if that is known."""
        if (tags := self._tags) is None:
            return None
        if prompt.rstrip().endswith(tags.closing):
            return ""
        _, found, gap = self.chat.around_an_answer[0].rpartition(tags.closing)
        closing = found + gap if found and not gap.strip() else f"\n{tags.closing}{tags.gap}"
        if prompt.rstrip().endswith(tags.opening):
            return _REASONING + closing
        return f"{tags.opening}\n{_REASONING}{closing}" if has_reasoning else None

    @cached_property
    def _switch(self) -> str | None:
        """The variable that turns thinking on, if the default prompt leaves no room for it."""
        if self._tags and not self.chat.plain_prompt.rstrip().endswith(self._tags.closing):
            return None
        for name in _THINKING_SWITCHES:
            prompt = self.chat.trial(QUESTION, for_answer=True, switch=name)
            if prompt and prompt != self.chat.plain_prompt:
                return name
        return None

    @cached_property
    def _thinking_prompt(self) -> str:
        return self.chat.render([QUESTION], [], for_answer=True, switch=self._switch)

    @cached_property
    def _writes_reasoning(self) -> bool:
        answer = {"role": "assistant", "content": _REPLY}
        answer |= dict.fromkeys(REASONING_FIELDS, _REASONING)
        return _REASONING in self.chat.trial(QUESTION, answer, for_answer=False)
