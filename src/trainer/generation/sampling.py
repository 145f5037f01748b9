"""Samples tokens from a model, for as long as asked: past its context, the window slides."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import GenerationConfig, LogitsProcessor, LogitsProcessorList, PreTrainedModel

from trainer.errors import TrainerError
from trainer.generation.answer import Completion
from trainer.models.custom.model import CustomModel
from trainer.models.end_token import end_ids
from trainer.models.source import context_length
from trainer.progress import Advance

# cuDNN's kernel is left out, since it is rebuilt for each sequence length.
ATTENTION_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@dataclass(frozen=True)
class Sampling:
    """How to sample, and when to stop."""

    max_new_tokens: int
    seed: int
    temperature: float = 0.8
    top_k: int = 200
    top_p: float = 1.0
    max_seconds: float = math.inf
    uses_generation_config: bool = True  # the model's own penalties; never when greedy

    @property
    def is_greedy(self) -> bool:
        return self.temperature <= 1e-5  # below that, the division overflows


def known_only(scores: torch.Tensor, vocab_size: int) -> torch.Tensor:
    """Mask the ids beyond the tokenizer's, since a model's vocabulary may be padded."""
    if scores.isnan().any():
        raise TrainerError("The model's output is not a number: its weights have diverged.")
    scores[:, vocab_size:] = -torch.inf
    return scores


class _KnownTokensOnly(LogitsProcessor):
    """Applies `known_only`, and as it runs for every new token, also reports progress."""

    def __init__(self, vocab_size: int, advance: Advance) -> None:
        self._vocab_size = vocab_size
        self._advance = advance

    def __call__(self, input_ids: torch.LongTensor, scores: torch.FloatTensor) -> torch.FloatTensor:
        known_only(scores, self._vocab_size)
        self._advance(1)
        return scores


@contextmanager
def _without_generation_config(model: PreTrainedModel) -> Iterator[None]:
    """Set aside the model's penalties, banned tokens and beams, which would change its choice.

    transformers takes whatever `generate` is not given from there, and has no way to say "none".
    """
    own = model.generation_config
    # A user's own module has no cache, and reads all its tokens for each new one.
    model.generation_config = GenerationConfig(use_cache=not isinstance(model, CustomModel))
    try:
        yield
    finally:
        model.generation_config = own


@sdpa_kernel(ATTENTION_KERNELS)
def generate(
    model: PreTrainedModel,
    prompt: Sequence[int],
    sampling: Sampling,
    vocab_size: int,
    end_id: int | None,
    advance: Advance,
) -> Completion:
    """Continue the prompt until the model ends it, or a limit does."""
    ends = end_ids(model) + ([] if end_id is None else [end_id])
    options: dict[str, object] = {"do_sample": False}
    if not sampling.is_greedy:
        options = {
            "do_sample": True,
            "temperature": sampling.temperature,
            "top_k": sampling.top_k,
            "top_p": sampling.top_p,
        }
    uses_config = sampling.uses_generation_config and not sampling.is_greedy
    torch.manual_seed(sampling.seed)
    context = context_length(model.config)
    ids, deadline = list(prompt), time.monotonic() + sampling.max_seconds
    while (left := sampling.max_new_tokens - len(ids) + len(prompt)) > 0:
        if deadline < math.inf and (seconds := deadline - time.monotonic()) <= 0:
            break
        # A full window drops its oldest quarter, so that it is not read anew for each token.
        window = ids if len(ids) <= context else ids[-(context - context // 4) :]
        inputs = torch.tensor([window], device=model.device)
        with nullcontext() if uses_config else _without_generation_config(model):
            output = cast(Any, model).generate(
                inputs,
                attention_mask=torch.ones_like(inputs),
                max_new_tokens=min(left, context + 1 - len(window)),
                logits_processor=LogitsProcessorList([_KnownTokensOnly(vocab_size, advance)]),
                eos_token_id=ends or None,
                max_time=seconds if deadline < math.inf else None,
                **options,
            )
        ids += output[0, len(window) :].tolist()
        if ids[-1] in ends:
            return Completion(ids[len(prompt) : -1], ids[-1], sampling.max_new_tokens)
    return Completion(ids[len(prompt) :], None, sampling.max_new_tokens)
