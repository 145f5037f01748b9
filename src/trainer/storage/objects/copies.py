"""A local folder of copies of the objects below a URL, with a note of what each file copies."""

import json
import logging
import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from trainer.errors import InputError, StoreRefusedError, TrainerError
from trainer.settings.urls import split_url
from trainer.storage import files, volumes
from trainer.storage.objects import places
from trainer.storage.objects.store import (
    PART_BYTES,
    PATIENCE,
    ConflictError,
    Store,
    Version,
    retrying,
)
from trainer.units import counted, format_bytes

_SMALL_FILES_AT_ONCE = 8
_WORTH_SAYING = 64 << 20
_READINGS = 5

T = TypeVar("T")

log = logging.getLogger(__name__)


class Copies:
    def __init__(self, store: Store, folder: Path, notes: Path) -> None:
        self.store, self.folder = store, folder
        self._notes = notes
        self._read: dict[str, Any] = {}

    def list(self) -> dict[str, Version]:
        return retrying(self.store.list, PATIENCE)

    def note(self, name: str, status: os.stat_result, version: Version) -> None:
        """Note that the file, as `status` describes it, has the content of that version."""
        self._read[name] = note = {"file": _identity(status), "etag": version.etag}
        self._notes.mkdir(parents=True, exist_ok=True)
        self._note_path(name).write_text(json.dumps(note))

    def forget(self, name: str) -> None:
        self._read.pop(name, None)
        self._note_path(name).unlink(missing_ok=True)

    def is_noted(self, name: str) -> bool:
        """Whether this has been a copy, whatever has become of it since."""
        return bool(self._noted(name))

    def is_unchanged(self, name: str, status: os.stat_result) -> bool:
        """Whether the file is as it was when it was last downloaded or uploaded."""
        return bool(self._noted(name).get("file") == _identity(status))

    def was_copy(self, name: str, version: Version | None) -> bool:
        """Whether that is the version that was last downloaded or uploaded."""
        return version is not None and self._noted(name).get("etag") == version.etag

    def is_copy(self, name: str, version: Version | None) -> bool:
        with suppress(OSError):
            status = (self.folder / name).stat()
            return self.was_copy(name, version) and self.is_unchanged(name, status)
        return False

    def remove_outdated(
        self, listed: Mapping[str, Version], spares: Callable[[str], bool] = lambda _: False
    ) -> None:
        """Delete each local file that is no copy of an object in the listing, and empty folders."""
        for path in [*sorted(self.folder.rglob("*"), reverse=True), self.folder]:
            name = "" if path == self.folder else path.relative_to(self.folder).as_posix()
            if spares(name):
                continue
            if path.is_dir() and not path.is_symlink():
                with suppress(OSError):
                    path.rmdir()
            elif not self.is_copy(name, listed.get(name)):
                self.forget(name)
                with suppress(FileNotFoundError, NotADirectoryError):
                    path.unlink()

    def download(self, wanted: Mapping[str, Version]) -> None:
        """Download those of the objects that are not here."""
        missing = {name: own for name, own in wanted.items() if not self.is_copy(name, own)}
        if not missing:  # under a pod's limit, asking for the free space walks its whole disk
            return
        size = sum(version.size for version in missing.values())
        if (free := volumes.free_bytes(self.folder)) is not None and size > free:
            raise TrainerError(
                f"The disk is full, or would be: {self.store.url} needs {format_bytes(size)} in "
                f"{places.root()}, and {format_bytes(free)} is free.",
                "Free some space, or give the cache a larger volume.",
            )
        if size > _WORTH_SAYING:
            log.info(
                "Downloading %s of %s, %s.",
                *(counted(len(missing), "file"), self.store.url, format_bytes(size)),
            )
        small = {name: own for name, own in missing.items() if own.size <= PART_BYTES}
        with ThreadPoolExecutor(_SMALL_FILES_AT_ONCE) as pool:
            list(pool.map(self._download, small, small.values()))
        for name in missing.keys() - small.keys():
            self._download(name, missing[name])

    def _download(self, name: str, version: Version) -> None:
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        with files.writing_file(path) as unfinished, unfinished.open("wb") as file:
            self.store.download(name, version, file, PATIENCE)
        self.note(name, path.stat(), version)

    def _noted(self, name: str) -> Any:
        if name not in self._read:
            self._read[name] = {}
            with suppress(OSError, ValueError):
                self._read[name] = dict(json.loads(self._note_path(name).read_bytes()))
        return self._read[name]

    def _note_path(self, name: str) -> Path:
        return self._notes / files.sha256_json(str(self.folder / name))


