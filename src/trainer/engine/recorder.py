"""Everything that a live run writes to its folder, in an order that survives a kill anywhere."""

import dataclasses
import logging
import threading
import time
import uuid
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from trainer.engine.early_stopping import Standing, best_standing
from trainer.engine.saver import Saver, SaveState
from trainer.host.environment import software_of
from trainer.host.memory import peak_memory
from trainer.reporting.card import model_card
from trainer.reporting.collapse import collapse_of
from trainer.reporting.outcome import has_same_validation, judge, warning_of
from trainer.reporting.reporter import Reporter
from trainer.reporting.rewards import STEPS_BEFORE_WARNING, judge_rewards, lack_of_signal
from trainer.reporting.scores import metrics_of
from trainer.reporting.trackers import Trackers
from trainer.runs import kept
from trainer.runs.checkpoints import Progress
from trainer.runs.folder import CARD, RunFolder, is_step
from trainer.runs.journal import DIED
from trainer.runs.manifest import Manifest
from trainer.runs.results import BEST_RECORD, copy_best, describe_model, weights_sha256
from trainer.runs.schemas import UNRECORDED_ARITHMETIC
from trainer.runs.start import Start
from trainer.settings.declare import Declaration
from trainer.storage import files

_SECONDS_BETWEEN_MANIFESTS = 1.0

Write = Callable[[Path], None]  # puts files in an empty folder

log = logging.getLogger(__name__)


