"""`trainer reproduce`: replay a run from its manifest, and judge whether it came out the same."""

import itertools
import logging
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from trainer.engine.task import Task
from trainer.host.signals import StopRequest
from trainer.pipelines.legs import last_arithmetic
from trainer.pipelines.replay import Replay, log_interval_for, replay_folder, require_known_flags
from trainer.runs.comparison import Comparison, Differences, differences, environment_of, is_close
from trainer.runs.display import Display
from trainer.runs.folder import weights_sha256
from trainer.runs.manifest import recipe_checks
from trainer.runs.record import Record
from trainer.settings.errors import InputError, LastingError, MismatchError
from trainer.settings.tools import ReproduceSettings
from trainer.settings.training import TrainSettings

# The last evaluation may have been made by a later process, with other arithmetic.
_ROUNDING_OF_AN_EVALUATION = 1e-3

log = logging.getLogger(__name__)


@dataclass
class Verdict:
    metrics: Comparison = field(default_factory=Comparison)
    weights_sha256: str | None = None  # of a replay that went to the end
    mismatches: list[str] = field(default_factory=list)  # besides the metrics
    edited_settings: list[str] = field(default_factory=list)
    environment: Differences = field(default_factory=dict)

    @property
    def is_reproduced(self) -> bool:
        return not (self.mismatches or self.metrics.differences)


def reproduce(
    run: Record,
    pipeline: type[Task],
    schema: type[TrainSettings],
    asked: ReproduceSettings,
    stop: StopRequest,
    display: Display,
) -> Verdict:
    require_known_flags(asked, schema)
    if unknown := sorted(run.manifest.settings.keys() - schema.declarations().keys()):
        log.warning("This version of trainer does not know these settings: %s.", ", ".join(unknown))

    def logged() -> Iterator[dict[str, Any]]:
        return itertools.islice(run.metrics(), asked.steps)

    count, last = next(iter(deque(enumerate(logged(), 1), 1)), (0, {}))
    last_step = _last_step(run, asked, count, last.get("step"))
    verdict = Verdict(edited_settings=_edited_settings(run, schema), mismatches=_other_model(run))
    if verdict.mismatches:
        return verdict
    with replay_folder(run, asked, stop) as folder:
        replay = Replay(run, pipeline, schema, asked, folder, stop, display)
        try:
            replay.train(last_step, log_interval_for(logged(), run))
        except MismatchError as error:
            verdict.mismatches = str(error).splitlines()
        except LastingError:  # such as divergence, which the metrics then explain
            if not replay.compare().differences:
                raise
        verdict.metrics = replay.compare()
        if manifest := folder.read_manifest():
            _judge(verdict, run, Record(folder, manifest), asked.tolerance, count, last_step)
    return verdict


def _last_step(run: Record, asked: ReproduceSettings, count: int, last_logged: int | None) -> int:
    is_whole = asked.steps is None or count < asked.steps
    if (
        run.weights_sha256
        and is_whole
        and (count or (asked.tolerance, asked.steps) == (None, None))
    ):
        if not count:
            log.warning("%s has no logged step: only weights are compared.", run.folder.path)
        return run.manifest.step
    if last_logged is None:
        raise InputError(
            f"{run.folder.metrics.path} holds no step to compare.",
            "Put the run's metrics.jsonl beside its run.json.",
        )
    return last_logged


def _edited_settings(run: Record, schema: type[TrainSettings]) -> list[str]:
    manifest = run.manifest
    now = recipe_checks(schema.recipe(manifest.settings))
    edited = [
        name for name, check in manifest.recipe_checks.items() if now.get(name, check) != check
    ]
    history = manifest.arithmetic[-1] if manifest.arithmetic else {}
    own = last_arithmetic(manifest)
    return edited + [name for name in own if history.get(name, own[name]) != own[name]]


def _other_model(run: Record) -> list[str]:
    """A replay vouches for a hash, which must then be that of the weights that lie beside it."""
    model, result = run.folder.model, run.manifest.result
    if not (run.weights_sha256 and result and any(model.glob("*.safetensors"))):
        return []
    present = [path.name for path in sorted(model.iterdir()) if path.name in result["files"]]
    if weights_sha256(model, present) == run.weights_sha256:
        return []
    return [f"weights: {model} holds other weights than those that run.json records"]


def _judge(
    verdict: Verdict, run: Record, own: Record, tolerance: float | None, count: int, last_step: int
) -> None:
    metrics = verdict.metrics
    step = metrics.first_differing_step or last_step
    verdict.environment = differences(
        environment_of(run.manifest, step), environment_of(own.manifest, step)
    )
    if not verdict.is_reproduced:
        return
    if metrics.steps < count:
        verdict.mismatches.append(
            f"steps: the replay has {metrics.steps:,} of the {count:,} logged"
        )
    recorded, replayed = run.manifest.result, own.manifest.result
    if not (run.weights_sha256 and recorded and last_step == run.manifest.step):
        return
    assert replayed
    verdict.weights_sha256 = own.weights_sha256
    ends = {"step": (run.manifest.step, own.manifest.step)}
    if tolerance is None:
        ends["weights_sha256"] = recorded["weights_sha256"], replayed["weights_sha256"]
    losses = recorded["val_loss"], replayed["val_loss"]
    if not is_close(*losses, max(tolerance or 0, _ROUNDING_OF_AN_EVALUATION)):
        ends["val_loss"] = losses
    verdict.mismatches += [
        f"{name}: {there} recorded, {now} now"
        for name, (there, now) in ends.items()
        if there != now
    ]
