"""Loading by name from the Hugging Face hub, with errors that say which thing went wrong."""

import errno
import functools
import os
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from trainer.errors import InputError, TrainerError, first_line
from trainer.host.faults import system_error
from trainer.runs.folder import CARD

SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken"]
_NETWORK_ERRORS = {
    "ConnectionError",
    "TimeoutError",
    "TransportError",
    "OfflineModeIsEnabled",
    "LocalEntryNotFoundError",
}
_unanswered = threading.Event()  # set while the latest request has had no answer but an outage


def is_hub_name(name: str) -> bool:
    return re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name) is not None


def download(name: str, revision: str | None, patterns: list[str], kind: str = "model") -> Path:
    """Download the files that match `patterns`, and return the cache's folder for that commit."""
    from huggingface_hub import snapshot_download

    limit_waiting()
    with loading(f"the {kind} {name}"):
        folder = Path(snapshot_download(name, revision=revision, allow_patterns=patterns))
    if kind == "model" and not _unanswered.is_set():
        _try_to_download_card(name, folder.name)
    return folder


def _try_to_download_card(name: str, commit: str) -> None:
    """Download the card, for its licence. A model cached without it still opens offline."""
    import huggingface_hub as hub
    from huggingface_hub.errors import RemoteEntryNotFoundError

    with suppress(Exception):
        if hub.try_to_load_from_cache(name, CARD, revision=commit) is None:
            with suppress(RemoteEntryNotFoundError):  # asked first, since a download would retry
                hub.get_hf_file_metadata(hub.hf_hub_url(name, CARD, revision=commit))
            hub.hf_hub_download(name, CARD, revision=commit)  # the cache notes an absent one too


def download_files(name: str, revision: str | None, files: list[str]) -> None:
    """Download files into the cache's folder for that commit, skipping any that the hub lacks.

    `download` needs a listing, and where that fails it returns what is cached, with no error.
    """
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import RemoteEntryNotFoundError

    limit_waiting()
    for file in files:
        with loading(f"the model {name}"), suppress(RemoteEntryNotFoundError):
            hf_hub_download(name, file, revision=revision)


@functools.cache
def limit_waiting() -> None:
    """Give every request to the hub a timeout.

    The hub's client would wait for ever for a server that accepts a request and never answers.
    """
    import huggingface_hub as hub
    from huggingface_hub.utils._http import default_client_factory

    def with_limits(request: Any) -> None:
        seconds = hub.constants.HF_HUB_DOWNLOAD_TIMEOUT
        given = request.extensions.get("timeout", {})
        stages = ("connect", "read", "write")
        request.extensions["timeout"] = given | {key: given.get(key) or seconds for key in stages}

    def note_answer(response: Any) -> None:
        if response.status_code < 429:
            _unanswered.clear()

    def client() -> Any:
        made = default_client_factory()
        made.event_hooks["request"] += [with_limits, lambda _: _unanswered.set()]
        made.event_hooks["response"].append(note_answer)
        return made

    hub.set_client_factory(client)


@contextmanager
def loading(what: str) -> Iterator[None]:
    """Turn what the libraries raise while they fetch and open `what` into a user's error."""
    try:
        yield
    except (TrainerError, MemoryError):
        raise
    except Exception as error:  # the libraries raise many types, and bare Exception too
        raise _explain(what, error) from None


def statuses_of(error: BaseException) -> set[int]:
    """The HTTP statuses behind an error."""
    return {getattr(getattr(own, "response", None), "status_code", 0) for own in _causes(error)}


def is_unreachable(error: BaseException) -> bool:
    return bool(_kinds(error) & _NETWORK_ERRORS) or max(statuses_of(error)) >= 429


def _causes(error: BaseException) -> list[BaseException]:
    causes = [error]
    while (cause := causes[-1].__cause__ or causes[-1].__context__) and cause not in causes:
        causes.append(cause)
    return causes


def _kinds(error: BaseException) -> set[str]:
    # By name, since the HTTP client behind these classes changes between hub releases.
    return {base.__name__ for cause in _causes(error) for base in type(cause).__mro__}


def _explain(what: str, error: BaseException) -> BaseException:
    kinds, statuses = _kinds(error), statuses_of(error)
    token = "HF_TOKEN is set" if os.environ.get("HF_TOKEN") else "set HF_TOKEN"
    if "trust_remote_code" in str(error):
        return InputError(
            f"Cannot load {what}: it needs Python code that comes with it.",
            "Read that code, and if you trust it pass --trust-remote-code.",
        )
    if "GatedRepoError" in kinds:
        return InputError(
            f"Cannot load {what}: it is gated.",
            f"Accept its terms on huggingface.co, with the account of your token ({token}).",
        )
    if "RevisionNotFoundError" in kinds:
        return InputError(f"Cannot load {what}: the hub has no such revision.", "Check --revision.")
    if statuses & {401, 403, 404} or "DatasetNotFoundError" in kinds:
        return InputError(
            f"Cannot load {what}: there is no such folder, and the hub has no such name or does "
            "not give it out.",
            f"Check the spelling. A private one needs a token that may read it ({token}).",
        )
    if is_unreachable(error):
        return TrainerError(
            f"Cannot load {what}: the hub is unreachable, and it is neither a folder nor cached.",
            "Check the network and HF_HUB_OFFLINE, or download it elsewhere and give its folder.",
        )
    if system_error(error) not in (None, errno.ENOENT):
        return error  # a fault of the disk, not of the input
    return InputError(f"Cannot load {what}: {first_line(error)}")
