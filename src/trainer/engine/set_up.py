"""Setting torch and a model up to compute as a run's arithmetic says."""

import os

import torch
from torch import nn

from trainer.engine.arithmetic import Arithmetic
from trainer.host.memory import keep_freed_memory
from trainer.models.layers import recomputing


def set_up_torch(arithmetic: Arithmetic, memory_limit: int | None) -> None:
    keep_freed_memory()
    torch.set_num_threads(arithmetic.threads)
    is_gpu = arithmetic.device == "cuda"
    # On a CPU only compiled code has kernels that are not.
    is_strict = arithmetic.deterministic and (is_gpu or arithmetic.compile)
    if is_strict:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    if is_strict != torch.are_deterministic_algorithms_enabled():  # it imports the compiler
        torch.use_deterministic_algorithms(is_strict)
    if arithmetic.compile:
        torch.compiler.reset()  # what an earlier attempt has seen would decide the kernels
        torch._dynamo.config.optimize_ddp = False  # a layer's graph needs no cutting up
    if is_gpu:
        torch.set_float32_matmul_precision("highest")  # until the shortcuts have had their trial
        torch.cuda.empty_cache()
        total = torch.cuda.get_device_properties(None).total_memory
        torch.cuda.set_per_process_memory_fraction(min(1.0, (memory_limit or total) / total))


def allow_tf32(arithmetic: Arithmetic) -> None:
    if arithmetic.device == "cuda":
        torch.set_float32_matmul_precision("high")


def set_up_layers(layers: list[nn.Module], arithmetic: Arithmetic, *, sizes_vary: bool) -> None:
    for index, layer in enumerate(layers):
        if arithmetic.compile:
            # Layer by layer: it compiles once for all, and the hooks stay outside the graph. Left
            # to find out what varies, it would give a resumed run other kernels.
            layer.forward = torch.compile(layer.forward, dynamic=sizes_vary)
        if index < arithmetic.recomputed_layers:
            layer.forward = recomputing(layer)
