"""`trainer sample`: continue a text, answer a prompt, or hold a conversation."""

import logging
from collections.abc import Iterable, Iterator
from typing import Any

from trainer.data.records.messages import Message
from trainer.data.records.tokenizers import USUAL_SEQ_LEN
from trainer.errors import InputError
from trainer.progress import Display
from trainer.settings.tools import SampleSettings
from trainer.storage.volumes import cache_folder
from trainer.tools.saved_model import SavedModel

log = logging.getLogger(__name__)


def sample(
    name: str, settings: SampleSettings, prompts: Iterable[str | list[Message]], display: Display
) -> Iterator[dict[str, Any]]:
    """Yield a result for each prompt. With --chat they are one conversation."""
    with cache_folder() as cache:
        saved = SavedModel(name, settings, seed=settings.seed)
        tokenizer = saved.require_tokenizer()
        # A model that was trained further on plain text may still know its old template.
        texts = prompts if isinstance(prompts, list) else []
        is_asked = settings.chat or settings.system or any(isinstance(own, list) for own in texts)
        may_answer = not saved.is_of_plain_text or (is_asked and not saved.is_from_scratch)
        answers = bool(tokenizer.chat_templates and may_answer and not settings.raw)
        if is_asked and not answers:
            raise InputError(
                f"--chat and --system need a model that answers, and {name} only continues text.",
                "Teach it with `trainer instruct`.",
            )
        if answers and not all(texts):
            raise InputError(f"{name} answers prompts.", "Pass --prompt TEXT, or --chat.")
        model, _ = saved.load(settings, USUAL_SEQ_LEN, cache, display)
        from trainer.generation.sampling import Sampling
        from trainer.generation.text import TextGenerator

        sampling = Sampling(
            max_new_tokens=settings.max_new_tokens,
            seed=settings.seed,
            temperature=settings.temperature,
            top_k=settings.top_k,
            top_p=settings.top_p,
        )
        generator = TextGenerator(model, tokenizer, sampling, display)
        opening = [{"role": "system", "content": settings.system}] if settings.system else []
        messages: list[Message] = [*opening]
        for prompt in prompts:
            if answers or not isinstance(prompt, str):
                messages = messages if settings.chat else [*opening]
                messages += (
                    [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
                )
                completion, has_ended = generator.answer(messages)
                messages.append({"role": "assistant", "content": completion})
                if not has_ended:
                    log.warning("The answer was cut at --max-new-tokens.")
                text = completion
            else:
                completion, has_ended = generator.continue_text(prompt, with_start=saved.has_bos)
                text = prompt + completion
            yield {"prompt": prompt, "completion": completion, "text": text, "ended": has_ended}
