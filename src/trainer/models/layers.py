"""The stack of layers in a model, and recomputing them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel


def layers_of(model: PreTrainedModel) -> list[nn.Module]:
    count = getattr(model.config.get_text_config(), "num_hidden_layers", None)
    modules = model.get_decoder().modules()
    stacks = [each for each in modules if isinstance(each, nn.ModuleList | nn.Sequential) and each]
    return list(max(stacks, key=lambda stack: (len(stack) == count, len(stack)), default=[model]))


def recomputing(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Keeps only its inputs, and runs again in the backward pass."""

    def run(*args: Any, **options: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(*args, **options)
        return checkpoint(forward, *args, use_reentrant=False, **options)

    return run
