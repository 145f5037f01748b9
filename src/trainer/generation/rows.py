"""Rows of different lengths in one key-value cache, and whether a model allows that."""

import inspect
from collections.abc import Callable, Sequence
from itertools import takewhile
from typing import Protocol, cast

import torch
from torch import Tensor
from transformers import DynamicCache, PreTrainedModel
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from trainer.host.faults import explain_fault

PROMPT_TOKENS_AT_ONCE = 1024
_TOLERANCE = 0.02  # of the logits' size: above the rounding of bfloat16, and far below a fault


def distinct_prompts(prompts: Sequence[Sequence[int]]) -> tuple[list[tuple[int, ...]], list[int]]:
    """The prompts without repeats, in their order, and each one's place among those."""
    numbers: dict[tuple[int, ...], int] = {}
    places = [numbers.setdefault(tuple(ids), len(numbers)) for ids in prompts]
    return [*numbers], places


class Rows:
    """The rows of a batch: their cache, and which of its places are tokens and not padding."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._model, self._cache = model, DynamicCache(config=model.config)
        self._mask = torch.zeros(1, 0, dtype=torch.long, device=model.device)
        self._kinds = {type(layer) for layer in self._cache.layers}
        self._takes = inspect.signature(model.forward).parameters.keys()
        # Later versions of transformers 5 have renamed it.
        self._cache_argument = "cache" if "cache" in self._takes else "past_key_values"

    @property
    def may_be_padded(self) -> bool:
        """A recurrent layer would read padding, and a model with no positions would count it."""
        rope = getattr(self._model.config.get_text_config(), "rope_parameters", None) or {}
        return (
            self._kinds <= {DynamicLayer, DynamicSlidingWindowLayer}
            and {"position_ids", "logits_to_keep", self._cache_argument} <= self._takes
            # These change for all rows once the longest has passed a certain length.
            and rope.get("rope_type") not in ("dynamic", "longrope")
        )

    @property
    def bytes_per_token(self) -> int:
        layers = [layer for layer in self._cache.layers if isinstance(layer, DynamicLayer)]
        held = [part for layer in layers for part in (layer.keys, layer.values) if part is not None]
        return sum(part[0, :, 0].nbytes for part in held)

    def read_prompts(self, prompts: Sequence[Sequence[int]]) -> Tensor:
        """Read each distinct prompt once, and return the next token's logits for every row."""
        distinct, places = distinct_prompts(prompts)
        logits = self._read_distinct(distinct)
        return logits if len(distinct) == len(prompts) else logits[self.keep(places)]

    def _read_distinct(self, prompts: Sequence[Sequence[int]]) -> Tensor:
        """Read the prompts, padded so that all end together."""
        shared: list[int] = []
        # Padding that followed a shared prefix would count towards a sliding window.
        if len(prompts) > 1 and DynamicSlidingWindowLayer not in self._kinds:
            columns = zip(*(prompt[:-1] for prompt in prompts), strict=False)
            shared = [ids[0] for ids in takewhile(lambda ids: len(set(ids)) == 1, columns)]
        if shared:
            self._read_in_parts([shared])
        self._cache.batch_repeat_interleave(len(prompts))
        self._mask = self._mask.expand(len(prompts), -1)
        return self._read_in_parts([prompt[len(shared) :] for prompt in prompts])

    def read_next(self, tokens: Tensor) -> Tensor:
        """Read one more token of each row, and return the next token's logits."""
        return self._read(tokens[:, None], torch.ones_like(tokens)[:, None])

    def keep(self, places: list[int]) -> list[int]:
        """Keep those rows, and return them in their new order."""
        kept = torch.tensor(places, device=self._mask.device)
        self._cache.batch_select_indices(kept)
        self._mask = self._mask[kept]
        return places

    def _read_in_parts(self, rows: Sequence[Sequence[int]]) -> Tensor:
        longest, device = max(map(len, rows)), self._mask.device
        padded = torch.tensor([[-1] * (longest - len(row)) + [*row] for row in rows], device=device)
        for part in padded.split(max(1, PROMPT_TOKENS_AT_ONCE // len(rows)), dim=1):
            logits = self._read(part.clamp(min=0), (part >= 0).long())
        return logits

    def _read(self, ids: Tensor, mask: Tensor) -> Tensor:
        self._mask = torch.cat([self._mask, mask], dim=1)
        output = self._model(
            input_ids=ids,
            attention_mask=self._mask,
            position_ids=(self._mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :],
            use_cache=True,
            logits_to_keep=1,
            **{self._cache_argument: self._cache},
        )
        return cast(Tensor, output.logits[:, -1])


class BatchRows(Protocol):
    """What `Rows` and `GroupedRows` both do."""

    @property
    def bytes_per_token(self) -> int: ...
    def read_prompts(self, prompts: Sequence[Sequence[int]]) -> Tensor: ...
    def read_next(self, tokens: Tensor) -> Tensor: ...
    def keep(self, places: list[int]) -> list[int]: ...


@torch.no_grad()
def try_batch(model: PreTrainedModel, new_rows: Callable[[], BatchRows] | None = None) -> int:
    """The cache's bytes for each token, or 0 unless a row of a batch has the model's own logits."""
    try:
        if not (padded := Rows(model)).may_be_padded:
            return 0
        rows = new_rows() if new_rows else padded
        rows.read_prompts([[1, 2, 3, 4, 5], [1, 6]])
        rows.keep([1])
        found = rows.read_next(torch.tensor([7], device=model.device))[0].float()
        alone = torch.tensor([[1, 6, 7]], device=model.device)
        wanted = model(input_ids=alone, use_cache=False).logits[0, -1].float()
        is_same = (found - wanted).norm() <= _TOLERANCE * (wanted - wanted.mean()).norm()
        return rows.bytes_per_token if is_same else 0
    except Exception as error:  # the model's code may fail in any way
        if explain_fault(error):
            raise
        return 0
