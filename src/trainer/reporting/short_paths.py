"""Paths and URLs cut to their last parts, for what gets published."""

from collections.abc import Collection, Mapping
from functools import partial
from pathlib import PurePosixPath

from trainer.reporting.command_line import Shorten
from trainer.runs.manifest import Manifest
from trainer.settings.declare import Declaration, Kind
from trainer.settings.sources import is_local, paths_of
from trainer.settings.urls import is_url

_Parts = tuple[str, ...]


def short_names(run: Manifest, declared: Mapping[str, Declaration]) -> Shorten:
    """A function that shortens the run's paths, and keeps enough to tell its inputs apart."""
    given = (run.settings.get(name) for name in declared if declared[name].kind is Kind.INPUT)
    paths = {
        _parts(path) for value in given if isinstance(value, str | list) for path in paths_of(value)
    }
    return partial(short_path, others=paths)


def short_path(name: str, others: Collection[_Parts] = ()) -> str:
    """The distinctive end of a path or a URL. What may be a name on the hub stays as it is."""
    parts = _parts(name)
    is_plain = len(parts) <= 2 and not name.startswith(("/", "..", "~"))
    if not is_url(name) and (is_plain or not is_local(name)):
        return name
    kept = 2 if parts[-1:] in (("model",), ("best",)) else 1
    while any(other != parts and other[-kept:] == parts[-kept:] for other in others):
        kept += 1
    return "/".join(parts[-kept:]) or "data"


def _parts(name: str) -> _Parts:
    """The names along a path, or along a URL after its bucket."""
    if is_url(name):
        name = name.partition("://")[2].partition("/")[2]
    return tuple(
        part for part in PurePosixPath(name).parts if part.strip("/") not in ("", "..", "~")
    )
