"""Start, resume or refuse: what a command means, given what --out holds. Nothing here writes."""

import logging
import os
from collections.abc import Collection, Mapping
from typing import Any

from trainer.errors import InputError, LastingError
from trainer.launch.folders import origin_path, start_folder
from trainer.launch.found import FoundRun
from trainer.runs.checkpoints import Checkpoint
from trainer.runs.comparison import changed_side_inputs
from trainer.runs.folder import find_checkpoint
from trainer.runs.manifest import DESCRIPTIONS, SIDE_INPUTS, Manifest
from trainer.runs.results import model_problem, snapshot_problem
from trainer.runs.start import Start
from trainer.runs.stored.download import Need
from trainer.runs.stored.reading import fetch_saved
from trainer.settings.training import EFFECTIVE_BATCH, TrainSettings
from trainer.settings.urls import is_url

_NOT_COMPARED = ("revision", "bos", "base_class", *DESCRIPTIONS)  # their hashes are
_INPUT_NAMES = {
    "data": "the training data",
    "val_data": "the validation data",
    "reward": "the list of rewards, or the file of one,",
}
_SAVED_WITH_THE_RUN = ("model/", "adapter/", "tokenizer/")  # how those side inputs are named

log = logging.getLogger(__name__)


class ResumeRules:
    """Decides whether a command starts a run, resumes one or conflicts with one.

    It works in two parts. The constructor finds the checkpoint of --resume PATH, which gives the
    model's shape. Only then is the recipe complete, for `check_settings` and `decide` to compare.
    """

    def __init__(self, found: FoundRun, pipeline: str, settings: TrainSettings) -> None:
        self._folder = folder = found.folder
        self._pipeline = pipeline
        place = settings.resume if isinstance(settings.resume, str) else None
        self._path = start_folder(place, settings) if place else None
        self._is_path_in_out = self._path is not None and self._path.is_relative_to(
            folder.path.resolve()
        )
        self._url = place if is_url(place) and not self._is_path_in_out else None
        if self._is_path_in_out and settings.overwrite:
            raise InputError(
                f"--overwrite would delete {settings.resume_flag} {settings.resume}.",
                "Choose another --out.",
            )
        found.report()
        self._check_folder(found, overwrite=settings.overwrite)
        self._manifest = None if settings.overwrite else found.manifest
        if settings.resume is True and self._manifest is None:
            raise InputError(
                f"--resume: {folder.path} holds no run to continue.",
                "Check --out, or leave --resume off to start one.",
            )
        self._own = self._newest_own_checkpoint()
        self._origin = self._describe_origin(settings)
        self._source = None if self._is_applied() or not self._path else self._open_source()

    @property
    def parent(self) -> Checkpoint | None:
        """The checkpoint that gives the model's shape and tokenizer, where settings do not."""
        return self._source or (self._own if self._manifest and self._manifest.origins else None)

    @property
    def settings_before(self) -> Mapping[str, Any]:
        """The settings of the run in --out that is resumed, as its last launch settled them."""
        return self._manifest.settings if self._manifest else {}

    @property
    def source(self) -> Checkpoint | None:
        """The checkpoint of a --resume PATH that has yet to be applied."""
        return self._source

    @property
    def run_before(self) -> Manifest | None:
        """The run being resumed: the one in --out, or else that of --resume PATH."""
        return self._manifest or (self._source.manifest if self._source else None)

    @property
    def inputs_before(self) -> Mapping[str, Any]:
        """The recorded inputs of the run being resumed. Empty if --reset-step starts it anew."""
        if self._source and self._origin["reset_step"]:
            return {}
        return self.run_before.inputs if self.run_before else {}

    def check_settings(self, settings: TrainSettings, from_data: Collection[str]) -> None:
        """Refuse another recipe before time goes into reading the data, which settles some."""
        if not self._is_path_in_out:
            of_extension = ("schedule_start", "warmup_steps") if settings.extend else ()
            of_batch = (EFFECTIVE_BATCH,) if "grad_accum" in from_data else ()
            unsettled = (*settings.SETTLED_BY_INPUTS, *of_extension, *from_data, *of_batch)
            changes = _changed_settings(self._manifest, settings, unsettled)
            self._refuse(changes + self._changed_origin(settings))

    def decide(self, settings: TrainSettings, inputs: Mapping[str, Any], steps: int) -> Start:
        """Find where the run starts, or refuse it. `inputs` are those that must not change."""
        changes = _changes(self._manifest, settings, inputs)
        if self._is_path_in_out and (changes or self._source):
            source = self._source or self._open_source()
            is_plain_resume = self._own is not None and source.sha256 == self._own.sha256
            if changes or not is_plain_resume or settings.reset_step or settings.reset_optimizer:
                return self._starting_from(source, settings, inputs)
        self._refuse(changes + self._changed_reader(changes))
        if self._manifest is None:
            return self._starting_from(self._source, settings, inputs) if self._source else Start()
        if problem := snapshot_problem(self._folder.best):
            log.warning("%s. Restore it from a copy, or train again with another --out.", problem)
        is_finished = self._manifest.status == "finished"
        is_finished &= self._manifest.step >= steps or self._manifest.has_stopped_early
        if is_finished and self._has_its_model(self._manifest):
            return Start(self._manifest, is_finished=True)
        if self._own is None and self._manifest.checkpoint_step is not None:
            raise LastingError(
                f"The run in {self._folder.path} saved step {self._manifest.checkpoint_step}, "
                "but no intact checkpoint is left.",
                "Restore one from a copy, or pass --overwrite to start again from step 0.",
            )
        return Start(self._manifest, self._own)

    def _check_folder(self, found: FoundRun, *, overwrite: bool) -> None:
        """Refuse a folder that holds someone else's files, or another pipeline's run."""
        manifest, taken = found.manifest, found.occupied_names
        if manifest is None and taken:
            if not found.has_lock_file:
                raise InputError(
                    f"{self._folder.path} holds {', '.join(taken)}, which no run of trainer wrote.",
                    "Choose another --out, or move them away.",
                )
            if not overwrite:
                raise InputError(
                    f"{self._folder.path} has no readable run.json and no intact checkpoint.",
                    "Choose another --out, or pass --overwrite to start afresh.",
                )
        if manifest and not overwrite and manifest.pipeline != self._pipeline:
            self._refuse([f"the pipeline: {manifest.pipeline} there, {self._pipeline} now"])

    def _newest_own_checkpoint(self) -> Checkpoint | None:
        if self._manifest is None:
            return None
        # One saved before the last --resume PATH belongs to the recipe before it.
        origins = self._manifest.origins
        intact = self._folder.checkpoints.intact()
        return next((saved for saved in intact if saved.manifest.origins == origins), None)

    def _has_its_model(self, manifest: Manifest) -> bool:
        if problem := model_problem(self._folder.model, manifest.result or {}):
            log.warning("The run had finished, but its model is missing or damaged: %s.", problem)
        return not problem

    def _describe_origin(self, settings: TrainSettings) -> dict[str, Any]:
        """--resume PATH and its options, as the manifest records them. Empty without a PATH."""
        if self._path is None:
            return {}
        return {
            "path": origin_path(self._path, self._folder.path),
            "reset_optimizer": settings.reset_optimizer,
            "reset_step": settings.reset_step,
        }

    def _is_applied(self) -> bool:
        """Whether this run has started from PATH already, which may since have moved on or gone."""
        if self._path is None or self._manifest is None or not self._manifest.origins:
            return False
        last = self._manifest.origins[-1]
        differing = {key for key, value in self._origin.items() if last[key] != value}
        # Downloading it only to compare would delay each retry.
        if self._is_path_in_out or (self._url and not differing):
            return not differing
        try:
            source = self._open_source()
        except InputError:
            return not differing
        if source.sha256 == last["sha256"]:
            return differing <= {"path"}
        return not differing and source.manifest.run_id == last["run_id"]

    def _open_source(self) -> Checkpoint:
        assert self._path is not None
        source = find_checkpoint(
            fetch_saved(self._url, Need.CHECKPOINT) if self._url else self._path
        )
        if source.manifest.pipeline != self._pipeline:
            raise InputError(
                f"--resume {self._path} is a run of {source.manifest.pipeline}, "
                f"not of {self._pipeline}."
            )
        return source

    def _starting_from(
        self, source: Checkpoint, settings: TrainSettings, inputs: Mapping[str, Any]
    ) -> Start:
        origin = self._origin | {
            "sha256": source.sha256,
            "step": source.progress.step,
            "run_id": source.manifest.run_id,
            "val_loss": source.progress.probe_loss or source.progress.val_loss,
            "settings": source.manifest.settings,
            "inputs": source.manifest.inputs,
        }
        return Start(self._manifest, source, origin, _changes(source.manifest, settings, inputs))

    def _changed_origin(self, settings: TrainSettings) -> list[str]:
        """A line for the refusal, if the run in --out started from another --resume PATH."""
        if self._manifest is None:
            return []
        if self._source is not None:
            return [f"resume: the run there did not start from {settings.resume} in this way"]
        first = self._manifest.origins[0]["path"] if self._manifest.origins else "."
        if (os.path.isabs(first) or is_url(first)) and not settings.resume:
            given = "--extend" if self._manifest.settings.get("extend") else "--resume"
            return [f"resume: the run there started from {first}; add {given} to continue it"]
        return []

    def _changed_reader(self, changes: list[str]) -> list[str]:
        """A line for the refusal, if the data may be the same and only be read differently."""
        is_of_data = any(line.startswith(("data:", "val_data:")) for line in changes)
        if not (is_of_data and self._manifest and "sources" not in self._manifest.inputs):
            return []
        return [
            "An earlier version of trainer began this run. If the files are as they were, the "
            "cause is a corrected reader, which makes other tokens of them; `trainer inspect` "
            "shows the new ones."
        ]

    def _refuse(self, changes: list[str]) -> None:
        if not changes:
            return
        out = self._folder.path
        remedy = (
            f"Choose another --out, pass --overwrite to start afresh, or pass --extend {out} to "
            f"continue that run with these changes. With --resume {out}, what you do not give "
            "returns to its default."
        )
        if any(line.startswith(_SAVED_WITH_THE_RUN) and ".py:" not in line for line in changes):
            remedy = (
                f"Put those files back, or pass --extend {out}, which goes on without them, from "
                "the run's own copies. To train with the changed files, choose another --out or "
                "pass --overwrite."
            )
        raise InputError("\n  ".join([f"{out} holds a run of another recipe:", *changes]), remedy)


