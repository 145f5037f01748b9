"""URLs of object stores, which stand in the place of paths."""

import re
from pathlib import Path

SCHEMES = ("s3", "gs", "az")
_ANY_SCHEME = re.compile(r"[A-Za-z][A-Za-z0-9+]*://")
_BUCKET = re.compile(r"\w[\w.-]*", re.ASCII)


def is_url(text: object) -> bool:
    return isinstance(text, str) and text.startswith(tuple(f"{name}://" for name in SCHEMES))


def has_scheme(text: str) -> bool:
    """Whether it is a URL of any kind, which would otherwise be taken for a folder such as s3:."""
    return bool(_ANY_SCHEME.match(text))


def split_url(url: str) -> tuple[str, str, str]:
    """The scheme, the bucket and the key. A ValueError has the rest of "... must be"."""
    scheme, _, rest = url.partition("://")
    bucket, *parts = rest.rstrip("/").split("/")
    if scheme not in SCHEMES:
        raise ValueError("a path, or a URL that starts with s3://, gs:// or az://")
    is_key = all(part not in ("", ".", "..") and part.isprintable() for part in parts)
    if not (_BUCKET.fullmatch(bucket) and is_key):
        raise ValueError(f"a URL such as {scheme}://bucket/folder, with no keys and no empty part")
    return scheme, bucket, "/".join(parts)


def without_secrets(text: str) -> str:
    """The text, less any name, password or query that it has as a URL."""
    return re.sub(r"(?<=://).*@|(?<=\?).*", "...", text) if has_scheme(text) else text


def joined(place: str, name: str) -> str:
    """A name below a path or a URL."""
    return f"{place.rstrip('/')}/{name}" if is_url(place) else str(Path(place, name))


def key_below(url: str, folder: str) -> str | None:
    """The rest of the URL after the folder's, or None if it does not lie in that folder."""
    own, top = f"{url.rstrip('/')}/", f"{folder.rstrip('/')}/"
    return own.removeprefix(top).rstrip("/") if is_url(url) and own.startswith(top) else None
