"""The local folders that --out and --resume PATH stand for, which may be URLs."""

import os
from pathlib import Path

from trainer.settings.training import TrainSettings
from trainer.settings.urls import is_url, key_below
from trainer.storage.objects import places


def out_folder(settings: TrainSettings) -> Path:
    """The run's folder. For a URL, a command that only reports has a copy of its own."""
    if is_url(settings.out) and not settings.only_reports:
        return places.working_folder(settings.out)
    return places.local_path(settings.out)


def start_folder(place: str, settings: TrainSettings) -> Path:
    """Where --resume PATH is, or will be once it is downloaded."""
    if (key := key_below(place, settings.out)) is not None:
        return out_folder(settings) / key
    return places.local_path(place).resolve()


def origin_path(path: Path, out: Path) -> str:
    """A --resume PATH as the run in `out` records it.

    It is relative when inside, so that the command can be retried after the folder has moved.
    """
    path, out = path.resolve(), out.resolve()
    return os.path.relpath(path, out) if path.is_relative_to(out) else places.as_urls(str(path))
