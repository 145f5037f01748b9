"""A linear layer whose weight is a frozen `Matrix`.

Neither the forward nor the backward pass keeps a tile of it.
"""

from collections.abc import Callable
from typing import Any, cast
from weakref import WeakValueDictionary

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from trainer.models.streaming.matrices import Matrix

# Keyed by the address of the layer's placeholder weight. A compiled graph takes the placeholder as
# an input, so one graph serves all layers. A Python object would become a constant of the graph.
_MATRICES: WeakValueDictionary[int, Matrix] = WeakValueDictionary()


class FrozenLinear(nn.Module):
    def __init__(self, replaced: nn.Module, matrix: Matrix) -> None:
        super().__init__()
        self.matrix = matrix
        self.is_transposed = isinstance(replaced, Conv1D)
        self.weight = cast(Tensor, replaced.weight)
        self.bias = cast(Tensor | None, replaced.bias)
        _MATRICES[self.weight.data_ptr()] = matrix

    def forward(self, inputs: Tensor, onto: Tensor | None = None) -> Tensor:
        """Apply the layer. If `onto` is given, the result is added to it, perhaps in place."""
        if torch.is_autocast_enabled(device := inputs.device.type):
            inputs = inputs.to(torch.get_autocast_dtype(device))
        if not torch.compiler.is_compiling():
            apply: Callable[..., Tensor] = _Product.apply
            return (
                apply(inputs, onto, self) if torch.is_grad_enabled() else self.times(inputs, onto)
            )
        if (whole := self.matrix.whole) is not None and whole.dtype == inputs.dtype:
            outputs = F.linear(inputs, whole.T if self.is_transposed else whole, self.bias)
        else:
            outputs = _opaque_product(inputs, self.weight, not self.is_transposed, "forward")
            outputs = outputs if self.bias is None else outputs + self.bias.to(outputs.dtype)
        return outputs if onto is None else outputs + onto

    def times(self, inputs: Tensor, onto: Tensor | None) -> Tensor:
        """The layer's result, unknown to autograd."""
        outputs = self.matrix.times(inputs, "forward", onto, transposed=not self.is_transposed)
        return outputs if self.bias is None else outputs.add_(self.bias)


class _Product(torch.autograd.Function):
    """The product with a frozen matrix. It saves no tile: the backward pass reads them again."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, onto: Tensor | None, layer: FrozenLinear) -> Tensor:
        ctx.layer, ctx.adds = layer, onto is not None
        if onto is not None:
            ctx.mark_dirty(onto)
        return layer.times(inputs, onto)

    @staticmethod
    def backward(ctx: Any, *outer: Tensor) -> tuple[Tensor | None, ...]:
        layer, gradient = ctx.layer, None
        if ctx.needs_input_grad[0]:
            gradient = layer.matrix.times(
                outer[0], "backward", None, transposed=layer.is_transposed
            )
        return gradient, outer[0] if ctx.adds else None, None


@torch.library.custom_op("trainer::frozen_product", mutates_args=())
def _opaque_product(left: Tensor, placeholder: Tensor, transposes: bool, purpose: str) -> Tensor:
    """`_Product` as one opaque operator, or the compiler would save every converted tile."""
    return _MATRICES[placeholder.data_ptr()].times(left, purpose, None, transposed=transposes)


@_opaque_product.register_fake
def _empty_product(left: Tensor, placeholder: Tensor, transposes: bool, purpose: str) -> Tensor:
    return left.new_empty(*left.shape[:-1], placeholder.shape[0 if transposes else 1])


def _keep_placeholder(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, placeholder, ctx.transposes, _ = inputs
    ctx.save_for_backward(placeholder)


def _product_gradient(ctx: Any, outer: Tensor) -> tuple[Tensor | None, ...]:
    (placeholder,) = ctx.saved_tensors
    return _opaque_product(outer, placeholder, not ctx.transposes, "backward"), None, None, None


_opaque_product.register_autograd(_product_gradient, setup_context=_keep_placeholder)
