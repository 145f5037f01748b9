"""The loss: summed over trained tokens, so that any split into passes adds up to the same."""

import math
from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedModel

from trainer.data.batch import IGNORED, Batch
from trainer.runs.display import Advance


def summed_loss(model: PreTrainedModel, batch: Batch, dtype: torch.dtype) -> Tensor:
    device = model.device
    inputs, targets = (torch.from_numpy(ids).to(device) for ids in (batch.inputs, batch.targets))
    with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
        logits = model(input_ids=inputs, use_cache=False).logits
    return F.cross_entropy(
        logits.flatten(0, 1).float(), targets.flatten(), ignore_index=IGNORED, reduction="sum"
    )


@torch.no_grad()
def mean_loss(
    model: PreTrainedModel, batches: Iterable[Batch], dtype: torch.dtype, advance: Advance
) -> float:
    """Over all trained tokens. One batch that is not finite makes the result so."""
    was_training = model.training
    model.eval()
    try:
        total = torch.zeros((), dtype=torch.float64, device=model.device)
        tokens = 0
        for batch in batches:
            total += summed_loss(model, batch, dtype)
            tokens += batch.trained_tokens
            advance(batch.tokens)
        return total.item() / tokens if tokens else math.nan
    finally:
        model.train(was_training)
