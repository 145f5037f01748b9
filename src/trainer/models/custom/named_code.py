"""Importing and running a function or class that the command names."""

import importlib
import importlib.util
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import reduce
from pathlib import Path
from typing import Any, cast

import trainer
from trainer.errors import InputError, TrainerError, first_line, suggest
from trainer.host.faults import explain_fault
from trainer.storage.files import sha256_file, sha256_json

# Without importing it, which a process that only runs rewards would wait for.
_TORCH_FILE: str = cast(Any, importlib.util.find_spec("torch")).origin
# How the file names of frames outside the user's code begin: generated code, this package, torch
# and the standard library.
_NOT_THE_USERS = (
    "<",
    *(os.path.dirname(file) + os.sep for file in (trainer.__file__, _TORCH_FILE, os.__file__)),
)


class NamedCode:
    """The user's `function`, which `flag` names as FILE.py:NAME or MODULE:NAME."""

    def __init__(self, spec: str, flag: str) -> None:
        self.spec = spec
        place, _, name = spec.rpartition(":")
        with self.running("Importing it", InputError):
            module = _import(place, flag)
        try:
            self.function: Callable[..., Any] = reduce(getattr, name.split("."), module)
        except AttributeError:
            raise InputError(f"{place} has no {name}.", suggest(name, dir(module))) from None
        file = getattr(module, "__file__", None)
        self.sha256 = sha256_json([name, file and sha256_file(Path(file))])

    @contextmanager
    def running(self, what: str, kind: type[TrainerError]) -> Iterator[None]:
        """Turn an error in the user's code into a `kind` that names their last line that ran."""
        try:
            yield
        except (Exception, SystemExit) as error:
            if isinstance(error, TrainerError) or (kind is TrainerError and explain_fault(error)):
                raise
            frames = traceback.extract_tb(error.__traceback__)
            own = [frame for frame in frames if not frame.filename.startswith(_NOT_THE_USERS)]
            where = f" at {own[-1].filename}, line {own[-1].lineno}" if own else ""
            raise kind(
                f"{self.spec}: {what} failed{where}: {type(error).__name__}: {first_line(error)}"
            ) from None


def _import(place: str, flag: str) -> Any:
    sys.dont_write_bytecode = True  # no __pycache__ beside the user's files
    if not place.endswith(".py"):
        sys.path.append(os.getcwd())
        return importlib.import_module(place)
    path = Path(place).resolve()
    spec = importlib.util.spec_from_file_location(f"_factory_{path.stem}", path)
    if not (path.is_file() and spec and spec.loader):
        raise InputError(
            f"{flag}: {place} does not exist.", "In a container it must be a mounted path."
        )
    # Last on the path, so that a tokenizers.py or the like beside it shadows no library.
    sys.path.append(str(path.parent))
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
