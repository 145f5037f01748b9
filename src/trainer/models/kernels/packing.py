"""Attention over packed rows: one variable-length kernel on a GPU, otherwise a row at a time.

transformers' own way is a dense mask over the whole micro-batch, which costs the square of its
length and rules out the fused kernels.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate
from types import SimpleNamespace
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedModel
from transformers.integrations.sdpa_attention import repeat_kv, sdpa_attention_forward

from trainer.host.cpu_library import is_onednn_multiplying
from trainer.models.kernels.blocks import Blocks
from trainer.models.kernels.tiled_attention import LONGEST_TILED_ROW, tiled_attention
from trainer.models.to_device import to_device

ROW_ATTENTION = "trainer_rows"


class Rows:
    """The lengths of the rows that are packed into a micro-batch.

    Each row leaves out its prefix: so many tokens at the start of an earlier row. `places` says
    where each token of the whole rows is. This is a class because a plain tuple would have a layer
    recompiled for every new value.

    `in_blocks` is for many short rows after long prefixes. It rounds differently.
    """

    def __init__(
        self,
        lengths: tuple[int, ...],
        prefixes: tuple[tuple[int, int], ...],
        places: ArrayLike,
        *,
        in_blocks: bool = False,
    ) -> None:
        self.lengths, self.prefixes, self._places = lengths, prefixes, places
        self.key_lengths = [
            length + shared for length, (_, shared) in zip(lengths, prefixes, strict=True)
        ]
        self.shares = any(shared for _, shared in prefixes)
        self.blocks = Blocks(lengths, self.key_lengths, places) if in_blocks else None
        self._on_device: tuple[Tensor, Tensor] | None = None

    def on_device(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """Where each row's queries and keys begin, with the last row's end; and `places`.

        They are copied to the device only once.
        """
        if self._on_device is None:
            sums = [[0, *accumulate(lengths)] for lengths in (self.lengths, self.key_lengths)]
            offsets = to_device(np.array(sums, np.int32), device)
            self._on_device = offsets, to_device(self._places, device)
        return self._on_device


class OwnAttention(ABC):
    """Takes the place of `Rows`, to compute each layer's attention itself."""

    @abstractmethod
    def attend(
        self, module: nn.Module, inputs: tuple[Tensor, ...], options: dict[str, Any]
    ) -> Tensor:
        """The result of `attend_by_row` for that query, key and value."""


