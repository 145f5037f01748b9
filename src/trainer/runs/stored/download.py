"""Downloading a stored run, as far as a command needs it."""

import shutil
from collections.abc import Callable, Iterable
from contextlib import suppress
from enum import Enum, auto

from trainer.runs import kept
from trainer.runs.checkpoints import Checkpoint, verify
from trainer.runs.folder import MANIFEST, RunFolder
from trainer.runs.lock import NAME as LOCK
from trainer.runs.manifest import Manifest
from trainer.runs.results import MODEL, snapshot_problem
from trainer.runs.stored import layout
from trainer.runs.stored.layout import BEST, CHECKPOINTS, NEXT, SEGMENTS, folder_of
from trainer.storage.json_files import DamageError, read_json
from trainer.storage.objects.copies import Copies
from trainer.storage.volumes import RUN_CACHE


class Need(Enum):
    MANIFEST = auto()
    RECORDS = auto()  # and the logs, and what shows which folders there are
    RESULT = auto()  # and model/, or else the newest checkpoint
    CHECKPOINT = auto()  # and the newest checkpoint
    RESULTS = auto()  # and all models and exports, without any checkpoint
    RESUME = auto()  # all that the same command needs to go on
    ALL = auto()  # and the older checkpoints and segments


class Download:
    """Makes a local folder a copy of a stored run, less what a kill has left half uploaded."""

    def __init__(self, copies: Copies) -> None:
        self._copies, self._folder = copies, RunFolder(copies.folder)
        self._listed = copies.list()
        self.objects = {name: own for name, own in self._listed.items() if layout.is_of_run(name)}
        # The files that came from the folder of a replacement that was cut short.
        self.from_next: list[str] = []
        self._checks: dict[str, Checkpoint | bool] = {}
        self._marked = {
            folder
            for name in self.objects
            if layout.is_marker(name) and (folder := folder_of(name))
        }
        saved = (folder for folder in self._marked if folder.startswith(CHECKPOINTS))
        self._checkpoints = sorted(saved, key=layout.step_of, reverse=True)
        has_work = MANIFEST in self.objects or self._checkpoints
        self.is_abandoned = layout.BEGUN in self.objects and not has_work

    def run(self, need: Need, part: str | None = None) -> None:
        """Download what is needed, and also the checkpoint or model that `part` names."""
        listed = {} if self.is_abandoned else self._listed
        self._copies.remove_outdated(listed, _is_local_only)
        if self.is_abandoned:
            return
        if need is Need.MANIFEST:
            self._get(lambda name: name == MANIFEST)
            return
        is_ours = LOCK in self.objects or MANIFEST in self.objects
        goes_on = need in (Need.RESUME, Need.ALL)
        self._get(lambda name: name in layout.RECORDS or layout.is_marker(name), but=MODEL)
        manifest, newest = self._manifest(), None
        is_finished = manifest is None or manifest.status == "finished"
        has_model = is_finished and MODEL in self._marked
        if goes_on or need is Need.CHECKPOINT or (need is Need.RESULT and not has_model):
            newest = self._newest_checkpoint(manifest)
        if newest and _is_ahead(newest, manifest):
            self._folder.write_manifest(newest.manifest)
            has_model = False
        if not has_model:
            shutil.rmtree(self._folder.model, ignore_errors=True)
        elif need in (Need.RECORDS, Need.CHECKPOINT) and part != MODEL:
            self._get(lambda name: folder_of(name) == MODEL and layout.is_marker(name))
        else:
            self._get(lambda name: folder_of(name) == MODEL)
        for folder in sorted(self._marked - {MODEL}):
            is_result = folder == BEST or folder.startswith(SEGMENTS)
            is_needed = need is Need.ALL or (need is Need.RESULTS and is_result)
            if is_needed or folder == part or (goes_on and folder == BEST):
                self._whole(folder)
        if part and part.startswith(f"{kept.FOLDER}/"):
            self._get(lambda name: name.startswith(f"{part}/"))
        if goes_on or need is Need.RESULTS:
            self._get(layout.is_export)
        if goes_on:
            self._get(lambda name: self._is_for_going_on(name, is_ours))
            for name in self.objects:  # so that a new one gets the next number
                if name.startswith(f"{kept.FOLDER}/") and name.count("/") > 1:
                    self._folder.path.joinpath(*name.split("/")[:2]).mkdir(
                        parents=True, exist_ok=True
                    )

    def _is_for_going_on(self, name: str, is_ours: bool) -> bool:
        if (folder := folder_of(name)) is None:
            is_tracked = name.startswith("tensorboard/") or name in layout.BOOKMARKS
            return name == ".reference.jsonl" or is_tracked
        if not is_ours:  # the launch must see that the names are taken
            (self._folder.path / folder).mkdir(parents=True, exist_ok=True)
        return folder in self._marked - {MODEL} and not layout.is_large(name)

    def _manifest(self) -> Manifest | None:
        path = self._folder.path / MANIFEST
        with suppress(DamageError):
            return Manifest.from_json(read_json(path), path)
        return None

    def _newest_checkpoint(self, manifest: Manifest | None) -> Checkpoint | None:
        """Download checkpoints, newest first, until there is one to resume from."""
        for folder in self._checkpoints:
            if isinstance(found := self._whole(folder), Checkpoint) and (
                manifest is None
                or _is_ahead(found, manifest)
                or found.manifest.origins == manifest.origins
            ):
                return found
        return None

    def _whole(self, folder: str) -> Checkpoint | bool:
        """Download a checkpoint or a model. The result is false if it is damaged."""
        if folder not in self._checks:
            self._checks[folder] = self._made_whole(folder)
        return self._checks[folder]

    def _made_whole(self, folder: str) -> Checkpoint | bool:
        self._get(lambda name: folder_of(name) == folder)
        waiting = [name for name in self.objects if name.startswith(f"{NEXT}/{folder}/")]
        if not (waiting or folder.startswith(CHECKPOINTS)):
            return True
        if (found := self._checked(folder)) or not waiting:
            return found
        self._download(waiting)
        names = [name.removeprefix(f"{NEXT}/") for name in waiting]
        for source, name in zip(waiting, names, strict=True):
            (self._folder.path / source).replace(self._folder.path / name)
        if found := self._checked(folder):
            self.from_next += names
        else:
            self._get(lambda name: folder_of(name) == folder)
        return found

    def _checked(self, folder: str) -> Checkpoint | bool:
        if not folder.startswith(CHECKPOINTS):
            return snapshot_problem(self._folder.path / folder) is None
        with suppress(DamageError):
            return verify(self._folder.path / folder)
        return False

    def _get(self, is_wanted: Callable[[str], bool], but: str = "") -> None:
        self._download(
            name
            for name in self.objects
            if is_wanted(name) and folder_of(name) != but and name not in self.from_next
        )

    def _download(self, names: Iterable[str]) -> None:
        self._copies.download({name: self.objects[name] for name in names})


def _is_local_only(name: str) -> bool:
    """The lock's file must stay the same one, for as long as a process may be watching it."""
    return name in ("", LOCK) or name.partition("/")[0] == RUN_CACHE


def _is_ahead(saved: Checkpoint, manifest: Manifest | None) -> bool:
    """Whether a kill came between this checkpoint's upload and that of the recipe's run.json."""
    if manifest is None:
        return True
    own, known = saved.manifest.origins, manifest.origins
    is_extended = len(own) > len(known) and own[: len(known)] == known
    return is_extended and saved.manifest.run_id == manifest.run_id
