"""Rows that continue a few prompts, in a cache that holds each prompt once.

The model runs as in training: on packed tokens, with no padding, mask or cache of transformers.
The cache is inside its attention. Each new token attends to its prompt, together with the other
rows of that prompt, and to its own row. The two results are then merged by their softmax weights.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from trainer.data.batch import SharedRows, with_row_before
from trainer.data.records.selection import in_micro_batches
from trainer.generation.rows import PROMPT_TOKENS_AT_ONCE, distinct_prompts
from trainer.models.kernels import packing
from trainer.models.to_device import to_device


class _Cached(NamedTuple):
    """One layer's keys and values, each as (prompts or rows, heads, tokens, size)."""

    keys: Tensor
    values: Tensor


class GroupedRows(packing.OwnAttention):
    """Does the work of `Rows` for a model that packs rows."""

    def __init__(self, model: PreTrainedModel, most_new_tokens: int) -> None:
        self._model, self._capacity = model, most_new_tokens
        self._of_prompts: list[_Cached] = []
        self._of_rows: list[_Cached] = []
        self._layer = self._length = 0
        # While prompts are read: their packing, which they are, and the places of their tokens.
        self._reading: tuple[packing.Rows, slice, Tensor] | None = None

    @property
    def bytes_per_token(self) -> int:
        return sum(part[0, :, 0].nbytes for layer in self._of_prompts for part in layer)

    def read_prompts(self, prompts: Sequence[Sequence[int]]) -> Tensor:
        """Read each distinct prompt once, and return the next token's logits for every row."""
        distinct, prompt_of_row = distinct_prompts(prompts)
        self._prompt_lengths = np.array([*map(len, distinct)])
        logits, first = [], 0
        for part in in_micro_batches(distinct, len, PROMPT_TOKENS_AT_ONCE):
            logits.append(self._read_packed(part, slice(first, first := first + len(part))))
        self._reading = None
        self._arrange(np.array(prompt_of_row))
        return torch.cat(logits)[self._tensor(self._prompt_of_row)]

    def read_next(self, tokens: Tensor) -> Tensor:
        """Read one more token of each row, and return the next token's logits."""
        positions = self._prompt_lengths[self._prompt_of_row] + self._length
        self._length += 1
        return self._run(tokens, positions, 0)

    def keep(self, places: list[int]) -> list[int]:
        """Keep those rows, and return them in their new order: the last ones fill the gaps."""
        count, is_kept = len(places), set(places)
        movers = iter([place for place in places if place >= count])
        order = [place if place in is_kept else next(movers) for place in range(count)]
        for new, old in enumerate(order):
            for layer in self._of_rows if new != old else ():
                for part in layer:
                    part[new, :, : self._length] = part[old, :, : self._length]
        live, prompt_of_row = np.unique(self._prompt_of_row[order], return_inverse=True)
        if 2 * len(live) > len(self._prompt_lengths):
            self._arrange(self._prompt_of_row[order])
            return order
        self._prompt_lengths, kept = self._prompt_lengths[live], self._tensor(live)
        for index, layer in enumerate(self._of_prompts):
            self._of_prompts[index] = _Cached(*(part[kept] for part in layer))
        self._arrange(prompt_of_row)
        return order

    def attend(
        self, module: nn.Module, inputs: tuple[Tensor, ...], options: dict[str, Any]
    ) -> Tensor:
        layer, self._layer = self._layer, self._layer + 1
        device = inputs[0].device.type
        is_mixed = torch.is_autocast_enabled(device)
        dtype = torch.get_autocast_dtype(device) if is_mixed else inputs[2].dtype
        query, *new = (heads[0].transpose(0, 1).to(dtype) for heads in inputs)
        if self._reading:
            rows, prompts, places = self._reading
            sizes = len(self._prompt_lengths), places.shape[1]
            for part, own in zip(_cache_of(self._of_prompts, layer, new, *sizes), new, strict=True):
                part[prompts] = own[places].transpose(1, 2)
            return packing.attend_by_row(
                module, inputs[0], inputs[1], inputs[2], None, rows, **options
            )[0]
        cached = _cache_of(self._of_rows, layer, new, len(query), self._capacity)
        keys, values = (part[: len(query), :, : self._length] for part in cached)
        keys[:, :, -1], values[:, :, -1] = new
        scale = options.get("scaling") or query.shape[-1] ** -0.5
        # The heads that share a key head take the place of its queries' tokens.
        query = query.unflatten(1, (keys.shape[1], -1))
        own, own_weight = _attend_to(query, keys, values, None, scale)
        shared, shared_weight = self._attend_to_prompts(query, self._of_prompts[layer], scale)
        attended = shared.float().lerp_(own.float(), (own_weight - shared_weight).sigmoid_())
        return attended.to(dtype).flatten(1, 2)[None]

    def _attend_to_prompts(self, query: Tensor, cached: _Cached, scale: float) -> list[Tensor]:
        """`_attend_to` for each row and its prompt, which reads each prompt's keys once."""
        by_prompt = query[self._rows_of_prompt].transpose(1, 2).flatten(2, 3)
        return [
            result.unflatten(2, (-1, query.shape[2]))[self._seats[0], :, self._seats[1]]
            for result in _attend_to(by_prompt, *cached, self._padding, scale)
        ]

    def _arrange(self, prompt_of_row: np.ndarray) -> None:
        """Give each row a seat among those of its prompt. An empty seat repeats row 0."""
        self._prompt_of_row, rows = prompt_of_row, np.arange(len(prompt_of_row))
        is_of_prompt = prompt_of_row == np.arange(len(self._prompt_lengths))[:, None]
        seats = is_of_prompt.cumsum(1)[prompt_of_row, rows] - 1
        rows_of_prompt = np.zeros((len(is_of_prompt), seats.max() + 1), np.int64)
        rows_of_prompt[prompt_of_row, seats] = rows
        self._rows_of_prompt = self._tensor(rows_of_prompt)
        self._seats = self._tensor(prompt_of_row), self._tensor(seats)
        keys = self._of_prompts[0].keys
        is_padding = np.arange(keys.shape[2]) >= self._prompt_lengths[:, None, None, None]
        self._padding = self._tensor(np.where(is_padding, -np.inf, 0).astype("f")).to(keys.dtype)

    def _read_packed(self, prompts: Sequence[Sequence[int]], numbers: slice) -> Tensor:
        rows = [np.array(ids, np.int64) for ids in prompts]
        lengths = np.array([*map(len, rows)])
        shared = SharedRows.of(lengths.tolist(), with_row_before(rows))
        # Padding repeats a prompt's last token, so that the cache holds only finite values.
        columns = np.minimum(np.arange(self._prompt_lengths.max()), lengths[:, None] - 1)
        places = self._tensor(shared.places[(lengths.cumsum() - lengths)[:, None] + columns])
        packed = packing.Rows(shared.lengths, shared.prefixes, shared.places, in_blocks=True)
        self._reading = packed, numbers, places
        positions = np.concatenate([*map(np.arange, lengths)])[shared.held]
        return self._run(self._tensor(np.concatenate(rows)[shared.held]), positions, places[:, -1])

    def _run(self, ids: Tensor, positions: np.ndarray, wanted: Tensor | int) -> Tensor:
        self._layer = 0
        output = self._model(
            input_ids=ids[None],
            position_ids=self._tensor(positions)[None],
            use_cache=False,
            logits_to_keep=wanted,
            rows=self,
        )
        return cast(Tensor, output.logits[0])

    def _tensor(self, array: np.ndarray) -> Tensor:
        return to_device(array, self._model.device)


def _cache_of(
    layers: list[_Cached], layer: int, like: Sequence[Tensor], rows: int, tokens: int
) -> _Cached:
    """That layer's cache, which is made when it is first used."""
    if layer == len(layers):
        shaped = (own.new_empty(rows, own.shape[1], tokens, own.shape[2]) for own in like)
        layers.append(_Cached(*shaped))
    return layers[layer]


def _attend_to(
    query: Tensor, keys: Tensor, values: Tensor, bias: Tensor | None, scale: float
) -> tuple[Tensor, Tensor]:
    """Attention over a part of the keys, and the log of that part's sum in the softmax."""
    if not query.is_cuda and keys.shape[-1] == values.shape[-1]:
        attended, log_sums = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
            query, keys, values, attn_mask=bias, scale=scale
        )
        return attended, log_sums[..., None]
    with torch.autocast(query.device.type, enabled=False):  # as the kernels of training keep them
        scores = query.float() * scale @ keys.float().mT + (0 if bias is None else bias)
    return F.softmax(scores, -1).to(values.dtype) @ values, scores.logsumexp(-1, keepdim=True)
