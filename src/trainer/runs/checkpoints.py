"""Checkpoint folders. One counts once its marker, which holds each file's checksum, is written."""

import logging
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from trainer.runs import kept
from trainer.runs.manifest import Manifest, read_if_valid, require_known_format
from trainer.runs.schemas import CheckpointMarker, Rollout, state_problem
from trainer.storage import files
from trainer.storage.json_files import DamageError, read_json
from trainer.storage.unchanged import HashedFile

UNSHARDED_FORMAT, FORMAT = 1, 2
MARKER = "checkpoint.json"
STATE = "state.json"
WEIGHTS, ADAPTER_WEIGHTS = "model.safetensors", "adapter_model.safetensors"
PICKLED_ADAPTER_WEIGHTS = "adapter_model.bin"  # read, and never written
OPTIMIZER = "optimizer.safetensors"
WEIGHTS_INDEX = f"{WEIGHTS}.index.json"
_SHARD = re.compile(r"-\d+-of-\d+\.[0-9a-f]+(?=\.safetensors$)")

log = logging.getLogger(__name__)


@dataclass
class Progress:
    """The loop's whole state apart from tensors. Batches and dropout follow from `step`."""

    step: int = 0
    tokens: int = 0
    # The last step's metrics, in case a stop during its evaluation left their line unwritten.
    loss: float | None = None
    grad_norm: float | None = None
    learning_rate: float = 0.0
    metrics: dict[str, float | None] = field(default_factory=dict)  # the objective's own
    is_reported: bool = True
    val_loss: float | None = None
    initial_val_loss: float | None = None  # before step 1, if the model was pretrained
    first_loss: float | None = None  # of step 1, before any update
    probe_loss: float | None = None
    initial_probe_loss: float | None = None
    epoch_loss_sum: float = 0.0
    epoch_trained_tokens: int = 0  # or whatever else the objective counts
    bad_steps: int = 0  # consecutive
    loss_scale: float | None = None
    steps_at_scale: int = 0
    # The scores of generated answers and of the objective: at the last evaluation, and at first.
    scores: dict[str, float | None] = field(default_factory=dict)
    initial_scores: dict[str, float | None] = field(default_factory=dict)
    # For --patience: the first metric and the loss of the best evaluation, and how many followed.
    best_score: float | None = None
    best_loss: float | None = None
    evaluations_without_gain: int = 0
    # For reinforcement learning: answers that later steps train on too, and the steps since any
    # answer had an advantage.
    rollout: Rollout | None = None
    steps_without_signal: int = 0

    @property
    def last_logged_step(self) -> int:
        return self.step if self.is_reported else self.step - 1


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint whose files have been verified."""

    path: Path
    progress: Progress
    manifest: Manifest  # the run's, when this was saved
    sha256: str  # of its weights and optimizer state
    files: Sequence[HashedFile] = field(default=(), compare=False)


@dataclass(frozen=True)
class Saving:
    """A save that has begun. `finish` returns the checksums that it knows, by file name."""

    finish: Callable[[], Mapping[str, str]] = dict
    is_deferred: bool = False  # it no longer needs the model, and may finish on another thread
    needs_store: bool = False  # other nodes upload a part of it


def shard_name(whole: str, number: int, count: int, checksum: str) -> str:
    """With its hash in the name, no stale process can put other content in a shard's place."""
    return whole.replace(".", f"-{number:05d}-of-{count:05d}.{checksum[:12]}.")


def shards_of(whole: str, names: Iterable[str]) -> list[str]:
    """Those of the names that are this file, or shards of it."""
    return sorted(name for name in names if _SHARD.sub("", name) == whole)


def is_of_optimizer(name: str) -> bool:
    return bool(shards_of(OPTIMIZER, [name]))


