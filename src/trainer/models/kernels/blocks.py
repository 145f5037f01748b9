"""Attention for packed rows that are short beside their prefixes, as the answers to a prompt are.

Consecutive rows form a block. Its queries are only the rows' own tokens, its keys hold each shared
token once, and a mask keeps the rows apart.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from trainer.models.to_device import to_device

# Scores between a block's rows are wasted, and each block has its own copy of the prefix. So a
# block holds as many tokens as the prefix, or this many, below which a call's overhead counts.
_LEAST_TOKENS = 192


class Blocks:
    def __init__(
        self, lengths: Sequence[int], whole_lengths: Sequence[int], places: ArrayLike
    ) -> None:
        """`places` says where each token of the whole rows is. `lengths` are without prefixes."""
        wholes = np.split(np.asarray(places), np.cumsum(whole_lengths)[:-1])
        self._blocks: list[list[tuple[int, np.ndarray]]] = []
        tokens = 0
        for length, whole in zip(lengths, wholes, strict=True):
            if not self._blocks or tokens + length > max(_LEAST_TOKENS, len(whole) - length):
                self._blocks.append([])
                tokens = 0
            self._blocks[-1].append((length, whole))
            tokens += length
        self._on_device: tuple[Tensor, list[Tensor]] | None = None

    def split(
        self, query: Tensor, key: Tensor, value: Tensor
    ) -> Iterator[tuple[tuple[Tensor, ...], Tensor]]:
        """Yield each block's query, key and value, and its mask."""
        places, masks = self._on_device = self._on_device or self._lay_out(query.device)
        queries, keys = ([mask.shape[side] for mask in masks] for side in (2, 3))
        parts = [query.transpose(1, 2).split(queries, 1)]
        parts += [
            own.transpose(1, 2).index_select(1, places).split(keys, 1) for own in (key, value)
        ]
        for *heads, mask in zip(*parts, masks, strict=True):
            yield tuple(own.transpose(1, 2) for own in heads), mask

    def _lay_out(self, device: torch.device) -> tuple[Tensor, list[Tensor]]:
        """The places of all the blocks' keys, and which of them each query sees."""
        places, masks = [], []
        for rows in self._blocks:
            places.append(keys := np.unique(np.concatenate([whole for _, whole in rows])))
            seen = [np.isin(keys, whole) & (keys <= whole[-own:, None]) for own, whole in rows]
            masks.append(to_device(np.concatenate(seen)[None, None], device))
        return to_device(np.concatenate(places), device), masks
