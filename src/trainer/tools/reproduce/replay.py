"""Training a recorded run again, phase by phase, in a folder of its own."""

import logging
import math
import os
import shutil
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainer.errors import InputError, MismatchError, Stopped
from trainer.host.signals import REPLAY, StopRequest
from trainer.launch.inputs import Expected
from trainer.launch.start import launch
from trainer.pipelines.pipeline import Pipeline
from trainer.progress import Display
from trainer.runs.comparison import Comparison, compare_metrics
from trainer.runs.folder import RunFolder, run_that_owns
from trainer.runs.manifest import read_if_valid
from trainer.runs.record import Record
from trainer.settings.declare import Kind, flag
from trainer.settings.layers import Resolved, resolve_recorded
from trainer.settings.rewards import matching_rewards, refuse_unnamed_rewards
from trainer.settings.scoring import names_code
from trainer.settings.sources import Sources, paths_of, with_paths
from trainer.settings.tools import ReproduceSettings
from trainer.settings.training import TrainSettings
from trainer.settings.urls import is_url
from trainer.storage import files, volumes
from trainer.tools.reproduce.phases import Phase, find_origin

_MOVABLE = ("data", "val_data", "model", "base_model", "tokenizer", "chat_template", "init_weights")
# The free settings that shape the run folder. No other free one is taken from the recorded run.
_REUSED_FREE = (
    "preset",  # only its name, for the log
    "eval_interval",
    "eval_iters",
    "save_interval",
    "allow_partial_weights",
    "reward_timeout",
)
_NEVER_RECORDED = ("model_factory", "resume", "extend", "reset_optimizer", "reset_step")
_DECIDE_DROPOUT = ("device", "processes", "parallel", "tokens_per_pass")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Replay:
    """Trains the recorded `run` again in `folder`."""

    run: Record
    pipeline: Pipeline
    asked: ReproduceSettings
    folder: RunFolder
    stop: StopRequest
    display: Display

    def train(self, phases: list[Phase], log_interval: int) -> None:
        """Train through the phases, stopping early once the metrics are seen to differ."""
        finishes = self.run.weights_sha256 and phases[-1].last_step == self.run.manifest.step
        for phase in phases:  # a bad record shows before any training
            self._resolve(phase, {})
        deciding = filter(None, map(self._deciding_metric, phases))
        if self.asked.metric and not any(map(names_code, deciding)):
            log.warning("--metric is ignored: no metric of your own chose this run's result.")
        used = {spec for phase in phases for spec in self._rewards(phase).get("reward", ())}
        for spec in sorted({*(self.asked.reward or ())} - used):
            log.warning("--reward %s is ignored: the run had no such reward.", spec)
        self.stop.has_mismatch = watch = _MismatchWatch(self)
        try:
            for phase in phases:
                is_final = finishes and phase is phases[-1]
                own = self.folder.read_manifest()
                saved = own.checkpoint_step if own else None
                if saved is not None and saved >= phase.last_step and phase is not phases[-1]:
                    continue  # never the last, which checks the inputs
                resolved = self._resolve(phase, {"log_interval": log_interval})
                resolved = resolved.changed("flag", **self._starting_point(phase, saved))
                expected = Expected(phase.inputs, None if is_final else phase.last_step)
                self.stop.step = 0
                try:
                    launch(self.pipeline, resolved, self.stop, self.display, expected)
                except MismatchError as error:
                    if phase.inputs is self.run.manifest.inputs:
                        raise
                    earlier = (
                        f"before the recipe was changed, in the steps up to {phase.last_step:,}"
                    )
                    raise MismatchError(f"{error}, {earlier}") from None
                except Stopped as stopped:
                    if str(stopped) != REPLAY and not watch.has_mismatch:
                        raise
                if self.compare().differences:
                    return
                if phase is not phases[-1]:
                    self.stop.check_signal()
        finally:
            self.stop.has_mismatch = lambda: False

    def compare(self) -> Comparison:
        own = self.folder.logged_steps()
        return compare_metrics(self.run.metrics(), own, self.asked.tolerance)

    def _resolve(self, phase: Phase, more: Mapping[str, Any]) -> Resolved[TrainSettings]:
        asked, declared = self.asked, self.pipeline.settings.declarations()
        kinds = (Kind.RECIPE, Kind.INPUT)
        names = {name for name, declaration in declared.items() if declaration.kind in kinds}
        names = (names | {"batch_size", "grad_accum", *_REUSED_FREE}) - {*_NEVER_RECORDED}
        values = {name: phase.settings[name] for name in names if name in phase.settings}
        values |= {name: place for name in _MOVABLE if (place := self._moved_to(phase, name))}
        if factory := phase.settings.get("model_factory"):
            if not asked.model_factory:
                raise InputError(
                    "This run is of a model of your own, whose code runs only if you name it now.",
                    f"Add --model-factory. It was trained with {factory!r}.",
                )
            values["model_factory"] = asked.model_factory
            if values.get("model") == factory:  # there was no other model
                del values["model"]
        values |= {
            **self._rewards(phase),
            **self._for_early_stopping(phase),
            **self._arithmetic(phase),
            "out": str(self.folder.path),
            "memory_limit": asked.memory_limit,
            "trust_remote_code": asked.trust_remote_code,
            "log_format": asked.log_format,
            "export": "none",
            "report_samples": False,
            "restarts": 0,
            "keep_checkpoints": 1,
            "keep_segments": 1,
            **more,
        }
        return resolve_recorded(self.run.manifest.pipeline, self.pipeline.settings, values)

    def _rewards(self, phase: Phase) -> dict[str, Any]:
        """The phase's rewards, with each of the user's own as it is named now."""
        if "reward" not in phase.settings:
            return {}
        recorded = phase.settings["reward"]
        built_in = [spec for spec in recorded if not names_code(spec)]
        rewards = matching_rewards(recorded, [*built_in, *(self.asked.reward or ())])
        if None in rewards:
            refuse_unnamed_rewards(phase.settings)
        return {"reward": rewards}

    def _deciding_metric(self, phase: Phase) -> str | None:
        """The metric that chose the result, if one did. Other metrics change no weights."""
        is_needed = phase.settings.get("patience") or self.run.manifest.settings.get("patience")
        return next(iter(phase.settings.get("metric") or ()), None) if is_needed else None

    def _for_early_stopping(self, phase: Phase) -> dict[str, Any]:
        if not (metric := self._deciding_metric(phase)):
            return {}
        named = self.asked.metric if names_code(metric) else [metric]
        if not named:
            raise InputError(
                "A metric of your own chose this run's result, and its code runs only if you name "
                "it now.",
                f"Add --metric. It was {metric!r}.",
            )
        return {"metric": named[:1], "max_new_tokens": phase.settings.get("max_new_tokens")}

    def _moved_to(self, phase: Phase, name: str) -> Sources | None:
        """Where a phase's input is now, or None if it has not moved.

        An earlier recipe that read other content keeps its own file.
        """
        run, own = self.run.manifest, phase.settings.get(name)
        given: Sources | None = getattr(self.asked, name)
        if given and isinstance(own, list) and len(paths := paths_of(given)) == len(own):
            given = with_paths(own, paths)  # each source keeps its fields and its weight
        if own == run.settings.get(name):
            return given
        if not isinstance(own, str) or phase.inputs.get(name, "") != run.inputs.get(name):
            return None
        return given or (None if is_url(own) or os.path.exists(own) else run.settings.get(name))

    def _arithmetic(self, phase: Phase) -> dict[str, Any]:
        """The arithmetic to reuse: all of it, or across hardware what decides the dropout masks."""
        recorded, device = dict(phase.arithmetic), self.asked.device
        if device not in ("auto", recorded["device"]):
            return {"device": device}
        if self.asked.tolerance is None:
            return recorded
        if recorded["device"] == "cuda":
            return {"device": device}
        return {name: recorded[name] for name in _DECIDE_DROPOUT if name in recorded}

    def _starting_point(self, phase: Phase, saved: int | None) -> dict[str, Any]:
        origin = phase.origin
        if origin is None or (saved is not None and saved > phase.recipe_began):
            return {"resume": saved is not None}
        if origin.is_own:
            path = self.folder.checkpoints.path(phase.recipe_began)
        else:
            path = find_origin(origin, self.run.folder.path, self.asked.checkpoint)
        return {
            "resume": str(path),
            "reset_optimizer": origin.reset_optimizer,
            "reset_step": origin.recorded["reset_step"],
        }