def _changes(run: Manifest | None, settings: TrainSettings, inputs: Mapping[str, Any]) -> list[str]:
    return _changed_settings(run, settings) + changed_inputs(run.inputs if run else inputs, inputs)


def changed_inputs(before: Mapping[str, Any], inputs: Mapping[str, Any]) -> list[str]:
    """A line for each input whose hash is not the recorded one."""
    lines = [
        f"{name}: {before.get(name) or 'none'} there, {now or 'none'} now"
        if name == "data_weights"
        else f"{name}: {_INPUT_NAMES.get(name, 'the ' + name)} has other content "
        f"({str(before.get(name))[:12]} there, {str(now)[:12]} now)"
        for name, now in inputs.items()
        if before.get(name) != now and name not in (*_NOT_COMPARED, *SIDE_INPUTS)
    ]
    return lines + [
        f"{name}: the file has other content ({(then or 'none')[:12]} there, "
        f"{(now or 'none')[:12]} now)"
        for name, (then, now) in changed_side_inputs(before, inputs).items()
    ]


def _changed_settings(
    run: Manifest | None, settings: TrainSettings, unsettled: Collection[str] = ()
) -> list[str]:
    before, now = settings.recipe(run.settings) if run else {}, settings.recipe(settings.as_dict())
    return [
        f"{name}: {before[name]} there, {now[name]} now"
        for name in before
        # Some count only with --patience or --metric, whose own line then says it all.
        if name in now and before[name] != now[name] and name not in unsettled
    ]
