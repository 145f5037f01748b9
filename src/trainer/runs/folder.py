"""The layout of a run folder, and the changes made to it as a whole."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from trainer.errors import InputError
from trainer.runs import kept
from trainer.runs.checkpoints import MARKER, Checkpoint, Checkpoints, verify
from trainer.runs.journal import Journal, timestamp
from trainer.runs.lock import RunLock
from trainer.runs.manifest import Manifest, read_if_valid
from trainer.runs.results import BEST_RECORD, MODEL, model_problem
from trainer.runs.schemas import BestRecord, EventLine, MetricsLine, find_problem, reading_problem
from trainer.runs.segments import SegmentModels
from trainer.settings.weight_types import WEIGHT_TYPES
from trainer.storage import files
from trainer.storage.json_files import DamageError, read_json
from trainer.storage.volumes import RUN_CACHE

MANIFEST = "run.json"
CARD = "README.md"
ADAPTER_CONFIG, CUSTOM_CONFIG = "adapter_config.json", "custom_model.json"
SENT, EVENT_FILE_SUFFIX = "sent.json", ".trainer"  # in a tracker's folder
_REPORT_MARK = b'<meta name="generator" content="trainer">'

log = logging.getLogger(__name__)


class RunFolder:
    """The files and folders of one run: what --out names."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.model = path / MODEL
        self.best = path / "best"
        self.checkpoints = Checkpoints(path / "checkpoints")
        self.segments = SegmentModels(path / "segments")
        self.metrics = Journal(path / "metrics.jsonl")
        self.events = Journal(path / "events.jsonl")
        # Times, memory and samples. They differ between equal runs, so stay out of the metrics.
        self.readings = Journal(path / ".readings.jsonl")
        self.reference = Journal(path / ".reference.jsonl")  # `engine/reference.py`
        self.report = path / "report.html"
        self.lock = RunLock(path)
        # Marks the folder as a replay's, which a later replay may clear.
        self.replay_marker = path / "replay.json"

    def read_manifest(self, warn: Callable[[str], None] = log.warning) -> Manifest | None:
        """Read run.json, or a checkpoint's copy if that is damaged. None if there is neither."""
        try:
            return Manifest.from_json(read_json(self.path / MANIFEST), self.path / MANIFEST)
        except DamageError as damage:
            if (checkpoint := next(self.checkpoints.intact(warn), None)) is None:
                return None
            warn(f"{damage}; using the copy in {checkpoint.path}.")
            return checkpoint.manifest

    def write_manifest(self, manifest: Manifest) -> None:
        files.write_json(self.path / MANIFEST, manifest.as_json())

    def record_event(self, event: str, step: int, reason: str) -> None:
        self.events.append({"time": timestamp(), "event": event, "step": step, "reason": reason})

    def logged_steps(self, last_bytes: int | None = None) -> Iterator[dict[str, Any]]:
        return filter(is_step, self.metrics.records(last_bytes))

    def listed_events(self) -> Iterator[dict[str, Any]]:
        return (line for line in self.events.records() if not find_problem(line, EventLine))

    def has_own_report(self) -> bool:
        if not self.report.is_file():
            return False
        with self.report.open("rb") as file:
            return _REPORT_MARK in file.read(200)

    def best_record(self) -> dict[str, Any]:
        """The record of the model in best/. It is inside that folder, so the two always agree."""
        return read_if_valid(self.best / BEST_RECORD, BestRecord)

    def occupied_names(self) -> list[str]:
        """Which of the names that a run writes are taken."""
        paths = (self.path / MANIFEST, self.metrics.path, self.events.path, self.model, self.best)
        taken = [path.name for path in paths if path.exists()]
        return taken + ([self.checkpoints.folder.name] if self.checkpoints.steps() else [])

    def refuse_escaping_links(self, *, trains: bool = True) -> None:
        """Refuse symlinks that would lead a write out of the folder, which may be a stranger's."""
        self._refuse_links_out(self._written_through(trains))

    def refuse_escaping_links_in(self, folder: Path) -> None:
        self._refuse_links_out([folder, *folder.glob("*")])

    def _refuse_links_out(self, paths: Iterable[Path]) -> None:
        home = self.path.resolve()
        for path in paths:
            if path.is_symlink() and not Path(os.path.realpath(path)).is_relative_to(home):
                raise InputError(
                    f"{path} is a link to {os.readlink(path)}, and a run writes only in --out.",
                    "Put what it points to in its place, or mount that there.",
                )

    def _written_through(self, trains: bool) -> Iterator[Path]:
        """The paths that a run opens for writing, or writes below. It replaces other files."""
        yield from (self.metrics.path, self.events.path, self.readings.path, self.lock.path)
        yield self.reference.path
        yield from (*self.path.glob(".*.partial"), *self.path.glob(".*.replaced"))
        if trains:
            yield from (self.model, self.best)
        saves = [self.checkpoints.folder, self.segments.folder] if trains else []
        for folder in (*saves, self.path / kept.FOLDER):
            yield from (folder, *folder.glob("*"))
        yield self.path / RUN_CACHE
        yield from (self.path / RUN_CACHE).rglob("*")

    def claim(self) -> None:
        """Make and lock the folder, and refuse a volume on which saving would not be safe."""
        self.lock.require()
        self.path.mkdir(parents=True, exist_ok=True)
        self.lock.acquire()
        probe = self.path / ".probe"
        files.recover_folder(probe)
        with files.writing_folder(probe) as folder:
            files.write_json(folder / "probe.json", {})
        files.remove_folder(probe)
        for folder in (self.model, self.best):
            files.recover_folder(folder)

    def holds_export(self, listed: dict[str, str] | None) -> bool:
        """Whether the file of an entry in the result's `exports` is there, and unchanged."""
        if listed is None or not (path := self.path / Path(listed["name"]).name).is_file():
            return False
        return files.sha256_file(path) == listed["sha256"]

    def remove_model(self, manifest: Manifest | None) -> None:
        """Delete model/ and its exports, which could be mistaken for those of the next weights."""
        self.lock.require()
        result = (manifest.result if manifest else None) or {}
        for listed in filter(self.holds_export, result.get("exports", {}).values()):
            self.lock.require()  # hashing it took a while
            (self.path / Path(listed["name"]).name).unlink()
        usual = [
            self.path / export_name(self.path, kind, is_adapter=is_adapter)
            for kind in WEIGHT_TYPES
            for is_adapter in (False, True)
        ]
        for path in usual:
            for name in (path.name, unquantized_name(path.name)):
                files.partial_path(path.with_name(name)).unlink(missing_ok=True)
        if manifest:
            kept.set_aside(self.path, [*filter(Path.is_file, usual)], "the weights will change")
        self.set_aside_changed_model(result)
        card, written = self.model / CARD, [*result.get("files", ())]
        if card.is_file() and files.sha256_file(card) == result.get("card_sha256"):
            written.append(CARD)  # one that was edited is the user's
        kept.remove_written(self.path, self.model, written)

    def set_aside_changed_model(self, result: Mapping[str, Any]) -> None:
        """Move model/ to kept/ if it is not what the run wrote. It may be the user's own work."""
        if result and self.model.exists() and model_problem(self.model, result):
            kept.set_aside(self.path, [self.model], "it is not what the run wrote")

    def clear(self, manifest: Manifest | None) -> None:
        """Delete what a run wrote. The manifest goes last, so a retry still knows the folder."""
        self.remove_model(manifest)
        kept.remove_written(self.path, self.best, self.best_record().get("files"))
        self.segments.clear()
        self.checkpoints.clear()
        board = self.path / "tensorboard"  # wandb's files stay, since they may await a sync
        for path in (
            *([] if board.is_symlink() else board.glob(f"events.*{EVENT_FILE_SUFFIX}")),
            *([self.report] if self.has_own_report() else []),
            self.reference.path,
            *(self.readings.path, self.metrics.path, self.events.path, self.path / MANIFEST),
        ):
            self.lock.require()
            path.unlink(missing_ok=True)


