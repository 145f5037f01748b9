"""The list of pipelines."""

from importlib import import_module

from trainer.errors import InputError, choices
from trainer.pipelines.pipeline import Pipeline

# Each has a `PIPELINE`. --help lists them in this order.
_MODULES = (
    "trainer.pipelines.gpt",
    "trainer.pipelines.continual",
    "trainer.pipelines.sft",
    "trainer.pipelines.instruct",
    "trainer.pipelines.lora",
    "trainer.pipelines.dpo",
    "trainer.pipelines.grpo",
)

PIPELINES: dict[str, Pipeline] = {
    module.PIPELINE.name: module.PIPELINE for module in map(import_module, _MODULES)
}


def require_pipeline(name: str) -> Pipeline:
    if name not in PIPELINES:
        raise InputError(f"There is no pipeline {name!r}.", choices(name, PIPELINES))
    return PIPELINES[name]
