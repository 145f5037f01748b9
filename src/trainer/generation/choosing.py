"""Chooses each row's next token by a uniform draw of its own, so no row affects another."""

import torch
import torch.nn.functional as F
from torch import Tensor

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
    if 0 < sampling.top_k < probs.shape[1]:
        probs = probs.where(probs >= probs.topk(sampling.top_k).values[:, -1:], 0)
    if sampling.top_p < 1:
        probs = probs.where(probs >= _least_in_nucleus(probs, sampling.top_p), 0)
    # First a block of tokens and then one in it, which spares a cumulative sum over them all.
    spare = -probs.shape[1] % _BLOCK
    blocks = (F.pad(probs, (0, spare)) if spare else probs).unflatten(1, (-1, _BLOCK))
    block, rest = _falling_on(blocks.sum(-1), torch.tensor(draws, dtype=torch.float64)[:, None])
    chosen = blocks[torch.arange(len(blocks), device=blocks.device), block.to(blocks.device)]
    return (block * _BLOCK + _falling_on(chosen, rest)[0]).to(logits.device), entropies


def _least_in_nucleus(probs: Tensor, top_p: float) -> Tensor:
    """For each row, the last of its largest values that it takes to have that share of its sum.

    A few are usually enough, which spares sorting the vocabulary.
    """
    wanted, count = top_p * probs.sum(-1, keepdim=True).cpu().double(), _BLOCK
    while True:
        largest = probs.topk(min(count, probs.shape[1])).values.cpu()
        is_short = largest.double().cumsum(-1) < wanted
        if count >= probs.shape[1] or not is_short[:, -1].any():
            return largest.gather(1, is_short[:, :-1].sum(-1, keepdim=True)).to(probs.device)
        count *= 16


def _falling_on(weights: Tensor, draws: Tensor) -> tuple[Tensor, Tensor]:
    """The column on which each row's draw falls, and where within it, from 0 to 1."""
    # On the CPU, since a GPU has no deterministic cumulative sum.
    bounds = F.pad(weights.cpu().double().cumsum(-1), (1, 0))
    total = bounds[:, -1:]
    places = torch.minimum(draws * total, total.nextafter(torch.zeros_like(total)))
    above = torch.searchsorted(bounds, places, right=True)
    low, high = bounds.gather(1, above - 1), bounds.gather(1, above)
    return above[:, 0] - 1, (places - low) / (high - low)
