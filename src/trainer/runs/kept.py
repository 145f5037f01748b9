"""The run's `kept/` folder: files that are in a run's way, but are not ours to delete."""

import itertools
import logging
import re
from collections.abc import Collection, Sequence
from pathlib import Path

from trainer.storage import files
from trainer.storage.claims import require_claim

FOLDER = "kept"
# The names that a run writes, for a folder whose own list of files is lost.
_USUAL_FILES = re.compile(
    r"((adapter_)?config|generation_config|tokenizer|tokenizer_config|best|checkpoint|state"
    r"|segment|custom_model)\.json"
    r"|((adapter_)?model|optimizer)(-\d+-of-\d+(\.[0-9a-f]+)?)?\.safetensors(\.index\.json)?"
    r"|chat_template\.jinja"
)

log = logging.getLogger(__name__)


def is_usual(name: str) -> bool:
    """Whether runs write a file of this name into their checkpoints and models."""
    return bool(_USUAL_FILES.fullmatch(name))


def set_aside(run: Path, paths: Sequence[Path], why: str) -> None:
    """Move the paths into a new numbered folder in kept/, with a warning that says why."""
    if not paths:
        return
    numbered = (run / FOLDER / str(number) for number in itertools.count(1))
    target = next(folder for folder in numbered if not folder.exists())
    names = [path.relative_to(run) for path in paths]
    for name in names:
        require_claim(run)
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        files.rename(run / name, target / name)
    log.warning("Moved %s to %s: %s.", ", ".join(map(str, names)), target, why)


def rescue_foreign_files(run: Path, folder: Path, written: Collection[str] | None) -> None:
    """Set aside the files that no run wrote: people put conversions and notes beside a model."""
    foreign = [
        path
        for path in sorted(folder.glob("*"))
        if path.name not in (written or ()) and not is_usual(path.name)
    ]
    set_aside(run, foreign, "the folder is being removed, and no run wrote this")


def remove_written(run: Path, folder: Path, written: Collection[str] | None) -> None:
    """Delete a folder, after setting aside the files in it that no run wrote."""
    rescue_foreign_files(run, folder, written)
    files.remove_folder(folder)
