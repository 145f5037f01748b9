"""Frozen matrices in 8 bits, multiplied as integers on a CPU.

Each output of a matrix has a scale, and so has each token that is multiplied by it. A few features
of a token can be a hundred times the others and would round those to zero, so both sides are first
rotated by a Hadamard matrix, which spreads them out and leaves the product as it is (QuaRot,
Ashkboos et al., 2024).

Tokens get 7 bits. Without VNNI a processor adds pairs of products in 16 bits, which 8 would
overflow; with 7, they cannot. That the sums are exact has been tested with AVX2 and SSE4.1.
"""

import math
import platform
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from trainer.errors import InputError
from trainer.models.streaming.matrices import HeldMatrix, Matrix
from trainer.models.streaming.stored import StoredTensor

_LARGEST_WEIGHT, _LARGEST_TOKEN, _TOKEN_ZERO = 127, 63, 64
_MOST_ROTATED_TOGETHER = 64
_VALUES_QUANTIZED_AT_ONCE = 1 << 19
_LEAST_SCALE = 1e-30
_FEW_TOKENS = 64


def require_int8(device: str) -> None:
    if device != "cpu":
        raise InputError(
            "--quantize-base int8 is for CPUs.",
            "Pass --device cpu, or for a new run --quantize-base nf4.",
        )
    if platform.machine() != "x86_64":
        raise InputError(
            "--quantize-base int8 needs an x86-64 processor.",
            "Use one, or start a new run without it.",
        )


class LinearWeight(NamedTuple):
    """A linear layer's stored weight, before it is quantised."""

    stored: StoredTensor
    is_transposed: bool  # whether it has a row for each input, as in GPT-2

    @property
    def shape(self) -> tuple[int, ...]:
        """Its outputs and inputs."""
        return self.stored.shape[:: -1 if self.is_transposed else 1]

    def quantized(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the integers and scales of a few outputs at a time.

        They are computed in float64, so that no machine's order of adding changes them.
        """
        for rows in self._outputs():
            rotated = _rotated(rows.double())
            scales = _scales(rotated, _LARGEST_WEIGHT)
            integers = rotated.div_(scales).round_().to(torch.int8)
            # Rotating both sides multiplies their product by the size of a block.
            yield integers, scales.flatten().float() / _block(self.shape[1])

    def _outputs(self) -> Iterator[Tensor]:
        stored, count = self.stored, max(1, _VALUES_QUANTIZED_AT_ONCE // self.shape[1])
        return (
            iter(stored.read().T.split(count))
            if self.is_transposed
            else stored.read_in_parts(count)
        )


class Int8Matrix(Matrix):
    """Integers with a row for each output, resident or streamed, and each row's scale."""

    def __init__(self, integers: Matrix, scales: Tensor, *, is_transposed: bool) -> None:
        super().__init__(integers.shape, is_int8=True)
        self._integers, self._scales, self._is_transposed = integers, scales, is_transposed
        self.stored = integers.stored

    @classmethod
    def resident(cls, weight: LinearWeight) -> "Int8Matrix":
        integers, scales = map(torch.cat, zip(*weight.quantized(), strict=True))
        return cls(HeldMatrix(integers), scales, is_transposed=weight.is_transposed)

    def times(self, left: Tensor, purpose: str, onto: Tensor | None, *, transposed: bool) -> Tensor:
        multiply = self._to_outputs if transposed != self._is_transposed else self._to_inputs
        with torch.autocast("cpu", enabled=False):
            product = multiply(left.reshape(-1, left.shape[-1]), purpose)
        product = product.view(*left.shape[:-1], product.shape[1])
        return product.to(left.dtype) if onto is None else onto.add_(product)

    def rows(self, ids: Tensor) -> Tensor:
        raise AssertionError("embeddings are not quantised")

    def _tile(self, rows: slice, dtype: torch.dtype, purpose: str) -> Tensor:
        return self._integers._tile(rows, dtype, purpose)

    def _to_outputs(self, inputs: Tensor, purpose: str) -> Tensor:
        outputs = inputs.new_empty(len(inputs), self.shape[0])
        tokens, scales = _quantized(_rotated(inputs.float()))
        for rows, tile in self.tiles(torch.int8, purpose):
            torch.mul(_times_rows(tokens, tile, self._scales[rows]), scales, out=outputs[:, rows])
        return outputs

    def _to_inputs(self, outputs: Tensor, purpose: str) -> Tensor:
        total, ones = torch.zeros(len(outputs), self.shape[1]), torch.ones(self.shape[1])
        for rows, tile in self.tiles(torch.int8, purpose):
            tokens, scales = _quantized(outputs[:, rows] * self._scales[rows])
            # oneDNN's weights have a row for each term of the sum, as this tile has.
            total.addcmul_(_product(tokens, _TOKEN_ZERO, tile.to_mkldnn(), ones), scales)
        return _rotated(total)


def _times_rows(tokens: Tensor, tile: Tensor, scales: Tensor) -> Tensor:
    """`tokens @ tile.T * scales`. Packing the right side is slow, so few tokens take that side."""
    pack = torch.ops.onednn.qlinear_prepack
    if not 0 < len(tokens) <= _FEW_TOKENS:
        return _product(tokens, _TOKEN_ZERO, pack(tile, tokens.shape), scales)
    # oneDNN is fastest, and exact without VNNI too, with the left side unsigned.
    unsigned, signed = tile.view(torch.uint8) ^ 128, tokens.view(torch.int8) - _TOKEN_ZERO
    return _product(unsigned, 128, pack(signed, tile.shape), torch.ones(len(tokens))).T * scales


def _product(left: Tensor, zero: int, packed: Tensor, scales: Tensor) -> Tensor:
    """`(left - zero) @ packed * scales`, in float32."""
    zeros = torch.zeros_like(scales, dtype=torch.int64)
    product: Tensor = torch.ops.onednn.qlinear_pointwise(
        left, 1.0, zero, packed, scales, zeros, None, 1.0, 0, torch.float32, "none", [], ""
    )
    return product


def _quantized(tokens: Tensor) -> tuple[Tensor, Tensor]:
    """Each token as unsigned integers around `_TOKEN_ZERO`, and its scale. Overwrites `tokens`."""
    scales = _scales(tokens, _LARGEST_TOKEN)
    # The cast rounds down. A whole row to add and a signed cast are each three times as fast.
    zeros = tokens.new_full(tokens.shape[1:], _TOKEN_ZERO + 0.5)
    torch.addcmul(zeros, tokens, 1 / scales, out=tokens)
    return tokens.to(torch.int8, memory_format=torch.contiguous_format).view(torch.uint8), scales


def _scales(rows: Tensor, largest: int) -> Tensor:
    extreme = torch.maximum(rows.amax(1, keepdim=True), -rows.amin(1, keepdim=True))
    return extreme.div_(largest).clamp_min_(_LEAST_SCALE)


def _rotated(rows: Tensor) -> Tensor:
    size = _block(rows.shape[1])
    return (rows.reshape(-1, size) @ _hadamard(size, rows.dtype)).view(rows.shape)


def _block(features: int) -> int:
    return math.gcd(features, _MOST_ROTATED_TOGETHER)


@cache
def _hadamard(size: int, dtype: torch.dtype) -> Tensor:
    signs = [[(-1) ** (row & column).bit_count() for column in range(size)] for row in range(size)]
    return torch.tensor(signs, dtype=dtype)
