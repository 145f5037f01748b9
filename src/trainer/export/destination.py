"""Writes an export's files, which appear together once all are complete, or not at all."""

import filecmp
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from trainer.errors import InputError, TrainerError
from trainer.host.signals import StopRequest
from trainer.progress import Display
from trainer.storage import files
from trainer.storage.claims import require_claim
from trainer.storage.volumes import free_bytes
from trainer.units import format_bytes


class Destination:
    """The folder of an export in progress. Files have temporary names until it ends."""

    def __init__(
        self, folder: Path, display: Display, check_stop: Callable[[], None], *, overwrite: bool
    ) -> None:
        self._folder = folder
        self._display = display
        self._check_stop = check_stop
        self._overwrite = overwrite
        self.paths: list[Path] = []
        self.outdated: list[Path] = []

    def begin(self, name: str) -> Path:
        """Create the empty temporary file for `name`, and return its path.

        Files get their final names in the order in which they were begun.
        """
        path = self._folder / name
        if path.exists() and not path.is_file():
            raise InputError(f"{path} exists, and is not a file.", "Choose another --out.")
        self.paths.append(path)
        partial = files.partial_path(path)
        require_claim(path)
        partial.unlink(missing_ok=True)
        partial.touch()
        return partial

    def write(self, name: str, content: bytes) -> None:
        self.begin(name).write_bytes(content)
        self._require_no_loss(self._folder / name)

    @contextmanager
    def temporary(self, name: str) -> Iterator[Path]:
        """Yield where the file `name` lies once it is begun. It is deleted, never put in place."""
        path = self._folder / name
        try:
            yield files.partial_path(path)
        finally:
            self.paths = [own for own in self.paths if own != path]
            require_claim(path)
            files.partial_path(path).unlink(missing_ok=True)

    @contextmanager
    def written_by_another(self, name: str, label: str) -> Iterator[None]:
        """A context in which another program fills a file that was begun. Keep calling `check`."""
        with self._display.working(label, None):
            yield
        self._require_no_loss(self._folder / name)

    def check(self, after_seconds: float = 0) -> None:
        """Raise if the export must end: on a stop request, or if the folder is no longer ours."""
        time.sleep(after_seconds)
        self._check_stop()
        require_claim(self._folder)

    def leave_out(self, name: str) -> None:
        """Mark an earlier export's file for removal, unless this export writes that name too.

        It would be mistaken for a part of this export. Removing it needs --overwrite.
        """
        if (path := self._folder / name).is_file() and path not in self.paths:
            if not self._overwrite:
                raise _taken(path)
            self.outdated.append(path)

    def append(self, name: str, blocks: Iterable[bytes | memoryview], size: int) -> None:
        """Append blocks of `size` bytes in total to a file that was begun."""
        path = self._folder / name
        partial = files.partial_path(path)
        if path.exists() and path.stat().st_size != partial.stat().st_size + size:
            self._require_no_loss(path)
        if (free := free_bytes(self._folder)) is not None and free < size:
            raise TrainerError(
                f"{path} needs {format_bytes(size)}, and its disk has {format_bytes(free)} free.",
                "Free some space, or choose a smaller --quantize.",
            )
        require_claim(path)
        with partial.open("ab") as file, self._display.working(f"Writing {name}", size) as advance:
            for block in blocks:
                self._check_stop()
                require_claim(path)
                advance(file.write(block))
        self._require_no_loss(path)

    def _require_no_loss(self, path: Path) -> None:
        """Refuse to replace a file with other content, unless --overwrite is given.

        Writing the same bytes again is allowed, so that a command can be retried.
        """
        if self._overwrite or not path.exists():
            return
        if not filecmp.cmp(path, files.partial_path(path), shallow=False):
            raise _taken(path)


def _taken(path: Path) -> InputError:
    return InputError(
        f"{path} exists, with other content.", "Choose another --out, or pass --overwrite."
    )


@contextmanager
def exporting_to(
    folder: Path, display: Display, stop: StopRequest, *, overwrite: bool
) -> Iterator[Destination]:
    """Lock the folder and yield a `Destination`, whose files are put in place on success."""
    destination = Destination(folder, display, stop.check, overwrite=overwrite)
    with files.sole_writer(folder), stop.when_checked():
        try:
            yield destination
            for path in destination.paths:
                files.sync(files.partial_path(path))
            for path in destination.outdated:
                path.unlink()
            for path in destination.paths:
                require_claim(path)
                files.partial_path(path).replace(path)
            files.sync(folder)
        finally:
            require_claim(folder)
            for path in destination.paths:
                files.partial_path(path).unlink(missing_ok=True)
