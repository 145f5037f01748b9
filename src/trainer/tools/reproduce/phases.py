"""A run's history as phases: ranges of steps under one recipe and one arithmetic."""

import dataclasses
import itertools
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainer.errors import InputError
from trainer.runs import kept
from trainer.runs.checkpoints import Checkpoints
from trainer.runs.comparison import arithmetic_of
from trainer.runs.folder import find_checkpoint
from trainer.runs.manifest import Manifest
from trainer.runs.schemas import ARITHMETIC_KEYS
from trainer.runs.stored.download import Need
from trainer.runs.stored.reading import fetch_saved
from trainer.settings.urls import is_url, joined
from trainer.storage.objects.places import as_urls


@dataclass(frozen=True)
class Origin:
    """The --resume PATH with which a recipe began."""

    recorded: Mapping[str, Any]
    is_own: bool  # an earlier phase leads up to it; otherwise its checkpoint is an input
    reset_optimizer: bool

    @property
    def first_step(self) -> int:
        return 0 if self.recorded["reset_step"] else int(self.recorded["step"])


@dataclass(frozen=True)
class Phase:
    """The steps up to `last_step` that share one recipe and one arithmetic."""

    settings: Mapping[str, Any]
    inputs: Mapping[str, Any]
    origin: Origin | None
    last_step: int
    arithmetic: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def recipe_began(self) -> int:
        return self.origin.first_step if self.origin else 0


def phases_of(run: Manifest, last_step: int) -> list[Phase]:
    """Split a run's steps up to `last_step` into phases, oldest first."""
    phases = []
    for recipe in _recipes(run, max(run.step, last_step)):
        changes = {entry["from_step"] for entry in run.arithmetic}
        within = sorted(step for step in changes if recipe.recipe_began < step < recipe.last_step)
        for end in [*within, recipe.last_step]:
            arithmetic = _arithmetic_at(run, end)
            phases.append(dataclasses.replace(recipe, last_step=end, arithmetic=arithmetic))
            if end >= last_step and last_step < run.step:
                return [*phases[:-1], dataclasses.replace(phases[-1], last_step=last_step)]
    return phases


def last_arithmetic(run: Manifest) -> dict[str, Any]:
    """The arithmetic in the run's settings. Its history ends with the same, unless edited."""
    own = {name: run.settings[name] for name in ARITHMETIC_KEYS if name in run.settings}
    nodes = run.settings.get("nodes", 1)
    return own | {"processes": own.get("processes", 1) * nodes}


def _arithmetic_at(run: Manifest, step: int) -> dict[str, Any]:
    if not run.arithmetic or step > run.arithmetic[-1]["from_step"]:
        return last_arithmetic(run)
    recorded = arithmetic_of(run, step)
    return {name: value for name, value in recorded.items() if name in ARITHMETIC_KEYS}


def _recipes(run: Manifest, last_step: int) -> list[Phase]:
    """A phase for each recipe, oldest first, without those that a later --resume PATH undid."""
    recipes = [Phase(run.settings, run.inputs, None, last_step)]
    for recorded in reversed(run.origins):
        is_own = recorded["run_id"] == run.run_id and not recorded["reset_step"]
        origin, oldest = Origin(recorded, is_own, recorded["reset_optimizer"]), recipes[0]
        if origin.first_step > oldest.last_step:
            continue
        if origin.first_step == oldest.last_step and len(recipes) > 1:
            # That recipe took no step, so the one after it started from here.
            oldest = recipes[1]
            assert oldest.origin
            is_reset = origin.reset_optimizer or oldest.origin.reset_optimizer
            origin, recipes = dataclasses.replace(origin, reset_optimizer=is_reset), recipes[1:]
        recipes[0] = dataclasses.replace(oldest, origin=origin)
        if not is_own:
            break
        recipes.insert(0, Phase(recorded["settings"], recorded["inputs"], None, recorded["step"]))
    return recipes


def find_origin(origin: Origin, run: Path, given: str | None) -> Path:
    """Find an origin's checkpoint by its hash: in `given`, or else where it was or in the run."""
    recorded = origin.recorded
    for place in _places(recorded["path"], as_urls(str(run)), given, recorded["step"]):
        with suppress(InputError):
            found = find_checkpoint(fetch_saved(place, Need.CHECKPOINT))
            if found.sha256 == recorded["sha256"]:
                return found.path
    raise InputError(
        f"This run began at step {recorded['step']:,} of {recorded['path']}, and that checkpoint "
        f"({recorded['sha256'][:12]}) is not {f'in {given}' if given else 'there'}.",
        "Give it, or its run, as --checkpoint.",
    )


def _places(recorded: str, run: str, given: str | None, step: int) -> Iterator[str]:
    if not (is_url(recorded) or os.path.isabs(recorded)):
        recorded = run if recorded == "." else joined(run, recorded)
    runs = (
        [given] if given else [recorded, run, *map(str, sorted(Path(run, kept.FOLDER).glob("*")))]
    )
    within = str(Checkpoints(Path("checkpoints")).path(step))
    return itertools.chain((joined(folder, within) for folder in runs), runs[:1])