def attend_by_row(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    rows: Rows | OwnAttention | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Attention that stays within each of `rows`, with the signature that transformers calls."""
    if rows is None:
        return _attend(module, (query, key, value), attention_mask, options), None
    if isinstance(rows, OwnAttention):
        return rows.attend(module, (query, key, value), options), None
    # Compiled code must get the same layout from one row as from many, or it is compiled again.
    copies = torch.compiler.is_compiling()
    return _attend_packed(module, (query, key, value), rows, options, copies), None


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _attend_packed(
    module: nn.Module, inputs: tuple[Tensor, ...], rows: Rows, options: dict[str, Any], copies: bool
) -> Tensor:
    if _has_variable_length_kernel(module, inputs, options):
        return _attend_variable_length(inputs, rows, options.get("scaling"))
    if rows.blocks:
        blocks = rows.blocks.split(*inputs)
        return torch.cat([_attend(module, heads, mask, options) for heads, mask in blocks], 1)
    parts = zip(*(_split_rows(heads, rows) for heads in inputs), strict=True)
    whole = [_attend(module, row, None, options) for row in parts]
    if len(whole) == 1 and not copies:
        return whole[0]
    own = (row[:, shared:] for row, (_, shared) in zip(whole, rows.prefixes, strict=True))
    return torch.cat([*own], 1)


def _has_variable_length_kernel(
    module: nn.Module, inputs: tuple[Tensor, ...], options: dict[str, Any]
) -> bool:
    query, _, value = inputs
    size = query.shape[-1]
    # GeForce cards have no backward kernel for the sizes in between.
    is_known_size = size == value.shape[-1] and size % 8 == 0 and (size <= 192 or size == 256)
    return query.is_cuda and _has_flash_attention() and is_known_size and _is_plain(module, options)


def _is_faster_in_tiles(module: Any, inputs: tuple[Tensor, ...], options: dict[str, Any]) -> bool:
    query, key, value = inputs
    if torch.compiler.is_compiling() or not is_onednn_multiplying():
        return False
    is_square = query.shape[2:] == key.shape[2:] == value.shape[2:]
    return is_square and query.shape[2] <= LONGEST_TILED_ROW and _is_plain(module, options)


def _is_plain(module: Any, options: dict[str, Any]) -> bool:
    """Whether it is causal attention with no dropout or bias."""
    is_causal = getattr(module, "is_causal", True) and options.get("is_causal") is not False
    return is_causal and not options.get("dropout") and options.get("position_bias") is None


def _attend_variable_length(inputs: tuple[Tensor, ...], rows: Rows, scale: float | None) -> Tensor:
    """Attend to all rows in one call of flash attention.

    It aligns a row's last query with its last key, as a shared prefix needs. torch's `varlen_attn`
    calls the same kernel, but may choose cuDNN's, which is not deterministic.
    """
    dtype = torch.get_autocast_dtype("cuda")
    query, key, value = (heads.squeeze(0).transpose(0, 1).to(dtype) for heads in inputs)
    offsets, places = rows.on_device(query.device)
    attended = torch.ops.aten._flash_attention_forward(
        query.contiguous(),
        key.index_select(0, places) if rows.shares else key.contiguous(),
        value.index_select(0, places) if rows.shares else value.contiguous(),
        *offsets,
        max(rows.lengths),
        max(rows.key_lengths),
        dropout_p=0.0,
        is_causal=True,
        return_debug_mask=False,
        scale=scale,
    )
    return cast(Tensor, attended[0][None])


def _split_rows(heads: Tensor, rows: Rows) -> list[Tensor]:
    """Split packed heads into rows, each with its prefix.

    They are cut in the layout of the projections, so that their gradients need no further copy.
    """
    whole: list[Tensor] = []
    own = heads.transpose(1, 2).split(rows.lengths, dim=1)
    for row, (source, shared) in zip(own, rows.prefixes, strict=True):
        whole.append(torch.cat([whole[source][:, :shared], row], dim=1) if shared else row)
    if rows.shares:  # a row that is still a view would keep all the rest in memory
        whole = [row.clone() if row is part else row for row, part in zip(whole, own, strict=True)]
    return [row.transpose(1, 2) for row in whole]


def _attend(
    module: Any, inputs: tuple[Tensor, ...], mask: Tensor | None, options: dict[str, Any]
) -> Tensor:
    query, key, value = inputs
    if mask is None and _is_faster_in_tiles(module, inputs, options):
        return tiled_attention(query, key, value, options.get("scaling"))
    if (group := query.shape[1] // key.shape[1]) > 1 and not _is_fused_with_groups(query):
        key, value = repeat_kv(key, group), repeat_kv(value, group)
        module = SimpleNamespace(is_causal=getattr(module, "is_causal", True))  # with no groups
    return sdpa_attention_forward(module, query, key, value, mask, **options)[0]


def _is_fused_with_groups(query: Tensor) -> bool:
    """Whether a fused kernel takes grouped-query heads here.

    On a GPU only flash attention does, and the fallback keeps all attention scores.
    """
    return not query.is_cuda or _has_flash_attention()


def _has_flash_attention() -> bool:
    return torch.is_autocast_enabled("cuda") and torch.cuda.get_device_capability()[0] >= 8


AttentionInterface.register(ROW_ATTENTION, attend_by_row)


@contextmanager
def usual_attention(model: PreTrainedModel) -> Iterator[None]:
    """Set aside attention by row, for which transformers makes no padding mask."""
    if model.config._attn_implementation != ROW_ATTENTION:
        yield
        return
    model.set_attn_implementation("sdpa")
    try:
        yield
    finally:
        model.set_attn_implementation(ROW_ATTENTION)


def has_plain_attention(model: PreTrainedModel, longest_row: int) -> bool:
    """Whether rows of this length get full causal attention, which a short trial cannot show."""
    config = model.config.get_text_config()
    spans = (getattr(config, name, None) for name in ("sliding_window", "attention_chunk_size"))
    return (
        model.config._attn_implementation in ("sdpa", ROW_ATTENTION)
        and all(not span or span >= longest_row for span in spans)
        and not getattr(config, "attn_logit_softcapping", None)
    )
