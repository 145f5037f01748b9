"""The files in which a call's tables and functions reach its command. They are named by content."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from trainer.errors import InputError
from trainer.storage import files, volumes

_FOLDER = "python"


@dataclass
class Written:
    """A folder to fill. Afterwards `folder` is where its files have gone."""

    folder: Path


@contextmanager
def keeping() -> Iterator[Written]:
    """Yield an empty folder, and then keep its files in the cache, for this user alone."""
    if (cache := volumes.lasting_cache()) is None:
        raise InputError(
            "Data and functions are passed through the cache, and there is no writable one.",
            "Set XDG_CACHE_HOME, or in an image mount /cache. Or give files.",
        )
    (cache / _FOLDER).mkdir(parents=True, exist_ok=True)
    written = Written(temporary := Path(tempfile.mkdtemp(prefix=".", dir=cache / _FOLDER)))
    try:
        yield written
        paths = sorted(temporary.iterdir())
        digest = files.sha256_json({path.name: files.sha256_file(path) for path in paths})
        written.folder = temporary.with_name(digest[:16])
        written.folder.mkdir(mode=0o700, exist_ok=True)
        for path in paths:
            # One that a live run reads is left alone.
            target = written.folder / path.name
            if not (target.exists() and files.sha256_file(target) == files.sha256_file(path)):
                path.replace(target)
    finally:
        shutil.rmtree(temporary, ignore_errors=True)
