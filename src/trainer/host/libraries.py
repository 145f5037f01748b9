"""How the libraries below us are set up, before they are imported."""

import logging
import os
from contextlib import suppress

import psutil

from trainer.host.limits import usable_cores


def set_up_libraries(threads: int | None) -> None:
    """Each would otherwise start a thread for every core of the host, and print on its own."""
    count = str(threads or usable_cores())
    defaults = {
        "OMP_NUM_THREADS": count,
        "RAYON_NUM_THREADS": count,
        "TORCHINDUCTOR_COMPILE_THREADS": count,
        # MKL may otherwise use fewer threads than asked on a smaller machine, and round otherwise.
        "MKL_DYNAMIC": "FALSE",
        # oneDNN keeps a kernel for each shape, and passes of records all differ: a leak by default.
        "ONEDNN_PRIMITIVE_CACHE_CAPACITY": "64",
        "LRU_CACHE_CAPACITY": "64",
        # For some families transformers would fetch and run kernels that no run has pinned.
        "USE_HUB_KERNELS": "NO",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        "HF_DATASETS_DISABLE_PROGRESS_BARS": "1",
        "HF_HUB_VERBOSITY": "error",
        "TRANSFORMERS_VERBOSITY": "error",
    }
    for name, value in defaults.items():
        os.environ.setdefault(name, value)


def share_cores_if_short(threads: int | None, processes: int = 1) -> None:
    """Waiting threads spin, which is ruinous where there are more of them than cores."""
    threads, cores = threads or 1, usable_cores()
    if threads * processes > cores:
        os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    if threads > (enough := max(1, cores // processes)):
        logging.getLogger(__name__).warning(
            "Running %d threads where %d can run. --threads %d is faster, but changes rounding.",
            threads * processes,
            cores,
            enough,
        )


def give_way() -> None:
    """Take the lowest priority. On Linux it holds for this thread, and those that it starts."""
    process = psutil.Process()
    with suppress(psutil.Error, OSError):
        process.nice(getattr(psutil, "IDLE_PRIORITY_CLASS", 19))
        if hasattr(process, "ionice"):
            process.ionice(getattr(psutil, "IOPRIO_CLASS_IDLE", 0))