class _MismatchWatch:
    """Tells whether the metrics differ. It is called between layers, so it seldom reads them."""

    def __init__(self, replay: Replay) -> None:
        self.has_mismatch = False
        self._replay = replay
        self._next_look = 0.0

    def __call__(self) -> bool:
        if not self.has_mismatch and (started := time.monotonic()) > self._next_look:
            self.has_mismatch = self._replay.compare().differences is not None
            self._next_look = started + max(0.5, 100 * (time.monotonic() - started))
        return self.has_mismatch


def require_known_flags(asked: ReproduceSettings, schema: type[TrainSettings]) -> None:
    for name in (*_MOVABLE, "model_factory", "metric", "reward"):
        if getattr(asked, name) and name not in schema.declarations():
            raise InputError(f"{flag(name)} is not an input of this run's pipeline.")


def log_interval_for(logged: Iterator[Mapping[str, Any]], run: Record) -> int:
    """A --log-interval that logs all of those steps, whatever the interval was at the time."""
    final = run.manifest.step if run.weights_sha256 else None
    interval = 0
    for line in logged:
        if line["step"] != final and "epoch_loss" not in line:  # those are always logged
            interval = math.gcd(interval, line["step"])
    return interval or max(1, run.manifest.step)


@contextmanager
def replay_folder(run: Record, asked: ReproduceSettings, stop: StopRequest) -> Iterator[RunFolder]:
    """Yield the folder to replay in: --out, where a stopped replay resumes, or a temporary one."""
    if asked.out is None:
        stop.how_to_continue = "To be able to continue a replay, give it an --out."
        with (
            volumes.scratch_folder(roomy=True) as path,
            stop.at_once(lambda _: shutil.rmtree(path, ignore_errors=True)),
        ):
            yield RunFolder(path)
        return
    folder = RunFolder(Path(asked.out))
    volumes.require_writable(folder.path)
    folder.refuse_escaping_links()
    marker = read_if_valid(folder.replay_marker, dict)
    if folder.path.resolve() == run.folder.path.resolve() or run_that_owns(folder.path):
        raise InputError(f"--out {folder.path} belongs to a run.", "Choose another --out.")
    if (taken := folder.occupied_names()) and not marker:
        raise InputError(
            f"{folder.path} holds {', '.join(taken)}, which no replay wrote.",
            "Choose another --out.",
        )
    purpose = files.sha256_json(
        [run.manifest.as_json(), asked.steps, asked.tolerance, asked.device]
    )
    folder.claim()
    try:
        # A replay that has been judged is never reused: every check must train again.
        if marker != {"of": purpose, "is_judged": False}:
            folder.clear(folder.read_manifest())
            files.write_json(folder.replay_marker, {"of": purpose, "is_judged": False})
    finally:
        folder.lock.release()  # each phase takes it
    with folder.lock.watching():
        yield folder
        files.write_json(folder.replay_marker, {"of": purpose, "is_judged": True})
