"""Writing files so that a kill or a power cut leaves the old content or the new, never a mix."""

import fcntl
import hashlib
import json
import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from trainer.storage.claims import require_claim

_PARTIAL, _REPLACED = ".partial", ".replaced"

log = logging.getLogger(__name__)


def sha256_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def sha256_json(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def sync(path: Path) -> None:
    """Flush a file, or the entries of a folder, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        if not path.is_dir():  # some network volumes cannot sync a folder
            raise
    finally:
        os.close(descriptor)


def write_json(path: Path, value: object) -> None:
    write_text(path, json.dumps(value, indent=2, allow_nan=False) + "\n")


def write_text(path: Path, text: str) -> None:
    with writing_file(path) as partial:
        partial.write_text(text, encoding="utf-8", errors="replace")


@contextmanager
def writing_file(path: Path) -> Iterator[Path]:
    """Yield where to write a file, which takes the place of `path` once it is whole."""
    partial = _hidden(path, _PARTIAL)
    require_claim(path)
    try:
        yield partial
        sync(partial)
        require_claim(path)
        partial.replace(path)
    finally:
        require_claim(path)
        partial.unlink(missing_ok=True)
    sync(path.parent)


@contextmanager
def writing_folder(path: Path) -> Iterator[Path]:
    """Yield an empty folder, which takes the place of `path` once it is whole."""
    partial, replaced = _hidden(path, _PARTIAL), _hidden(path, _REPLACED)
    _remove_leftover(partial)
    require_claim(path)
    partial.mkdir(parents=True)
    try:
        yield partial
        require_claim(path)
        # safetensors writes private files, which the host's user could not read from a volume.
        usual_mode = partial.stat().st_mode & 0o666
        for file in partial.iterdir():
            if file.is_file():
                with suppress(OSError):
                    file.chmod(usual_mode)
            sync(file)
        sync(partial)
        if path.exists():
            rename(path, replaced)
        rename(partial, path)
        sync(path.parent)
        _remove_leftover(replaced)
    finally:
        _remove_leftover(partial)


def remove_folder(path: Path) -> None:
    """Remove a folder in such a way that it is never seen half gone."""
    if path.exists():
        doomed = _hidden(path, _PARTIAL)
        _remove_leftover(doomed)
        rename(path, doomed)
        shutil.rmtree(doomed)


def rename(path: Path, target: Path) -> None:
    require_claim(target)
    path.rename(target)


def surviving_copy(path: Path) -> Path:
    """Where a folder's content is, given that `writing_folder` may have been killed mid-swap."""
    replaced = _hidden(path, _REPLACED)
    return replaced if not path.exists() and replaced.exists() else path


def recover_folder(path: Path) -> None:
    """Clean up after a `writing_folder` or `remove_folder` that was killed."""
    if (survivor := surviving_copy(path)) != path:
        rename(survivor, path)
    for suffix in (_PARTIAL, _REPLACED):
        _remove_leftover(_hidden(path, suffix))


@contextmanager
def sole_writer(folder: Path) -> Iterator[None]:
    """Make a folder and lock it. Other jobs that share the cache wait, then use the result."""
    require_claim(folder)
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            log.info("Waiting for another process that is writing to %s.", folder)
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        except OSError:
            pass  # no locks on this volume: the checksums still catch a collision
        yield
    except BaseException:
        require_claim(folder)
        if is_new:
            with suppress(OSError):
                folder.rmdir()
        raise
    finally:
        os.close(descriptor)


def partial_path(path: Path) -> Path:
    """Where a file is written until it is whole."""
    return _hidden(path, _PARTIAL)


def final_path(partial: Path) -> Path:
    """The path that a file or folder which is being written will get."""
    return partial.with_name(partial.name[1:].removesuffix(_PARTIAL))


def _remove_leftover(folder: Path) -> None:
    require_claim(folder)
    shutil.rmtree(folder, ignore_errors=True)


def _hidden(path: Path, suffix: str) -> Path:
    return path.with_name(f".{path.name}{suffix}")
