"""Finding the reference of a run again: the model that the run began from."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trainer.engine.task import Context, Task
from trainer.errors import InputError
from trainer.models.source import ModelSource
from trainer.progress import Display
from trainer.runs.manifest import MODEL_LOCATION, Manifest
from trainer.settings.layers import Resolved


def with_first_model(resolved: Resolved[Any], context: Context) -> Resolved[Any]:
    """The settings with the model that the run of --resume PATH began from, where that is now."""
    run = context.parent and context.parent.manifest
    if run and resolved.settings.model == run.settings["model"]:
        return resolved.changed("run", model=find_reference(run, "--model"))
    return resolved


def reference_inputs(task: Task, model: str, context: Context) -> dict[str, str]:
    """Where a local --model is, by a path that holds from any folder.

    After --resume PATH, it refuses another model than that run began from.
    """
    if run := context.parent and context.parent.manifest:
        start = task.weights.source
        assert start
        require_reference(
            run.inputs, start, start.adapter, "--model", context.cache, context.display
        )
    return {MODEL_LOCATION: str(Path(model).resolve())} if Path(model).exists() else {}


def find_reference(run: Manifest, flag: str) -> str:
    """The path or hub name of the run's first model. `flag` can say where that has moved."""
    location: str | None = run.inputs.get(MODEL_LOCATION)
    given: str = run.settings["model"]
    if location is None:
        return given
    for path in (location, given):
        if Path(path).exists():
            return path
    raise InputError(
        f"The model that this run began from, which is its reference, is no longer in {location}.",
        f"Say where it is with {flag}.",
    )


def require_reference(
    recorded: Mapping[str, Any],
    base: ModelSource,
    adapter: ModelSource | None,
    flag: str,
    cache: Path,
    display: Display,
) -> None:
    """Refuse other weights than those that a run, by its inputs, began from."""
    for name, source in (("model", base), ("adapter", adapter)):
        if recorded.get(name) != (source and source.sha256(cache, display)):
            raise InputError(
                f"{(adapter or base).name} is not the model that this run began from, which is "
                "its reference. It may have been trained further since.",
                f"Give that model as {flag}.",
            )
