"""Bringing a stored run up to date with its working folder, while the run writes to that.

After a kill at any point, the store holds a run that can go on. So a folder's marker comes after
its files; a checkpoint after the logs and the models that it vouches for; run.json after all that
it names; and deletions last.
"""

import json
import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from trainer.errors import TrainerError
from trainer.runs import kept
from trainer.runs.checkpoints import MARKER
from trainer.runs.folder import MANIFEST
from trainer.runs.lock import NAME as LOCK
from trainer.runs.results import MODEL
from trainer.runs.stored import layout
from trainer.runs.stored.download import Download
from trainer.runs.stored.layout import BEST, CHECKPOINTS, NEXT, SEGMENTS, folder_of, is_marker
from trainer.runs.stored.writer import Writer
from trainer.storage import files
from trainer.storage.objects.copies import Copies

_LOOKS, _SECONDS_BETWEEN_LOOKS = 100, 0.01


class _Open(NamedTuple):
    """A file as it was at one moment. The run may since have deleted it, or appended to it."""

    file: BinaryIO
    status: os.stat_result

    def content(self) -> bytes:
        return os.pread(self.file.fileno(), self.status.st_size, 0)


class Uploader:
    def __init__(self, copies: Copies, writer: Writer, *, is_live: bool) -> None:
        """Unless its run `is_live`, what the folder lacks may have been deleted by hand."""
        self._is_live = is_live
        self._copies, self._writer, self._path = copies, writer, copies.folder
        self._stored_run: str | None = None
        if MANIFEST in writer.objects:
            self._stored_run = self._stored_json(MANIFEST).get("run_id")

    def checkpoints(self) -> list[str]:
        """The working folder's checkpoints, newest first."""
        return sorted(self._folders(CHECKPOINTS), key=layout.step_of, reverse=True)

    def clean_up(self, download: Download) -> None:
        """End a replacement that a kill has cut short, and delete an abandoned first upload."""
        with self._opened(download.from_next) as opened:
            for name in sorted(opened, key=is_marker):
                self._put(name, opened[name])
        self._delete(f"{NEXT}/{name}" for name in download.from_next)
        if download.is_abandoned:
            objects = self._writer.objects
            self._delete(name for name in objects if self._is_ours(name) or name in layout.RECORDS)

    def catch_up(self, is_overtaken: Callable[[], bool]) -> bool:
        """Upload what has changed. Returns False if the folder changed too much meanwhile.

        Older checkpoints are left out once this pass `is_overtaken` by a newer one.
        """
        with ExitStack() as stack:
            manifest = stack.enter_context(self._opened([MANIFEST])).get(MANIFEST)
            if manifest is None or not (run := _parsed(manifest.content())):
                return True
            saved, segments = self.checkpoints(), self._folders(SEGMENTS)
            gone = self._gone()
            newest = stack.enter_context(self._opened_folder(saved[0])) if saved else {}
            if saved and not newest:
                return False
            if not self._writer.has_written and not self._has_changed(saved):
                return True
            self._put_files(self._files_below(kept.FOLDER))
            if run.get("run_id") != self._stored_run:
                self._begin_anew(manifest, run, gone)
            if not (self._is_live and saved):
                gone = [name for name in gone if self._is_live and CHECKPOINTS not in name]
            for folder in (BEST, *segments):
                self._put_folder(folder)
            self._put_files(self._loose_files(exports=False))
            if saved:
                self._put_opened(saved[0], newest)
            if run.get("status") == "finished":
                self._put_folder(MODEL)
            self._put_files(self._loose_files(exports=True))
            self._put_changed(MANIFEST, manifest)
            self._delete([layout.BEGUN])
        for folder in saved[1:]:
            if not is_overtaken():
                self._put_folder(folder)
        self._delete(gone)
        self._delete(self._leftovers(saved))
        if run.get("status") == "finished":
            self._delete(name for name in self._writer.objects if name.startswith(f"{NEXT}/"))
        return True

    def _has_changed(self, saved: list[str]) -> bool:
        """Whether a run has written here. Until then, nothing in the store is touched."""
        names = [
            MANIFEST,
            layout.EVENTS,
            *self._loose_files(exports=True),
            *(f"{own}/{MARKER}" for own in saved),
        ]
        with self._opened(names) as opened:
            return any(self._is_new(name, own) for name, own in opened.items())

    def _begin_anew(self, manifest: _Open, run: dict[str, Any], gone: list[str]) -> None:
        """Remove the run that --overwrite has removed here, before any of the new one arrives."""
        objects, copies = self._writer.objects, self._copies
        replaced = [
            name
            for name, version in objects.items()
            if self._stored_run and name != LOCK and not copies.is_copy(name, version)
            if copies.is_noted(name) or self._is_ours(name)
        ]
        self._delete([*(gone if self._is_live or self._stored_run else ()), *replaced])
        gone.clear()  # the new run may write the same names
        if LOCK not in objects:
            self._writer.put(LOCK, b"")
        if run.get("checkpoint_step") is None:
            self._put(MANIFEST, manifest)
        elif MANIFEST not in objects:
            self._writer.put(layout.BEGUN, b"")
        self._stored_run = run.get("run_id")

    def _gone(self) -> list[str]:
        """The objects of what the run has deleted or moved away."""
        objects, is_noted = list(self._writer.objects), self._copies.is_noted
        known = {folder_of(name) or name for name in objects if is_noted(name)}
        gone = {own for own in known if own != LOCK and not _is_there(self._path / own)}
        return [
            name
            for name in objects
            if (folder_of(name) or name) in gone and (is_noted(name) or self._is_ours(name))
        ]

    def _leftovers(self, saved: list[str]) -> list[str]:
        """What kills have left of older checkpoints, which no launch will write again."""
        objects, newest = self._writer.objects, layout.step_of(saved[0]) if saved else 0
        folders = {name: folder_of(name.removeprefix(f"{NEXT}/")) or "" for name in objects}
        return [
            name
            for name, folder in folders.items()
            if folder.startswith(CHECKPOINTS) and layout.step_of(folder) < newest
            if folder not in saved and kept.is_usual(name.rpartition("/")[2])
            if f"{folder}/{MARKER}" not in objects
        ]

    def _put_folder(self, folder: str) -> None:
        with self._opened_folder(folder) as opened:
            self._put_opened(folder, opened)

    def _put_opened(self, folder: str, opened: dict[str, _Open]) -> None:
        writer = self._writer
        changed = [name for name, own in opened.items() if self._is_new(name, own)]
        if not changed:
            return
        listed, marker = set(opened), f"{folder}/{MARKER}"
        if marker in opened:
            writer.list_again(CHECKPOINTS)
            checksums = _checksums(folder, _parsed(opened[marker].content()))
            listed |= checksums.keys()
            if absent := sorted(listed - opened.keys() - writer.objects.keys()):
                if not self._is_live:
                    return
                raise TrainerError(f"{absent[0]} is neither in the store nor on this machine.")
            stored = _checksums(folder, self._stored_json(marker))
            for name in [name for name in changed if name in writer.objects]:
                if name in stored and stored[name] == checksums.get(name):
                    self._copies.note(name, opened[name].status, writer.objects[name])
                    changed.remove(name)
        # The largest goes first and alone decides: before it the old folder is whole, and after it
        # the new one can be made whole from what waits in NEXT.
        changed.sort(key=lambda name: (is_marker(name), -opened[name].status.st_size))
        is_replaced = any(is_marker(name) and name in writer.objects for name in changed)
        waiting = changed[1:] if is_replaced and folder != MODEL else []
        earlier = [name for name in writer.objects if name.startswith(f"{NEXT}/{folder}/")]
        self._delete(name for name in earlier if name.removeprefix(f"{NEXT}/") not in waiting)
        for name in waiting:
            writer.put_file(f"{NEXT}/{name}", opened[name].file, opened[name].status.st_size)
        for name in changed:
            self._put(name, opened[name])
        unlisted = [name for name in writer.objects if folder_of(name) == folder]
        unlisted = [name for name in unlisted if name not in listed and self._is_ours(name)]
        self._delete([*unlisted, *(f"{NEXT}/{name}" for name in waiting)])

    def _put_files(self, names: Iterable[str]) -> None:
        for name in names:
            with self._opened([name]) as opened:
                if opened:
                    self._put_changed(name, opened[name])

    def _put_changed(self, name: str, own: _Open) -> None:
        if self._is_new(name, own):
            self._put(name, own)

    def _put(self, name: str, own: _Open) -> None:
        version = self._writer.put_file(name, own.file, own.status.st_size)
        self._copies.note(name, own.status, version)

    def _delete(self, names: Iterable[str]) -> None:
        """Delete objects: markers first, so that no folder counts while half gone."""
        for name in sorted({*names}, key=lambda name: (not is_marker(name), name == MANIFEST)):
            if name in self._writer.objects:
                self._writer.delete(name)
            self._copies.forget(name)

    def _is_new(self, name: str, own: _Open) -> bool:
        return name not in self._writer.objects or not self._copies.is_unchanged(name, own.status)

    def _is_ours(self, name: str) -> bool:
        return folder_of(name) is not None and kept.is_usual(name.rpartition("/")[2])

    def _stored_json(self, name: str) -> dict[str, Any]:
        if name not in self._writer.objects:
            return {}
        found = self._writer.insisting(partial(self._writer.store.read, name))
        return _parsed(found[0]) if found else {}

    def _folders(self, parent: str) -> list[str]:
        """Those in checkpoints/ or segments/, also if one is being replaced just now."""
        names = {path.name.removesuffix(".replaced") for path in (self._path / parent).glob("*")}
        folders = (f"{parent}/{name.lstrip('.')}" for name in names)
        return sorted({folder for folder in folders if folder_of(f"{folder}/")})

    def _loose_files(self, *, exports: bool) -> list[str]:
        """The exports, or else the logs and all other files outside the folders of weights."""
        names = sorted(
            path.name for path in self._path.glob("*") if path.name not in (MANIFEST, LOCK)
        )
        names = [name for name in names if layout.is_of_run(name)]
        tracked = [name for folder in layout.TRACKERS for name in self._files_below(folder)]
        return [name for name in (*names, *tracked) if layout.is_export(name) == exports]

    def _files_below(self, folder: str) -> list[str]:
        return [
            path.relative_to(self._path).as_posix()
            for parent, _, names in os.walk(self._path / folder)
            for name in sorted(names)
            if not (path := Path(parent, name)).is_symlink() and not name.endswith(".partial")
        ]

    @contextmanager
    def _opened(self, names: Iterable[str]) -> Iterator[dict[str, _Open]]:
        """Those of the files that exist. They stay readable, whatever the run does to them."""
        with ExitStack() as stack:
            opened = {}
            for name in names:
                with suppress(FileNotFoundError, IsADirectoryError):
                    file = stack.enter_context((self._path / name).open("rb"))
                    opened[name] = _Open(file, os.fstat(file.fileno()))
            yield opened

    @contextmanager
    def _opened_folder(self, folder: str) -> Iterator[dict[str, _Open]]:
        """The files that a folder had at one moment. There are none if it is gone."""
        path = self._path / folder
        for _ in range(_LOOKS):
            before = _identity(path)
            with self._opened(self._files_below(folder)) as opened:
                is_settled = before is not None and before == _identity(path)
                if is_settled or not _is_there(path):
                    yield opened if is_settled else {}
                    return
            time.sleep(_SECONDS_BETWEEN_LOOKS)
        yield {}  # a kill has left it half replaced, until the next launch


def _identity(folder: Path) -> tuple[int, int] | None:
    with suppress(FileNotFoundError):
        return (status := folder.stat()).st_ino, status.st_ctime_ns
    return None


def _is_there(path: Path) -> bool:
    """Whether it exists, or is between the two renames that replace it."""
    return files.surviving_copy(path).exists() or path.exists()


def _parsed(content: bytes) -> dict[str, Any]:
    with suppress(ValueError, TypeError, RecursionError):
        return dict(json.loads(content))
    return {}


def _checksums(folder: str, marker: dict[str, Any]) -> dict[str, str]:
    listed = marker.get("files")
    listed = listed if isinstance(listed, dict) else {}
    return {f"{folder}/{name}": checksum for name, checksum in listed.items()}
