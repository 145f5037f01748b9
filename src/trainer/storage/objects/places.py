"""Where on this machine the copies of stored objects are. Each such path tells its URL."""

import os
import re
from pathlib import Path

from trainer.errors import InputError
from trainer.settings.image import image_name
from trainer.settings.urls import SCHEMES, is_url, split_url
from trainer.storage.files import sha256_json
from trainer.storage.volumes import STORES, is_mounted, lasting_cache

# Records have a tree of their own, so that reading them never waits for a long download.
INPUTS, RECORDS = "inputs", "records"
_BELOW_ROOT = rf"/(?:{INPUTS}|{RECORDS}|(?:run|out)-\w+)/({'|'.join(SCHEMES)})/"
_in_use: set[Path] = set()


def root() -> Path:
    """The folder for all that is copied from and to stores."""
    cache = lasting_cache()
    if cache is None and image_name():
        places = [Path(place) for place in ("/output", "/cache", "/tmp")]
        places.sort(key=lambda place: not is_mounted(place))
        cache = next((place / ".cache" for place in places if os.access(place, os.W_OK)), None)
    if cache is None:
        raise InputError(
            "An object store needs a local folder to work in, and none is writable.",
            "Mount one at /cache, or leave out --read-only."
            if image_name()
            else "Set XDG_CACHE_HOME to one.",
        )
    _in_use.add(folder := cache.resolve() / STORES)
    return folder


def local_copy(url: str, tree: str = INPUTS) -> Path:
    """Where an input is downloaded to."""
    return root().joinpath(tree, *url_parts(url))


def working_place(url: str) -> Path:
    """The folder that holds a run's working folder, and the notes on it."""
    return root() / f"run-{sha256_json(url_parts(url))[:16]}"


def output_place(url: str) -> Path:
    """The folder in which a command that does not train prepares what it will upload."""
    return root() / f"out-{sha256_json(url_parts(url))[:16]}"


def working_folder(url: str) -> Path:
    """The run folder in which a run works whose --out is this URL."""
    return working_place(url).joinpath(*url_parts(url))


def local_path(place: str) -> Path:
    """A path itself, or where a URL is downloaded to."""
    return local_copy(place) if is_url(place) else Path(place)


def as_urls(text: str) -> str:
    """The text with each path of a local copy replaced by its URL."""
    for folder in list(_in_use):
        text = re.sub(re.escape(str(folder)) + _BELOW_ROOT, r"\1://", text)
    return text


def url_parts(url: str) -> tuple[str, str, str]:
    try:
        return split_url(url)
    except ValueError as error:
        raise InputError(f"That must be {error}.") from None
