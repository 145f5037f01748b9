"""What the JSON files of a run must hold before any of it is used. They may hold more.

A shape is a type, a test, None, a tuple of alternatives, a list of one shape, or a dict of shapes.
In a dict, a key that ends in `?` may be absent, and `*` stands for every key.
"""

import math
from collections.abc import Callable
from typing import Any


def misfit(value: Any, shape: Any, where: str = "") -> str | None:
    """The rest of a sentence that begins with the file's name, or None if the value fits."""
    if isinstance(shape, tuple):
        problems = [misfit(value, each, where) for each in shape]
        return problems[0] if all(problems) else None
    if isinstance(shape, list) and isinstance(value, list):
        parts = [(each, shape[0], f"{where}[{index}]") for index, each in enumerate(value)]
    elif isinstance(shape, dict) and isinstance(value, dict):
        prefix = f"{where}." if where else ""
        if absent := [key for key in shape if key[-1] not in "?*" and key not in value]:
            return f"lacks {prefix}{absent[0]}"
        parts = [
            (each, shape.get(key, shape.get(f"{key}?", shape.get("*", _anything))), prefix + key)
            for key, each in value.items()
        ]
    else:
        return None if _fits(value, shape) else f"has {str(value)[:40]!r} for {where}"
    return next(filter(None, (misfit(*part) for part in parts)), None)


def _fits(value: Any, shape: Any) -> bool:
    if isinstance(shape, type):
        return type(value) is shape
    return shape(value) if callable(shape) else value is shape


def _anything(_: Any) -> bool:
    return True


def _whole(low: int, high: int = 2**63 - 1) -> Callable[[Any], bool]:
    return lambda value: type(value) is int and low <= value <= high


def _number(value: Any) -> bool:
    return math.isfinite(value) if type(value) is float else _whole(-(2**63))(value)


def _one_of(*options: str) -> Callable[[Any], bool]:
    return lambda value: value in options


_COUNT, _TEXT, _MEASURE = _whole(0), (str, None), (_number, None)
_COMPUTING = {
    "device": _one_of("cpu", "cuda"),
    "dtype": _one_of("float32", "float16", "bfloat16"),
    "threads": _whole(1, 1024),
    "processes?": _whole(1, 1 << 22),
    "compile": bool,
    "deterministic?": bool,
    "portable?": bool,
    "weights?": _one_of("resident", "streamed"),
    "tokens_per_pass": _whole(1),
    "recomputed_layers?": _COUNT,
    "parallel?": _one_of("auto", "ddp", "fsdp"),
}
_SETTINGS = {
    **_COMPUTING,
    **dict.fromkeys(("batch_size", "grad_accum", "seq_len"), _whole(1)),
    "nodes?": _whole(1, 4096),
    "data": str,
    "val_data": _TEXT,
    "model?": _TEXT,
    "revision?": _TEXT,
    "optimizer": str,
    "gradient_checkpointing": bool,
}
_TEXT_FILES = [{"name": str, "lengths": [_COUNT], "sha256": [_TEXT]}]
_INPUTS = {
    "data": str,
    "stream?": {
        "parts": [{"first": _COUNT, "tokens": _COUNT, "sha256": str}],
        "validation": {"tokens": _COUNT, "sha256": _TEXT},
        "text": _TEXT_FILES,
        "val_text": _TEXT_FILES,
    },
}
_ORIGIN = {
    **dict.fromkeys(("path", "sha256", "run_id"), str),
    **dict.fromkeys(("reset_optimizer", "reset_step"), bool),
    "step": _COUNT,
    "settings": _SETTINGS,
    "inputs": _INPUTS,
}
_RESULT = {
    "weights_sha256": str,
    "val_loss": _MEASURE,
    "files": [str],
    "exports?": {"*": {"name": str, "sha256": str}},
}
MANIFEST_SHAPE = {
    "pipeline": str,
    "settings": _SETTINGS,
    "inputs": _INPUTS,
    "environment": {"packages": {"*": str}, "*": (str, int, None)},
    "run_id": str,
    "status": _one_of("running", "stopped", "finished", "failed"),
    "step": _COUNT,
    "checkpoint_step": (_COUNT, None),
    "arithmetic": [{"from_step": _COUNT, **_COMPUTING}],
    "origins": [_ORIGIN],
    "result": (_RESULT, None),
    "recipe_checks?": {"*": str},
}
METRICS_SHAPE = {
    "step": _whole(1),
    **dict.fromkeys(("loss", "learning_rate", "grad_norm", "tokens"), _MEASURE),
}
