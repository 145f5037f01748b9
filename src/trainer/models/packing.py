"""Attention over rows laid end to end, one row at a time.

transformers' own way is a dense mask over the whole pass, which costs the square of its length and
rules out the fused kernels.
"""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedModel
from transformers.integrations.sdpa_attention import repeat_kv, sdpa_attention_forward

ROW_ATTENTION = "trainer_rows"


class Rows:
    """Not a plain tuple, for each new one of which a layer would be compiled again.

    All rows begin with the same `shared` tokens, which only the first one holds.
    """

    def __init__(self, lengths: tuple[int, ...], shared: int = 0) -> None:
        self.lengths, self.shared = lengths, shared


def attend_by_row(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    rows: Rows | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    if rows is None:
        return _attend(module, (query, key, value), attention_mask, options), None
    # Compiled code must get the same layout from one row as from many, or it is compiled again.
    copies = torch.compiler.is_compiling()
    return _each_row(module, (query, key, value), rows, options, copies), None


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _each_row(
    module: nn.Module, inputs: tuple[Tensor, ...], rows: Rows, options: dict[str, Any], copies: bool
) -> Tensor:
    parts = zip(*(_whole_rows(each, rows) for each in inputs), strict=True)
    first, *others = (_attend(module, row, None, options) for row in parts)
    if not (others or copies):
        return first
    return torch.cat([first, *(each[:, rows.shared :] for each in others)], 1)


def _whole_rows(heads: Tensor, rows: Rows) -> list[Tensor]:
    """Cut in the layout of the projections, so that their gradients need no further copy."""
    first, *others = heads.transpose(1, 2).split(rows.lengths, dim=1)
    if rows.shared and others:
        others = [torch.cat([first[:, : rows.shared], each], dim=1) for each in others]
        first = first.clone()  # or it would keep all the rest in memory
    return [each.transpose(1, 2) for each in (first, *others)]


def _attend(
    module: Any, inputs: tuple[Tensor, ...], mask: Tensor | None, options: dict[str, Any]
) -> Tensor:
    query, key, value = inputs
    if (group := query.shape[1] // key.shape[1]) > 1 and not _is_fused_with_groups(query):
        key, value = repeat_kv(key, group), repeat_kv(value, group)
        module = SimpleNamespace(is_causal=getattr(module, "is_causal", True))  # with no groups
    return sdpa_attention_forward(module, query, key, value, mask, **options)[0]


def _is_fused_with_groups(query: Tensor) -> bool:
    """On a GPU only flash attention takes grouped heads, and the fallback keeps all scores."""
    if not query.is_cuda:
        return True
    return torch.is_autocast_enabled("cuda") and torch.cuda.get_device_capability()[0] >= 8


AttentionInterface.register(ROW_ATTENTION, attend_by_row)


def has_plain_attention(model: PreTrainedModel, longest_row: int) -> bool:
    """Whether rows of this length get full causal attention, which a short trial cannot show."""
    config = model.config.get_text_config()
    spans = (getattr(config, name, None) for name in ("sliding_window", "attention_chunk_size"))
    return (
        model.config._attn_implementation in ("sdpa", ROW_ATTENTION)
        and all(not span or span >= longest_row for span in spans)
        and not getattr(config, "attn_logit_softcapping", None)
    )
