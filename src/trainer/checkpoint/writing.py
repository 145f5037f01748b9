"""Writing tensors to a safetensors file one at a time, and hashing the file on the way."""

import hashlib
from collections.abc import Iterable, Mapping
from typing import BinaryIO, NamedTuple

import torch
from torch import Tensor

from trainer.export.tensor_file import HeaderEntry, header

_TYPE_NAMES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint64: "U64",
    torch.uint32: "U32",
    torch.uint16: "U16",
    torch.uint8: "U8",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.bool: "BOOL",
    torch.complex64: "C64",
}


class Outline(NamedTuple):
    """What the header says of a tensor."""

    shape: torch.Size
    dtype: torch.dtype

    @property
    def size(self) -> int:
        return self.shape.numel() * self.dtype.itemsize


def write_tensors(file: BinaryIO, outlines: Mapping[str, Outline], values: Iterable[Tensor]) -> str:
    """Write a value for each outline, in their order. Returns the file's SHA-256."""
    start = header(
        HeaderEntry(key, _TYPE_NAMES[own.dtype], own.shape, own.size)
        for key, own in outlines.items()
    )
    file.write(start)
    digest = hashlib.sha256(start)
    for value in values:
        content = value.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data
        file.write(content)
        digest.update(content)
    return digest.hexdigest()


def write_all(file: BinaryIO, tensors: Mapping[str, Tensor]) -> str:
    """Write whole tensors, in the order that safetensors gives them."""
    keys = sorted(tensors, key=lambda key: (-tensors[key].dtype.itemsize, key))
    outlines = {key: Outline(tensors[key].shape, tensors[key].dtype) for key in keys}
    return write_tensors(file, outlines, map(tensors.__getitem__, keys))
