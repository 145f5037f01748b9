"""Generates text from a prompt or a conversation."""

from collections.abc import Sequence

from transformers import PreTrainedModel

from trainer.data.records.chat import ChatFormat
from trainer.data.records.messages import Message
from trainer.data.tokens.tokenizer import Tokenizer
from trainer.generation.sampling import Sampling, generate
from trainer.progress import Display


class TextGenerator:
    """Generates text with a model and its tokenizer.

    `continue_text` and `answer` return the new text, and whether the model ended it itself.
    """

    def __init__(
        self, model: PreTrainedModel, tokenizer: Tokenizer, sampling: Sampling, display: Display
    ) -> None:
        self._model = model.eval()
        self._tokenizer = tokenizer
        self._sampling = sampling
        self._display = display

    def continue_text(self, prompt: str, *, with_start: bool = False) -> tuple[str, bool]:
        """Continue plain text. `with_start` puts the tokenizer's BOS, if any, before it."""
        tokenizer = self._tokenizer
        ids = (tokenizer.start_ids if with_start else []) + tokenizer.encode(prompt).tolist()
        # With no prompt, start a line: a model of a single text has never seen the end token.
        if not ids and tokenizer.can_encode("\n"):
            ids = tokenizer.encode("\n").tolist()
        return self._generate(ids or [tokenizer.end_id or 0], tokenizer.end_id)

    def answer(self, messages: Sequence[Message]) -> tuple[str, bool]:
        """Generate the assistant's next turn, using the chat template."""
        chat = ChatFormat(self._tokenizer)
        prompt = chat.render(chat.fitted(list(messages)), [], for_answer=True)
        return self._generate(self._tokenizer.encode(prompt).tolist(), chat.end_id)

    def reply(self, prompt: str, *, is_of_records: bool, with_start: bool) -> str:
        """A sample to show: the prompt, followed by its continuation or the answer to it."""
        if not (is_of_records and self._tokenizer.chat_templates):
            return prompt + self.continue_text(prompt, with_start=with_start)[0]
        prompt = prompt or "Hello"
        return f"> {prompt}\n{self.answer([{'role': 'user', 'content': prompt}])[0]}"

    def _generate(self, ids: list[int], end_id: int | None) -> tuple[str, bool]:
        with self._display.working("Writing", self._sampling.max_new_tokens) as advance:
            size = self._tokenizer.size
            new = generate(self._model, ids, self._sampling, size, end_id, advance).ids
        return self._tokenizer.decode_after(ids, new), len(new) < self._sampling.max_new_tokens