class Recorder:
    """Writes the manifest, metrics, events, checkpoints and models. Only rank 0's is used."""

    def __init__(
        self, folder: RunFolder, start: Start, fresh: Manifest, declared: Mapping[str, Declaration]
    ) -> None:
        """Add the run's history to `fresh`, the manifest of the command given now."""
        self._folder = folder
        self._start = start
        self._saved: Progress | None = None
        self._manifest_written = 0.0
        self._has_collapsed = False
        self._steps_to_warn_after = STEPS_BEFORE_WARNING
        self._writing = threading.Lock()
        self._declared = declared
        self.manifest = fresh
        self.reporter = Reporter(folder, fresh, declared)
        self.trackers = Trackers(folder)
        self.saver = Saver(folder.checkpoints)
        earlier = start.manifest
        has_finished = (
            earlier
            and not start.origin
            and (earlier.step == fresh.steps or earlier.has_stopped_early)
        )
        # The result of a finished run whose model/ is missing or damaged, and is written again.
        self._lost_result = earlier.result if earlier and has_finished else None
        fresh.run_id = earlier.run_id if earlier else uuid.uuid4().hex
        fresh.step = start.step
        fresh.checkpoint_step = start.step if start.checkpoint else None
        fresh.origins = [*(earlier.origins if earlier else []), *filter(None, [start.origin])]
        if fresh.origins:
            fresh.inputs["resume"] = fresh.origins[-1]["sha256"]

    def recall(self, steps: int) -> None:
        """Read what the run has logged so far. Writes nothing."""
        if self._start.manifest:
            self.reporter.recall(self._starting_progress(steps).last_logged_step)

    def begin(self, arithmetic: dict[str, Any], steps: int, save_state: SaveState) -> Progress:
        """Rewind the folder to the starting step, and return the progress at that step.

        Whatever came after it will be done again.
        """
        folder, start = self._folder, self._start
        progress = self._starting_progress(steps)
        changes = self._note_arithmetic(arithmetic)
        if self._lost_result:  # its exports stay, since the same weights are expected
            folder.set_aside_changed_model(self._lost_result)
        else:
            folder.remove_model(start.manifest)
        if start.origin:
            if folder.best_record().get("step", 0) > start.step:
                kept.set_aside(folder.path, [folder.best], "it is of a later step")
            folder.segments.set_aside_after(start.step)
            # Saved here at once, so that --resume PATH is applied once and is not needed again.
            keep = folder.checkpoints.is_kept(start.step)
            self.saver.save(progress, self.manifest, save_state, keep=keep)
        self._write_manifest()
        folder.checkpoints.make_newest(progress.step)
        last_logged = progress.last_logged_step
        folder.metrics.keep_only(lambda line: is_step(line) and line["step"] <= last_logged)
        folder.events.keep_only(lambda _: True)
        folder.record_event("resume" if start.manifest else "start", progress.step, self._reason())
        if changes:
            log.warning(
                "Computing differently from here on, which may change rounding: %s.", changes
            )
            folder.record_event("arithmetic", progress.step, changes)
        self.reporter.begin(last_logged)
        self._saved = dataclasses.replace(progress)
        return progress

    def log(
        self, progress: Progress, rate: float | None, extra: Mapping[str, float | None]
    ) -> dict[str, Any]:
        """Append a step's line to metrics.jsonl, and return it."""
        line = {
            "step": progress.step,
            "loss": progress.loss,
            "learning_rate": progress.learning_rate,
            "grad_norm": progress.grad_norm,
            "tokens": progress.tokens,
            "tokens_per_second": rate,
            "val_loss": None,
            **extra,
        }
        self._folder.metrics.append(line)
        self.reporter.logged(line)
        is_running = progress.step < (self.manifest.steps or 0)  # the end has its own warning
        collapse = collapse_of(progress, progress.scores)
        if collapse and is_running and not self._has_collapsed:
            log.warning("%s", warning_of(collapse))
            self._has_collapsed = True
        self.trackers.check()
        self.manifest.step = progress.step
        if time.monotonic() - self._manifest_written > _SECONDS_BETWEEN_MANIFESTS:
            self._write_manifest()
        return line

    def warn_of_no_signal(self, progress: Progress) -> None:
        """Warn after some steps in a row that taught nothing, and again after ten times as many."""
        is_running = progress.step < (self.manifest.steps or 0)  # the end has its own warning
        if progress.steps_without_signal >= self._steps_to_warn_after and is_running:
            log.warning("%s", warning_of(lack_of_signal(progress, self.manifest.settings)))
            self._steps_to_warn_after = 10 * progress.steps_without_signal

    def offer_best(
        self, progress: Progress, standing: Standing, validation_key: str, save_model: Write
    ) -> None:
        """Save the model as best/, unless that holds one as good on the same validation data."""
        best = self._folder.best_record()
        is_comparable = best.get("validation_key") == validation_key
        if is_comparable and not standing.beats(_standing_of(best)):
            return
        if best and not is_comparable:
            kept.set_aside(self._folder.path, [self._folder.best], "it was scored in another way")
        with files.writing_folder(self._folder.best) as folder:
            save_model(folder)
            record = {
                "step": progress.step,
                "val_loss": standing.loss,
                **({"metrics": progress.scores} if progress.scores else {}),
                "validation_key": validation_key,
                **describe_model(folder, BEST_RECORD),
            }
            files.write_json(folder / BEST_RECORD, record)
            kept.rescue_foreign_files(self._folder.path, self._folder.best, best.get("files"))

    def save_segment(self, number: int, progress: Progress, save_model: Write) -> None:
        facts = {name: getattr(progress, name) for name in ("step", "val_loss", "probe_loss")}
        self._folder.segments.save(number, facts, save_model)
        self._folder.segments.prune(self.manifest.settings["keep_segments"])

    def note(self, event: str, step: int, reason: str) -> None:
        self._folder.record_event(event, step, reason)

    def save(
        self,
        progress: Progress,
        save_state: SaveState,
        *,
        keep: bool = False,
        may_defer: bool = False,
    ) -> None:
        """Save a checkpoint and prune older ones, unless nothing has changed since the last.

        If it `may_defer`, that may end in the background. The next save waits for it.
        """
        self.saver.settle(wait=True)
        if progress == self._saved or progress.step == 0:
            return
        self._folder.metrics.sync()  # a checkpoint vouches for the lines up to its step
        self.manifest.step, saved = progress.step, dataclasses.replace(progress)

        def note_and_prune() -> None:
            self.manifest.checkpoint_step = saved.step
            self._write_manifest()
            if not saved.bad_steps:  # or the last good checkpoint could be pruned
                self._folder.checkpoints.prune(self.manifest.settings["keep_checkpoints"])
            self._saved = saved

        self.saver.save(
            progress, self.manifest, save_state, note_and_prune, keep=keep, may_defer=may_defer
        )
        self.reporter.renew()

    def finish(self, progress: Progress, save_model: Write) -> None:
        """Write model/ with its model card, and mark the run as finished."""
        best = self._folder.best_record()
        val_loss, scores = progress.val_loss, progress.scores
        if self.manifest.settings.get("patience"):
            save_model = partial(copy_best, self._folder.best)
            val_loss, scores = best.get("val_loss"), best.get("metrics", {})
            seen = best_standing(progress)
            if best and seen and seen.beats(_standing_of(best)):
                log.warning(
                    "The best model was removed from %s during the run, so the result is the best "
                    "since then, of step %s. --overwrite trains the run again.",
                    *(self._folder.best, f"{best['step']:,}"),
                )
        has_stopped_early = progress.step < (self.manifest.steps or 0)
        with files.writing_folder(self._folder.model) as folder:
            save_model(folder)
            names = sorted(file.name for file in folder.iterdir())
            result = {
                "weights_sha256": weights_sha256(folder, names),
                "val_loss": val_loss,
                "peak_memory_bytes": peak_memory(),
                "loss": progress.loss,
                "tokens": progress.tokens,
                "initial_val_loss": progress.initial_val_loss,
                "best_step": best.get("step"),
                "best_val_loss": best.get("val_loss"),
                "files": names,
                "stopped_early": has_stopped_early,
            }
            if scores:
                result["metrics"] = metrics_of(scores, progress.initial_scores, best)
            if progress.probe_loss is not None:
                probes = ("probe_loss", "initial_probe_loss")
                result |= {name: getattr(progress, name) for name in probes}
            history = self.reporter.history
            if self.manifest.has_rewards:
                outcome = judge_rewards(progress, result, self.manifest.settings)
            else:
                outcome = judge(self.manifest, result, history, progress.first_loss)
            result["outcome"] = collapse_of(progress, scores) or outcome
            card = model_card(dataclasses.replace(self.manifest, result=result), self._declared)
            (folder / CARD).write_text(card, encoding="utf-8", errors="replace")
            result["card_sha256"] = files.sha256_file(folder / CARD)
        if self._lost_result:
            self._compare_with_lost(result, self._lost_result)
        self.manifest.status, self.manifest.result = "finished", result
        reason = "--patience ran out" if has_stopped_early else "reached the last step"
        self._folder.record_event("finish", progress.step, reason)
        self.reporter.renew()
        self._write_manifest()  # last, since nothing is written to a run that has finished

    def stopped(self, reason: str) -> None:
        self._end(reason, is_failure=False)

    def cut_short(self, reason: str, *, is_failure: bool) -> None:
        """Record the run's end from another thread, as this process is about to exit."""
        if self.manifest.status == "running":
            with suppress(OSError):
                self._end(reason, is_failure=is_failure)

    def failed(self, reason: str) -> None:
        with suppress(Exception):
            self.saver.settle(wait=True)
        self.manifest.status, self.manifest.result = "failed", None
        # The cause may be a full disk, and must not be hidden by a second failure here.
        with suppress(OSError):
            files.remove_folder(self._folder.model)
            self._end(reason, is_failure=True)

    def _compare_with_lost(self, result: dict[str, Any], lost: Mapping[str, Any]) -> None:
        """Keep the exports of a model that was written again, if its weights are the same."""
        exports = lost.get("exports", {})
        if result["weights_sha256"] == lost["weights_sha256"]:
            result |= {"exports": exports} if exports else {}
            return
        log.warning("The weights are not bit for bit those that the run first finished with.")
        paths = [self._folder.path / Path(listed["name"]).name for listed in exports.values()]
        kept.set_aside(self._folder.path, [*filter(Path.is_file, paths)], "the weights changed")

    def _end(self, reason: str, *, is_failure: bool) -> None:
        self.manifest.status = "failed" if is_failure else "stopped"
        self._write_manifest()
        self.note("failure" if is_failure else "stop", self.manifest.step, reason)
        self.reporter.renew()

    def _starting_progress(self, steps: int) -> Progress:
        start = self._start
        if start.checkpoint is None or start.step == 0:
            return Progress()
        progress = dataclasses.replace(start.checkpoint.progress)
        if start.origin:
            progress.bad_steps, progress.rollout = 0, None
            if not has_same_validation(start.origin, self.manifest):
                progress.initial_val_loss = progress.initial_probe_loss = None
                progress.initial_scores = {}
            progress.scores, progress.evaluations_without_gain = {}, 0
            progress.best_score = progress.best_loss = None
            progress.val_loss = progress.probe_loss = None
            # With no step left to take, the result still needs a loss on the data given now.
            progress.is_reported &= progress.step != steps
        return progress

    def _note_arithmetic(self, arithmetic: dict[str, Any]) -> str:
        """Add this launch's arithmetic to the history. Returns what differs from before."""
        step, earlier = self._start.step, self._start.manifest
        history = (
            [entry for entry in earlier.arithmetic if entry["from_step"] < step] if earlier else []
        )
        if earlier and history:  # an older run has some versions only in its environment
            versions = software_of(earlier.environment, arithmetic)
            history[-1] = versions | UNRECORDED_ARITHMETIC | history[-1]
        changes = [
            f"{name} {history[-1].get(name)} to {value}"
            for name, value in arithmetic.items()
            if history and history[-1].get(name, value) != value  # an older run lacks newer keys
        ]
        if changes or not history:
            history.append({"from_step": step, **arithmetic})
        self.manifest.arithmetic = history
        return ", ".join(changes)

    def _reason(self) -> str:
        """The reason to record with the start or resume event."""
        if self._start.origin:
            origin = self._start.origin
            return "; ".join(
                [f"from step {origin['step']} of {origin['path']}", *self._start.changes]
            )
        if self._start.manifest is None:
            return "a new run"
        status = self._start.manifest.status
        if self._start.manifest.inputs["data"] != self.manifest.inputs["data"]:
            return "the data has grown"
        return DIED if status == "running" else f"the run had {status}"

    def _write_manifest(self) -> None:
        with self._writing:
            self._folder.write_manifest(self.manifest)
        self._manifest_written = time.monotonic()


def _standing_of(best: Mapping[str, Any]) -> Standing:
    """The standing in the record of best/."""
    return Standing(next(iter(best.get("metrics", {}).values()), None), best["val_loss"])
