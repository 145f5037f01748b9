"""One rank's part of a run: from a task and a starting point to a finish, stop or failure."""

import dataclasses
import logging
import time
from contextlib import suppress
from typing import Any

from trainer.distributed.group import ProcessGroup
from trainer.engine.arithmetic import Arithmetic
from trainer.engine.compiling import naming_compile_failures
from trainer.engine.learner import Learner
from trainer.engine.loop import Loop
from trainer.engine.recorder import Recorder
from trainer.engine.reference import Reference
from trainer.engine.samples import Samples
from trainer.engine.task import Task
from trainer.engine.validation_answers import ValidationAnswers
from trainer.errors import MemoryShortError, Stopped, TrainerError, first_line
from trainer.host import devices, environment, monitor
from trainer.host.faults import explain_fault
from trainer.host.memory import MemoryGuard
from trainer.host.signals import TIME_LIMIT, StopRequest
from trainer.launch.card_facts import card_facts
from trainer.progress import Display
from trainer.reporting.summaries import show_end, show_start
from trainer.runs.checkpoints import Progress
from trainer.runs.folder import RunFolder
from trainer.runs.manifest import Manifest, recipe_checks
from trainer.runs.start import Start
from trainer.storage.unchanged import unchanged

# Under --max-time, training gets this long even if start-up used the time, so that reruns advance.
_LEAST_TRAINING_SECONDS = 5.0

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Session:
    """Builds and restores the model, claims --out, runs the loop, and records how it ended."""

    pipeline: str
    task: Task
    arithmetic: Arithmetic
    folder: RunFolder
    stop: StopRequest
    display: Display
    group: ProcessGroup

    def train(self, start: Start, found: Manifest | None) -> None:
        """Train from `start`. `found` is the manifest that was there when that was decided."""
        saved = start.checkpoint.files if start.checkpoint and self.group.is_rank_zero else ()
        with unchanged([*self.task.weights.hashed_files, *saved]):
            learner, manifest = self._new_learner(), self._manifest()
            store, computing = self.folder.reference, self._computing(manifest)
            reference = Reference(self.task, learner, store, computing)
            if start.checkpoint:
                if self.task.reference_key and self.group.is_rank_zero:
                    self._claim(found)
                    self._start_the_clock()
                reference.fill(start.step, self.display)  # while it has its first weights
                self._restore(learner, start)
        manifest.card = card_facts(self.task, start)
        recorder = Recorder(self.folder, start, manifest, self.task.settings.declarations())
        samples = Samples(self.task, learner, recorder.reporter, self.stop.run_began)
        answers = ValidationAnswers(self.task, learner, self.group, recorder.reporter, self.display)
        loop = Loop(self.task, learner, recorder, samples, answers, self.stop, self.display)

        def run(progress: Progress) -> None:
            if not start.checkpoint:
                reference.fill(0, self.display)
            loop.run(progress)

        if not self.group.is_rank_zero:
            learner.state.on_rank_zero(lambda: None)
            run(self.group.broadcast(Progress()))
            return
        recorder.recall(self.task.steps)  # long work, while a stop still takes effect at once
        with self.stop.when_checked(), monitor.sampling(devices.gpu_id(self.arithmetic.device)):
            progress = self.group.broadcast(self._begin(recorder, learner, found))
            show_start(self.display, self.folder, recorder.manifest)
            recorder.trackers.start(self.task.settings.trackers)
            self._start_the_clock()
            try:
                run(progress)
            except Stopped as stopped:
                recorder.stopped(str(stopped))
                has_advanced = reference.has_advanced or recorder.manifest.step != start.step
                if str(stopped) == TIME_LIMIT and not has_advanced:
                    log.warning("No step ended within --max-time. Raise it, or reruns stay here.")
                raise
            except Exception as error:
                recorder.failed(first_line(explain_fault(error) or error))
                raise
            finally:
                self.stop.deadline = None
                seconds = time.monotonic() - self.stop.run_began
                has_finished = recorder.manifest.status == "finished"
                recorder.trackers.close(lambda: bool(self.stop.received) or not has_finished)
                if recorder.manifest.status in ("finished", "stopped"):
                    show_end(self.display, self.folder, recorder.manifest, seconds)
        self.stop.lift_limits()
        samples.show_last(recorder.manifest, self.display, self.stop)

    def _begin(self, recorder: Recorder, learner: Learner, found: Manifest | None) -> Progress:
        """Claim --out and bring it to the starting step. This is the first write to the run."""
        self._claim(found)
        if self.task.settings.overwrite:
            self.folder.clear(found)
            self.stop.how_to_continue = "To continue, give the command without --overwrite."
        computing = self._computing(recorder.manifest)
        begun = []
        learner.state.on_rank_zero(
            lambda: begun.append(
                recorder.begin(computing, self.task.steps, learner.state.save_checkpoint)
            )
        )
        self.group.on_abort = lambda ending: recorder.cut_short(
            ending.message.partition("\n")[0], is_failure=ending.kind != "stopped"
        )
        return begun[0]

    def _computing(self, manifest: Manifest) -> dict[str, Any]:
        """The arithmetic, and all else about this launch that can change rounding."""
        return self.arithmetic.as_dict() | environment.what_decides_rounding(
            manifest.environment, self.task.weights.libraries, portable=self.arithmetic.portable
        )

    def _new_learner(self) -> Learner:
        is_on_cpu = self.arithmetic.device == "cpu"
        guard = MemoryGuard(self.task.settings.memory_limit if is_on_cpu else None)

        def check() -> None:
            if self.group.is_rank_zero:
                self.stop.check()
                guard.check()
                return
            with suppress(MemoryShortError):  # the guard still frees memory, and rank 0 saves
                guard.check()

        with naming_compile_failures(compiles=self.arithmetic.compile):
            return Learner(self.task, self.arithmetic, self.group, check)

    def _restore(self, learner: Learner, start: Start) -> None:
        assert start.checkpoint
        with_optimizer = not (start.origin and start.origin["reset_optimizer"])
        saved_by = start.checkpoint.manifest.settings["optimizer"]
        if with_optimizer and saved_by != self.task.settings.optimizer:
            log.warning("The checkpoint's optimizer is %s: its state is dropped.", saved_by)
            with_optimizer = False
        learner.state.load(start.checkpoint.path, with_optimizer=with_optimizer)

    def _manifest(self) -> Manifest:
        settings, gpu = self.task.settings, devices.gpu_name(self.arithmetic.device)
        return Manifest(
            pipeline=self.pipeline,
            settings=settings.as_dict(),
            inputs=dict(self.task.inputs),
            environment=environment.describe(
                gpu,
                devices.cpu_kernels(),
                self.arithmetic.threads,
                self.group.size,
                self.task.weights.libraries,
            ),
            recipe_checks=recipe_checks(settings.recipe(settings.as_dict())),
            steps=self.task.steps,
            epochs_offset=self.task.epochs_offset,
            summary=dict(self.task.summary),
        )

    def _claim(self, found: Manifest | None) -> None:
        """Lock --out, and refuse it if another run has changed it since it was read."""
        was_locked = self.folder.lock.is_held
        self.folder.claim()
        if not was_locked and self.folder.read_manifest() != found:
            raise TrainerError(
                f"Another run wrote to {self.folder.path} while this one was starting.",
                "Run the command again.",
            )

    def _start_the_clock(self) -> None:
        """Set the deadline of --max-time."""
        if limit := self.task.settings.max_time:
            earliest = time.monotonic() + min(limit, _LEAST_TRAINING_SECONDS)
            self.stop.deadline = max(self.stop.launched + limit, earliest)
