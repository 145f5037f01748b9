"""Frozen matrices in 4 bits, as QLoRA holds them. bitsandbytes packs and unpacks them."""

import importlib.util
import logging
import sys
from functools import cache
from types import ModuleType

import torch
from torch import Tensor

from trainer.errors import InputError
from trainer.models.streaming.matrices import Matrix
from trainer.models.streaming.stored import StoredTensor
from trainer.settings.image import image_name


def require_bitsandbytes() -> None:
    if importlib.util.find_spec("bitsandbytes") is None:
        raise InputError(
            "--quantize-base nf4 needs bitsandbytes.",
            "Use a CUDA image, or leave it out: --weights streamed needs even less memory."
            if image_name()
            else "Install it: pip install bitsandbytes",
        )


@cache
def bitsandbytes_functions() -> ModuleType:
    """Import `bitsandbytes.functional` with the `kernels` package hidden.

    On a CPU with bfloat16, the import would otherwise fetch code from the hub and run it. We use
    none of that code.
    """
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    fetcher = sys.modules.get("kernels")
    sys.modules["kernels"] = None  # type: ignore[assignment]
    try:
        return importlib.import_module("bitsandbytes.functional")
    finally:
        del sys.modules["kernels"]
        if fetcher:
            sys.modules["kernels"] = fetcher


class Nf4Matrix(Matrix):
    def __init__(self, stored: StoredTensor, device: str) -> None:
        super().__init__(stored.shape, is_on_gpu=device == "cuda")
        quantize_4bit = bitsandbytes_functions().quantize_4bit
        rows = self.product_rows
        self._packed = {
            index * rows: quantize_4bit(tile.to(device), blocksize=64, quant_type="nf4")
            for index, tile in enumerate(stored.read_in_parts(rows))
        }

    def rows(self, ids: Tensor) -> Tensor:
        raise AssertionError("embeddings are not quantised")

    def _tile(self, rows: slice, dtype: torch.dtype, purpose: str) -> Tensor:
        tile: Tensor = bitsandbytes_functions().dequantize_4bit(*self._packed[rows.start])
        return tile.to(dtype)
