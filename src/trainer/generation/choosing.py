"""Chooses each row's next token by a uniform draw of its own, so no row affects another."""

from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import TopKLogitsWarper, TopPLogitsWarper

from trainer.generation.sampling import Sampling

_BLOCK = 256
_LEAST_LOG_PROB = -1e4  # in place of minus infinity, which times zero is no number


def choose(logits: Tensor, sampling: Sampling, draws: list[float]) -> tuple[Tensor, list[float]]:
    """The tokens on which the draws fall, and each row's entropy before top-k and top-p.

    This overwrites the logits, which are float32.
    """
    scores = logits if sampling.temperature == 1 else logits.div_(sampling.temperature)
    log_probs = torch.log_softmax(scores, -1, out=scores).clamp_(min=_LEAST_LOG_PROB)
    probs = log_probs.exp()
    entropies = (-(probs * log_probs).sum(-1)).tolist()
    if sampling.top_k or sampling.top_p < 1:
        # On the CPU, since a GPU has no deterministic cumulative sum.
        kept, unused = cast(Any, log_probs.cpu()), cast(Any, None)
        kept = TopKLogitsWarper(sampling.top_k)(unused, kept) if sampling.top_k else kept
        kept = TopPLogitsWarper(sampling.top_p)(unused, kept) if sampling.top_p < 1 else kept
        probs = kept.exp()
    # First a block of tokens and then one in it, which spares a cumulative sum over them all.
    spare = -probs.shape[1] % _BLOCK
    blocks = (F.pad(probs, (0, spare)) if spare else probs).unflatten(1, (-1, _BLOCK))
    block, rest = _falling_on(blocks.sum(-1), torch.tensor(draws, dtype=torch.float64)[:, None])
    chosen = blocks[torch.arange(len(blocks), device=blocks.device), block.to(blocks.device)]
    return (block * _BLOCK + _falling_on(chosen, rest)[0]).to(logits.device), entropies


def _falling_on(weights: Tensor, draws: Tensor) -> tuple[Tensor, Tensor]:
    """The column on which each row's draw falls, and where within it, from 0 to 1."""
    bounds = F.pad(weights.cpu().double().cumsum(-1), (1, 0))
    total = bounds[:, -1:]
    places = torch.minimum(draws * total, total.nextafter(torch.zeros_like(total)))
    above = torch.searchsorted(bounds, places, right=True)
    low, high = bounds.gather(1, above - 1), bounds.gather(1, above)
    return above[:, 0] - 1, (places - low) / (high - low)
