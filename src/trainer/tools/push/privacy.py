"""Keeps local paths, buckets and secrets out of what is pushed.

Where libraries are known to note them, they are taken out. Anywhere else they are refused.
"""

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from trainer.errors import InputError, first_line
from trainer.reporting.short_paths import short_names, short_path
from trainer.runs.folder import ADAPTER_CONFIG
from trainer.runs.manifest import Manifest
from trainer.settings import values
from trainer.settings.declare import Declaration
from trainer.settings.secrets import names_a_secret
from trainer.settings.sources import SOURCES, paths_of
from trainer.settings.urls import SCHEMES, is_url

BASE_KEY = "base_model_name_or_path"
_PATH_KEY = re.compile(r"(.*_)?(path|file|dir)")
_OF_PATHS = (values.PATH, values.PATH_OR_URL, values.TOKENIZER, SOURCES)
_TOKEN_KEYS = ("token", "use_auth_token", "hf_token")
_SHORTEST_SECRET = 12  # a shorter one may be any word
_BUCKET = rf"\b(?:{'|'.join(SCHEMES)})://[\w.-]+"
_PATTERNS = {
    "a token of the hub": re.compile(r"\bhf_[A-Za-z0-9]{30,}"),
    "a URL with a password": re.compile(r"\w://[^\s/:@]+:[^\s/@]+@"),
    "the URL of a bucket": re.compile(_BUCKET),
}


def cleaned_config(name: str, content: bytes, base: str | None) -> bytes:
    """A JSON file of settings without paths and tokens. One that has none keeps its bytes."""
    try:
        config = json.loads(content)
    except ValueError as error:
        raise InputError(f"{name} is damaged: {first_line(error)}") from None
    cleaned = _without_paths(config)
    if base and name == ADAPTER_CONFIG:
        cleaned[BASE_KEY] = base
    return content if cleaned == config else _as_json(cleaned)


def cleaned_manifest(run: Manifest, declared: Mapping[str, Declaration]) -> bytes:
    """run.json with its paths and URLs shortened, also where a sentence has one."""
    manifest, short = run.as_json(), short_names(run, declared)
    given = {  # which may be relative
        path
        for settings in (run.settings, *(origin["settings"] for origin in run.origins))
        for name, own in declared.items()
        if own.parser in _OF_PATHS
        for path in paths_of(settings.get(name))
    }
    paths = sorted(paths_in(manifest) | given, key=len, reverse=True)

    def clean(value: Any) -> Any:
        if isinstance(value, dict):
            return {clean(key): clean(own) for key, own in value.items()}
        if isinstance(value, list):
            return [*map(clean, value)]
        for path in paths if isinstance(value, str) else ():
            value = value.replace(path, short(path))
        return value

    return _as_json(clean(manifest))


def paths_in(value: Any) -> set[str]:
    """The absolute paths and the URLs among the values of some JSON."""
    if isinstance(value, dict | list):
        inner = value.values() if isinstance(value, dict) else value
        return {path for own in inner for path in paths_in(own)}
    return {value} if isinstance(value, str) and _is_place(value) else set()


class Guard:
    """Refuses a file that holds a secret of this environment, or one of the given places."""

    def __init__(self, places: Iterable[str], token: str | None) -> None:
        secrets = {
            f"the value of {name}": value
            for name, value in os.environ.items()
            if names_a_secret(name)
        }
        secrets["your token for the hub"] = token or ""
        self._secrets = {what: own for what, own in secrets.items() if len(own) >= _SHORTEST_SECRET}
        # A path of one part, such as /data, tells nothing and is also ordinary text.
        self._places = sorted(filter(_is_place, {*places, os.path.expanduser("~")}))

    def check_text(self, name: str, content: bytes, *, is_vocabulary: bool = False) -> None:
        text = content.decode(errors="replace")
        found = [what for what, secret in self._secrets.items() if secret in text]
        if not is_vocabulary:  # whose tokens may look like anything
            found += [what for what, pattern in _PATTERNS.items() if pattern.search(text)]
            found += [
                f"the path {place}"
                for place in self._places
                if re.search(rf"(?<![\w.]){re.escape(place)}", text)
            ]
        if found:
            raise _refusal(name, found[0])

    def check_weights(self, path: Path) -> None:
        """Check the metadata of a safetensors or GGUF file."""
        try:
            texts = [*_metadata(path)]
        except Exception as error:  # each library has errors of its own
            raise InputError(f"{path} is damaged: {first_line(error)}") from None
        for key, text in texts:
            self.check_text(f"{key} in {path.name}", text.encode(errors="replace"))
            if _is_place(text):
                raise _refusal(f"{key} in {path.name}", f"the path {text}")


def _refusal(name: str, what: str) -> InputError:
    return InputError(f"{name} holds {what}, so nothing was pushed.", "Take it out of that file.")


def _metadata(path: Path) -> Iterator[tuple[str, str]]:
    if path.suffix == ".gguf":
        import gguf

        for key, field in gguf.GGUFReader(path).fields.items():
            if field.types == [gguf.GGUFValueType.STRING]:
                yield key, field.contents()
    else:
        from safetensors import safe_open

        with safe_open(path, "numpy") as file:
            yield from (file.metadata() or {}).items()


def _is_place(text: str) -> bool:
    return is_url(text) or re.fullmatch(r"~?/[^/\s]+/[^\n]+", text) is not None


def _without_paths(value: Any, key: str = "") -> Any:
    if isinstance(value, dict):
        return {
            name: _without_paths(own, name)
            for name, own in value.items()
            if not (name in _TOKEN_KEYS and isinstance(own, str))
        }
    if isinstance(value, list):
        return [_without_paths(own, key) for own in value]
    if (
        isinstance(value, str)
        and _PATH_KEY.fullmatch(key)
        and (short := short_path(value)) != value
    ):
        return f"./{short}"  # or it could be taken for a stranger's model on the hub
    return value


def _as_json(content: Any) -> bytes:
    return (json.dumps(content, indent=2) + "\n").encode()
