"""One attempt at a run: rank 0 decides, and every rank trains as it has decided."""

import dataclasses
import logging
import math
import os
from dataclasses import dataclass
from typing import TYPE_CHECKING

from trainer.distributed.group import ProcessGroup
from trainer.engine.task import Task
from trainer.errors import InputError
from trainer.host.portable import is_pinned
from trainer.host.signals import StopRequest
from trainer.launch.decision import Decision, asking_for_a_smaller_plan, decide
from trainer.launch.expected_weights import require_weights
from trainer.launch.found import FoundRun
from trainer.launch.inputs import Expected, OpenRun, open_run
from trainer.launch.setting_warnings import warn_of_unscored_metrics
from trainer.launch.side_inputs import make_task
from trainer.launch.stored_run import mirroring
from trainer.launch.timing import fit_to_budget, time_real_steps
from trainer.pipelines.pipeline import Pipeline
from trainer.progress import Display
from trainer.reporting.summaries import warn_of_a_bad_outcome
from trainer.runs.comparison import changed_side_inputs
from trainer.runs.folder import RunFolder
from trainer.runs.manifest import Manifest
from trainer.runs.stored.reading import fetch_weights
from trainer.settings.declare import Kind
from trainer.settings.layers import Resolved
from trainer.settings.training import TrainSettings
from trainer.settings.urls import is_url
from trainer.storage import volumes

if TYPE_CHECKING:
    from trainer.planning.arithmetic import Choice
    from trainer.planning.timed_steps import Measurement

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Attempt:
    """One try at a run, by one rank. `with_restarts` makes another after a failure."""

    pipeline: Pipeline
    folder: RunFolder
    group: ProcessGroup
    stop: StopRequest
    display: Display
    expected: Expected | None = None

    def run_on_rank_zero(
        self, given: Resolved[TrainSettings], found: FoundRun, ceiling: int | None
    ) -> None:
        """Read the inputs, decide, train and export. Until it trains, --out is left as it is."""
        if not is_url(given.settings.out):
            self._run(given, found, ceiling)
            return
        with mirroring(given.settings, self.stop) as mirror:
            try:
                found = FoundRun.read(self.folder, lock=True)
                found = dataclasses.replace(found, has_lock_file=mirror.has_lock_file)
                self._run(given, found, ceiling)
            finally:
                self.folder.lock.release()

    def _run(self, given: Resolved[TrainSettings], found: FoundRun, ceiling: int | None) -> None:
        group, folder, stop = self.group, self.folder, self.stop
        stop.last_step = (self.expected and self.expected.last_step) or math.inf
        with open_run(self.pipeline, given, found, group, self.display, self.expected) as opened:
            run = fit_to_budget(opened, ceiling, stop.run_began, self._time_on_all_ranks)
            if run.start.is_finished:
                log.info("This run has finished already: its model is in %s.", folder.model)
                assert run.start.manifest
                if run.start.manifest.has_stopped_early:
                    log.info("It stopped early. To go on, pass --extend and a larger --patience.")
                elif not (self.expected or run.task.steps_per_segment):
                    log.info(
                        "To train it further, pass --extend and a --max-steps above %d.",
                        run.task.steps,
                    )
                warn_of_unscored_metrics(run.task.settings, run.start.manifest)
                warn_of_a_bad_outcome(run.start.manifest)
                group.broadcast(None)
            else:
                decision = decide(run, ceiling)
                stop.step = run.start.step
                if self.expected is None:
                    folder.lock.require()
                    folder.replay_marker.unlink(missing_ok=True)
                self._train(run.task, group.broadcast(decision), found.manifest)
            if run.export:
                run.export.write(folder, stop, self.display)
        if given.settings.expect_sha256:
            require_weights(folder, given.settings.expect_sha256)

    def run_on_other_rank(self, own: Resolved[TrainSettings]) -> None:
        """Read the inputs after rank 0, so that each is downloaded and prepared once, and train."""
        decision: Decision | None = self.group.broadcast(None)
        if decision is None:
            return
        from trainer.host import devices

        if self.group.rank >= self.group.local_size:
            decision = _with_own_parent(decision)
        _require_same_command(own.settings, decision)
        devices.take_device(decision.context.device, self.group.local_rank)
        # A node may keep its copy of the inputs elsewhere.
        values = own.settings.as_dict()
        inputs = {
            name: values[name]
            for name, declared in own.settings.declarations().items()
            if declared.kind is Kind.INPUT and own.is_given(name)
        }
        settings = dataclasses.replace(decision.resolved.settings, **inputs)
        out = self.folder.path if os.access(self.folder.path, os.W_OK) else None
        with volumes.cache_folder(out) as cache:
            task = make_task(
                self.pipeline,
                dataclasses.replace(decision.resolved, settings=settings),
                dataclasses.replace(decision.context, cache=cache),
            )
            _require_same_inputs(task, decision)
            while seconds := decision.seconds_to_time:
                time_real_steps(task, decision.choice, self.group, self.display, seconds)
                decision = self.group.broadcast(decision)
                task.resize(decision.settings)
            self._train(task, decision, None)

    def _time_on_all_ranks(self, run: OpenRun, choice: "Choice", seconds: float) -> "Measurement":
        """Have the other ranks time steps together with this one, for --time-budget."""
        self.group.broadcast(dataclasses.replace(Decision.of(run, choice), seconds_to_time=seconds))
        return time_real_steps(run.task, choice, self.group, self.display, seconds)

    def _train(self, task: Task, decision: Decision, found: Manifest | None) -> None:
        from trainer.launch.session import Session

        choice, name = decision.choice, self.pipeline.name
        task.settings = decision.settings
        task.summary = {**task.summary, "memory": choice.description}
        session = Session(
            name, task, choice.arithmetic, self.folder, self.stop, self.display, self.group
        )
        with asking_for_a_smaller_plan(choice):
            session.train(decision.start, found)


def _with_own_parent(decision: Decision) -> Decision:
    """The decision with this node's copy of a checkpoint that node 0 has from a store."""
    parent, url = decision.context.parent, decision.parent_url
    if not (parent and url):
        return decision
    own = dataclasses.replace(parent, path=fetch_weights(url), hashed={})
    return dataclasses.replace(decision, context=dataclasses.replace(decision.context, parent=own))


def _require_same_command(own: TrainSettings, decision: Decision) -> None:
    for name, value in own.recipe(own.as_dict()).items():
        if value != (theirs := decision.given_recipe.get(name)):
            raise _differs(f"{name} is {value} here, and {theirs} on node 0")
    if decision.settings.portable != is_pinned():
        raise _differs(f"portable is {decision.settings.portable} on node 0, and not here")
    parent = decision.context.parent
    if parent and not parent.path.is_dir():
        raise _differs(f"--resume needs {parent.path}, which is not here")


def _require_same_inputs(task: Task, decision: Decision) -> None:
    names = ("data", "val_data", "data_weights", "tokenizer", "model", "adapter", "model_factory")
    for name in (*names, "reward"):
        if task.inputs.get(name) != decision.inputs.get(name):
            raise _differs(f"the {name} has other content than on node 0")
    for name in changed_side_inputs(decision.inputs, task.inputs):
        raise _differs(f"{name} has other content than on node 0")
    if task.weights.fast_paths != decision.fast_paths:  # the ranks would wait for each other
        raise _differs("the model allows other fast paths than on node 0")


def _differs(what: str) -> InputError:
    return InputError(f"{what}.", "Give every node the same command and files.")
