"""A model's repository on the hub, with errors that say which thing went wrong."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, constants
from huggingface_hub.errors import RepositoryNotFoundError

from trainer.errors import InputError, TrainerError, first_line
from trainer.models import hub

LOG_IN = "Set HF_TOKEN to a token that may write, or run: hf auth login"
_SECONDS_FOR_AN_UPLOADS_ANSWER = 600


@dataclass(frozen=True)
class State:
    is_private: bool
    commit: str | None
    files: list[str]


class Repository:
    def __init__(self, name: str, token: str) -> None:
        hub.limit_waiting()
        self._name, self._token = name, token
        self._api = HfApi(os.environ.get("HF_ENDPOINT", "").rstrip("/") or None, token)

    def state(self) -> State | None:
        """What is there now, or None if the repository does not exist."""
        with self._explained():
            self._api.whoami()  # to a bad token, the hub says that no private repository exists
            try:
                info = self._api.model_info(self._name)
            except RepositoryNotFoundError:
                return None
        return State(bool(info.private), info.sha, [own.rfilename for own in info.siblings or ()])

    def create(self, *, is_private: bool) -> State:
        """Create it, and return what the hub says of it: another may have been quicker."""
        with self._explained():
            self._api.create_repo(self._name, private=is_private, exist_ok=True)
        if (state := self.state()) is None:
            raise TrainerError(f"The hub does not show {self._name}, which was just created.")
        return state

    def commit(
        self,
        files: Mapping[str, bytes | Path],
        deleted: Sequence[str],
        parent: str | None,
        check: Callable[[], None],
    ) -> tuple[str, str]:
        """Upload, call `check`, and make one commit on top of `parent`. Returns its id and URL."""
        with self._explained(), _patiently():
            added = [CommitOperationAdd(name, content) for name, content in files.items()]
            self._api.preupload_lfs_files(self._name, added, free_memory=False)
            check()
            made = self._api.create_commit(
                self._name,
                [*added, *map(CommitOperationDelete, deleted)],
                commit_message="Upload with trainer push",
                parent_commit=parent,
            )
        return made.oid, made.commit_url.rpartition("/commit/")[0]

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (TrainerError, MemoryError):
            raise
        except Exception as error:  # the client raises many types
            raise self._explain(error) from None

    def _explain(self, error: Exception) -> TrainerError:
        cannot, statuses = f"Cannot push to {self._name}", hub.statuses_of(error)
        if 401 in statuses:
            return InputError(f"{cannot}: the hub refuses your token.", LOG_IN)
        if 403 in statuses:
            return InputError(
                f"{cannot}: your token may not write there, or the account has no room.",
                "Check the owner's name, the token's permissions and the account's storage.",
            )
        if statuses & {409, 412}:
            return TrainerError(
                f"{cannot}: it was changed meanwhile.", "Give the same command again."
            )
        if hub.is_unreachable(error):
            return TrainerError(
                f"{cannot}: the hub is unreachable, or busy.",
                "Check the network, HF_ENDPOINT and HF_HUB_OFFLINE, and try again.",
            )
        said = " ".join(str(getattr(error, "server_message", None) or error).split())
        cause = said.replace(self._token, "***")[:400] or first_line(error)
        is_input = isinstance(error, ValueError) or statuses & {400, 404, 422}
        return (InputError if is_input else TrainerError)(f"{cannot}: {cause}")


@contextmanager
def _patiently() -> Iterator[None]:
    """Raise the timeout of `hub.limit_waiting`: the hub answers a large upload only slowly."""
    usual = constants.HF_HUB_DOWNLOAD_TIMEOUT
    constants.HF_HUB_DOWNLOAD_TIMEOUT = max(usual, _SECONDS_FOR_AN_UPLOADS_ANSWER)
    try:
        yield
    finally:
        constants.HF_HUB_DOWNLOAD_TIMEOUT = usual