def _identity(status: os.stat_result) -> list[int]:
    """Without the ctime, which also changes when a run renames or deletes the file."""
    return [status.st_ino, status.st_size, status.st_mtime_ns]


@contextmanager
def copies_of_input(url: str, tree: str = places.INPUTS) -> Iterator[Copies]:
    """The cached copies of an input. Other processes that want its bucket wait meanwhile."""
    store, notes = Store(url), places.root() / "notes"
    with files.sole_writer(notes / f"{tree}-{store.scheme}-{store.bucket}"):
        yield Copies(store, places.local_copy(url, tree), notes)


def while_unchanged(read: Callable[[], T], url: str) -> T:
    """Call `read`, and again if an object changed between its listing and its download."""
    for _ in range(_READINGS):
        with suppress(ConflictError):
            return read()
    raise TrainerError(f"{url} keeps changing while it is downloaded.", "Try again later.")


def list_or_find(store: Store, patience: float = PATIENCE) -> dict[str, Version]:
    """The objects below a URL, or else the object that it names, under the name ""."""
    failure: TrainerError = InputError(
        f"{store.url} does not exist.", "Give an object, or the whole name of a folder."
    )
    try:
        if listed := retrying(store.list, patience):
            return listed
    except StoreRefusedError as error:  # keys may be good for one object, and not for a listing
        failure = error
    with suppress(StoreRefusedError):
        if store.key("") and (itself := retrying(partial(store.stat, ""), patience)):
            return {"": itself}
    raise failure


def fetch(url: str, choose: Callable[[dict[str, Version]], Mapping[str, Version]]) -> Path:
    """Download an object, or those that `choose` picks of a folder's. Returns where they are."""

    def read(copies: Copies) -> Path:
        listed = list_or_find(copies.store)
        wanted = listed if "" in listed else choose(listed)
        copies.remove_outdated(listed)
        copies.download(wanted)
        if "" not in listed:
            copies.folder.mkdir(parents=True, exist_ok=True)
        return copies.folder

    with copies_of_input(url) as copies:
        return while_unchanged(partial(read, copies), url)


@contextmanager
def writing_to(
    url: str, may_replace: Callable[[str], bool], is_last: Callable[[str], bool]
) -> Iterator[Path]:
    """Yield a folder that stands for a URL, and upload what the block has changed in it.

    It starts with those of the URL's own objects that the block `may_replace`.
    """
    store, place = Store(url), places.output_place(url)
    with files.sole_writer(place), ExitStack() as stack:
        stack.callback(shutil.rmtree, place / store.scheme, ignore_errors=True)
        shutil.rmtree(place / store.scheme, ignore_errors=True)  # what a kill has left
        folder = place.joinpath(*split_url(url))
        copies = Copies(store, folder, place / "notes")
        before = {name: own for name, own in copies.list().items() if "/" not in name}
        before = {name: own for name, own in before.items() if may_replace(name)}
        while_unchanged(partial(copies.download, before), url)
        folder.mkdir(parents=True, exist_ok=True)
        yield folder
        names = [path.name for path in folder.iterdir() if path.is_file()]
        for name in before.keys() - names:
            retrying(partial(store.delete, name), PATIENCE)
        for name in sorted(names, key=is_last):
            if not (name.startswith(".") or copies.is_copy(name, before.get(name))):
                with (folder / name).open("rb") as file:
                    size = os.fstat(file.fileno()).st_size
                    retrying(partial(store.upload, name, file, size), PATIENCE)
