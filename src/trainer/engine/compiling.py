"""Setting up torch's compiler, and telling its failures from those of the code that it compiles."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from trainer.data.batch import Batch
from trainer.engine.task import Task
from trainer.errors import CompileError, TrainerError, first_line
from trainer.host.gpu_faults import cuda_report

_COMPILERS = ("torch._inductor", "triton")


def set_up_compiler(*, deterministic: bool) -> None:
    """Configure torch.compile so that a resumed run gets the same kernels as an unbroken one."""
    from torch._inductor import config as inductor
    from torch.fx.experimental import _config as shapes

    torch.compiler.reset()  # or the shapes of an earlier attempt would decide the kernels
    torch._dynamo.config.optimize_ddp = False  # a single layer's graph needs no splitting
    # With dynamic shapes a float would become a CPU input, whose kernels need a C++ compiler.
    torch._dynamo.config.specialize_float = True
    # These would recompile at some later shape, and tune the new kernels to it.
    shapes.use_duck_shape = False
    inductor.triton.mix_order_reduction = not deterministic


def typical_micro_batch(task: Task, micro_batch_tokens: int) -> Batch:
    """A dummy micro-batch of packed rows to compile on. Also keys the compiler's cache by it.

    Kernels for dynamic shapes sum in an order that suits the first shape they meet. So a resumed
    run must not compile on its own first micro-batch, nor find another shape's kernels in the
    cache.
    """
    together = task.objective.rows_per_example
    length = max(2, task.row_sizes.longest // together - 1)
    examples = min(micro_batch_tokens // (length * together), task.settings.sequences_per_step)
    rows = together * max(1, examples)
    torch.compiler.config.cache_key_tag = f"trainer-{rows}x{length}"
    ids = np.zeros((1, rows * length), np.int64)
    return Batch(ids, ids, (length,) * rows)


@contextmanager
def naming_compile_failures(*, compiles: bool) -> Iterator[None]:
    """Raise CompileError in place of whatever the compiler raises."""
    try:
        yield
    except TrainerError:
        raise
    except Exception as error:
        cause = getattr(error, "inner_exception", error)
        if isinstance(cause, torch.OutOfMemoryError):  # a smaller plan may well compile
            raise cause from None
        if not (compiles and _is_from_compiler(error)) or cuda_report(error):
            raise
        raise CompileError(
            f"Compiling failed ({type(cause).__name__}: {first_line(cause)}).",
            "Saved work is intact. Pass --no-compile.",
        ) from None


def _is_from_compiler(error: Exception) -> bool:
    """Whether the compiler raised the error, and not the code that it compiles.

    Triton builds a launcher at a kernel's first call, so Dynamo does not wrap every such error.
    """
    frames = traceback.walk_tb(error.__traceback__)
    modules = [str(frame.f_globals.get("__name__")) for frame, _ in frames]
    is_inside = any(name.startswith(_COMPILERS) for name in modules)
    is_wrapped = isinstance(error, torch._dynamo.exc.TorchDynamoException)
    return is_wrapped or (is_inside and not modules[-1].startswith("trainer."))
