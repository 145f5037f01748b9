"""Train language models reproducibly.

    run = trainer.train("lora", model="HuggingFaceTB/SmolLM2-135M-Instruct", data=rows)
    run.generate(["Hello"])

The names in `__all__` are public, as the command line is. The modules are not.
"""

from typing import TYPE_CHECKING

from trainer.errors import InputError, TrainerError

if TYPE_CHECKING:
    from trainer.api.run import Run, open_run
    from trainer.api.training import plan, train

__all__ = ["InputError", "Run", "TrainerError", "open_run", "plan", "train"]
__version__ = "0.1.0"

# Loaded on first use, so that importing the package costs nothing.
_MODULES = {"Run": "run", "open_run": "run", "plan": "training", "train": "training"}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module 'trainer' has no attribute {name!r}")
        return getattr(__import__(f"trainer.api.{_MODULES[name]}", fromlist=[name]), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