def verify(path: Path) -> Checkpoint:
    """Read a checkpoint's state, after checking each file's checksum. Raises DamageError."""
    marker = read_json(path / MARKER)
    require_known_format(marker, FORMAT, path / MARKER)
    checksums = marker.get("files")
    checksums = checksums if isinstance(checksums, dict) else {}
    weights = ADAPTER_WEIGHTS if ADAPTER_WEIGHTS in checksums else WEIGHTS
    of_weights, of_optimizer = shards_of(weights, checksums), shards_of(OPTIMIZER, checksums)
    if not (STATE in checksums and of_weights and of_optimizer):
        raise DamageError(f"{MARKER} does not list the checkpoint's files")
    present = {file.name for file in path.iterdir() if file.is_file()}
    hashed = []
    for name, checksum in checksums.items():
        if name not in present:
            raise DamageError(f"{name} is missing")
        hashed.append(HashedFile.of(path / name))
        if hashed[-1].sha256 != checksum:
            raise DamageError(f"{name} does not match its checksum")
    state = read_json(path / STATE)
    if problem := state_problem(state):
        raise DamageError(f"{STATE} {problem}")
    known = state["progress"].keys() & asdict(Progress()).keys()
    return Checkpoint(
        path,
        Progress(**{name: state["progress"][name] for name in known}),
        Manifest.from_json(state["run"], path / STATE),
        files.sha256_json([checksums[name] for name in (*of_weights, *of_optimizer)]),
        hashed,
    )


class Checkpoints:
    """The `checkpoints/` folder of a run."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step:08d}"

    def steps(self) -> list[int]:
        """The saved steps, ascending. Includes a killed save's leftovers, which do not verify."""
        names = (path.name for path in self.folder.glob("*"))
        found = (re.fullmatch(r"\.?step-(\d{8,})(\.partial|\.replaced)?", name) for name in names)
        return sorted({int(match[1]) for match in found if match})

    def intact(self, warn: Callable[[str], None] = log.warning) -> Iterator[Checkpoint]:
        """The checkpoints that verify, newest first, with a warning for each that does not."""
        for step in reversed(self.steps()):
            path = files.surviving_copy(self.path(step))
            if path.is_dir():
                try:
                    yield verify(path)
                except DamageError as damage:
                    warn(f"Skipping the damaged checkpoint {path}: {damage}.")

    def save(
        self, progress: Progress, manifest: Manifest, write: Callable[[Path], Saving], *, keep: bool
    ) -> Saving | None:
        """Save a checkpoint, whose tensors `write` puts in a folder. `keep` spares it pruning.

        If `write` defers its work, this returns what is left to do.
        """
        with ExitStack() as stack:
            folder = stack.enter_context(files.writing_folder(self.path(progress.step)))
            saving = write(folder)
            files.write_json(
                folder / STATE, {"progress": asdict(progress), "run": manifest.as_json()}
            )
            unfinished = stack.pop_all()

        def finish() -> dict[str, str]:
            with unfinished:
                checksums = dict(saving.finish())
                others = (file for file in folder.iterdir() if file.name not in checksums)
                checksums |= {file.name: files.sha256_file(file) for file in others}
                # An earlier release still opens a checkpoint that has no shards.
                number = UNSHARDED_FORMAT if OPTIMIZER in checksums else FORMAT
                listed = dict(sorted(checksums.items()))
                files.write_json(folder / MARKER, {"format": number, "keep": keep, "files": listed})
            return checksums

        if saving.is_deferred:
            return replace(saving, finish=finish)
        finish()
        return None

    def prune(self, keep_newest: int) -> None:
        if keep_newest:
            for step in self.steps()[:-keep_newest]:
                if not self.is_kept(step):
                    self._remove(step)

    def clear(self) -> None:
        for step in reversed(self.steps()):
            files.recover_folder(self.path(step))
            self._remove(step)

    def make_newest(self, step: int) -> None:
        """Move later checkpoints to kept/. They are damaged, or --resume PATH has undone them."""
        for saved in self.steps():
            files.recover_folder(self.path(saved))
        later = [self.path(saved) for saved in self.steps() if saved > step]
        kept.set_aside(self.folder.parent, later, f"the run resumes from step {step:,}")

    def is_kept(self, step: int) -> bool:
        return self._marker(step).get("keep") is True

    def _remove(self, step: int) -> None:
        kept.remove_written(self.folder.parent, self.path(step), self._marker(step).get("files"))

    def _marker(self, step: int) -> dict[str, Any]:
        return read_if_valid(self.path(step) / MARKER, CheckpointMarker)
