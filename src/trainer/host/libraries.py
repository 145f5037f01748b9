"""Variables that the libraries read when they are imported."""

import os

from trainer.host.limits import usable_cores


def set_up_libraries(threads: int | None) -> None:
    """Each would otherwise start a thread for every core of the host, and print on its own."""
    count = str(threads or usable_cores())
    defaults = {
        "OMP_NUM_THREADS": count,
        "RAYON_NUM_THREADS": count,
        # MKL may otherwise use fewer threads than asked on a smaller machine, and round otherwise.
        "MKL_DYNAMIC": "FALSE",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        "HF_DATASETS_DISABLE_PROGRESS_BARS": "1",
        "HF_HUB_VERBOSITY": "error",
        "TRANSFORMERS_VERBOSITY": "error",
    }
    for name, value in defaults.items():
        os.environ.setdefault(name, value)
