"""Has a model answer the questions of records, in its chat template."""

import copy
from collections.abc import Iterable, Sequence

from transformers import PreTrainedModel

from trainer.data.order import derive_seed
from trainer.data.records.answers import Answers
from trainer.data.records.chat import ChatFormat
from trainer.data.records.question import Question
from trainer.data.tokens.tokenizer import Tokenizer
from trainer.errors import BadRecordError, InputError
from trainer.generation.answer import Answer, Completion
from trainer.generation.batched import BatchGenerator, FixedBatches, Prompt
from trainer.generation.sampling import Sampling
from trainer.progress import Advance


class Answerer:
    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: Tokenizer,
        sampling: Sampling,
        room: int | FixedBatches,
        *,
        for_rewards: bool = False,
    ) -> None:
        """`room` is as in `BatchGenerator`, and `for_rewards` as in `Answers.split_for_rewards`."""
        self._for_rewards = for_rewards
        self._tokenizer, self._seed = tokenizer, sampling.seed
        self._chat = chat = ChatFormat(tokenizer)
        self._layout = Answers(chat)
        self._generator = BatchGenerator(model, sampling, tokenizer.size, chat.end_id, room)

    def greedy(self) -> "Answerer":
        """One for the same model that takes the likeliest token."""
        other = copy.copy(self)
        other._generator = self._generator.greedy()
        return other

    def answer(self, numbered: Iterable[tuple[int, Question]], advance: Advance) -> list[Answer]:
        """Answer each question, with the randomness that follows from its number."""
        asked = [(question, self._prompt(number, question)) for number, question in numbered]
        return self.answer_prompts(asked, advance)

    def answer_prompts(
        self, asked: Sequence[tuple[Question, Prompt]], advance: Advance
    ) -> list[Answer]:
        """Answer questions that have been tokenised."""
        done = self._generator.generate([prompt for _, prompt in asked], advance)
        return [self._read(*own, new) for own, new in zip(asked, done, strict=True)]

    def _prompt(self, number: int, question: Question) -> Prompt:
        chat = self._chat
        try:
            text = chat.render(chat.fitted(question.messages), question.tools, for_answer=True)
        except BadRecordError as error:
            raise InputError(f"{question.where}: {error}") from None
        return Prompt(self._tokenizer.encode(text).tolist(), derive_seed(self._seed, number, 0))

    def _read(self, question: Question, prompt: Prompt, completion: Completion) -> Answer:
        text = self._tokenizer.decode_after(prompt.ids, completion.ids)
        # The tags around reasoning may be special tokens, which that text lacks.
        tagged = self._tokenizer.backend.decode(completion.ids, skip_special_tokens=False)
        before = self._tokenizer.backend.decode(prompt.ids[-8:], skip_special_tokens=False)
        whole = self._layout.with_opening(before, tagged)
        reasoning, reply = self._split(whole if self._for_rewards else tagged)
        reference = question.reference and self._split(question.reference)[1]
        reply = text if reply == tagged else reply
        has_format = self._layout.has_reasoning_format(whole)
        return Answer(question, completion, text, reasoning, reply, reference, whole, has_format)

    def _split(self, text: str) -> tuple[str, str]:
        layout = self._layout
        return (
            layout.split_for_rewards(text) if self._for_rewards else layout.split({"content": text})
        )