def is_step(line: dict[str, Any]) -> bool:
    """Whether this is a valid line of metrics.jsonl."""
    return not find_problem(line, MetricsLine)


def is_reading(line: dict[str, Any]) -> bool:
    """Whether this is a valid line of .readings.jsonl."""
    return not reading_problem(line)


def run_that_owns(path: Path) -> Path | None:
    """The run folder whose model/, best/, checkpoints/ or segments/ holds the path, if any."""
    place = path.resolve()
    for part in (place, *place.parents):
        run = RunFolder(part.parent)
        own = (run.model, run.best, run.checkpoints.folder, run.segments.folder)
        if part in own and (run.path / MANIFEST).exists():
            return run.path
    return None


def export_name(source: Path, quantize: str, *, is_adapter: bool) -> str:
    """A GGUF file's name, after the run or the model, but not after an image's generic /output."""
    name = (run_that_owns(source) or source.resolve()).name
    name = "model" if name in ("output", "") else os.fsencode(name)[:200].decode(errors="ignore")
    return f"{name}{'-lora' if is_adapter else ''}-{quantize}.gguf"


def unquantized_name(export: str) -> str:
    """The name of the temporary f16 file from which llama-quantize makes that export."""
    return f"{export}.f16"


def holds_model(path: Path) -> bool:
    return any((path / name).is_file() for name in ("config.json", ADAPTER_CONFIG, CUSTOM_CONFIG))


def find_checkpoint(path: Path) -> Checkpoint:
    """The checkpoint that a path means: itself, or the newest intact one of a run."""
    if not path.exists():
        raise InputError(f"{path} does not exist.", "Give a run folder or one of its checkpoints.")
    if (path / MARKER).exists() or path.name.startswith("step-"):
        try:
            return verify(path)
        except DamageError as damage:
            raise InputError(
                f"The checkpoint {path} is damaged: {damage}.", "Give an earlier one."
            ) from None
    if holds_model(path):
        raise InputError(
            f"{path} is a model, not a checkpoint: it has no step or optimizer to resume from.",
            "Give its run folder, or one of that run's checkpoints.",
        )
    if path.is_dir():
        folder = path if path.name == "checkpoints" else path / "checkpoints"
        if checkpoint := next(Checkpoints(folder).intact(), None):
            return checkpoint
    raise InputError(
        f"{path} holds no intact checkpoint.",
        "Give a run folder, or a folder such as RUN/checkpoints/step-00001000.",
    )
