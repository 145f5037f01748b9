"""The order of a push: check everything, find or create the repository, and commit once."""

import logging
from typing import Any

from huggingface_hub import get_token
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

from trainer.errors import InputError, first_line
from trainer.host.signals import StopRequest
from trainer.progress import Display
from trainer.tools.push.contents import Contents, PushRequest
from trainer.tools.push.repository import LOG_IN, Repository, State

log = logging.getLogger(__name__)


def push(request: PushRequest, stop: StopRequest, display: Display) -> dict[str, Any]:
    stop.how_to_continue = "The hub has all of this push or none of it. Give the command again."
    for name in filter(None, (request.repository, request.base_model)):
        _require_hub_name(name)
    token = get_token()
    if not (token or request.is_dry_run):
        raise InputError("There is no token for the hub.", LOG_IN)
    contents, state = Contents(request, token), None
    commit = url = None
    if token:
        repository = Repository(request.repository, token)
        state = repository.state()
        if state is None and not request.is_dry_run:
            state = repository.create(is_private=not request.is_public)
    else:
        log.warning("There is no token, so the hub was not asked what the repository holds.")
    if state:
        _check_visibility(state, request)
    sizes, deleted = contents.sizes(), contents.outdated(state.files if state else [])
    if state and not request.is_dry_run:
        with display.working(f"Uploading to {request.repository}", None):
            commit, url = repository.commit(
                contents.files, deleted, state.commit, contents.require_unchanged
            )
    return {
        "repository": request.repository,
        "private": state.is_private if state else not request.is_public,
        "dry_run": request.is_dry_run,
        "files": sizes,
        "deleted": deleted,
        "bytes": sum(sizes.values()),
        "commit": commit,
        "url": url,
    }


def _require_hub_name(name: str) -> None:
    try:
        validate_repo_id(name)
    except ValueError as error:
        raise InputError(f"{name} is not OWNER/NAME.", first_line(error)) from None
    if "/" not in name:
        raise InputError(f"{name} is not OWNER/NAME.", "The owner is your account or organization.")


def _check_visibility(state: State, request: PushRequest) -> None:
    """Refuse to publish unasked. Nor is a repository made public, with all of its history."""
    if not (state.is_private or request.is_public):
        raise InputError(
            f"{request.repository} is public, so nothing was pushed.",
            "Pass --public to publish there, or choose another name.",
        )
    if state.is_private and request.is_public:
        log.warning(
            "%s exists and stays private. Its settings on the hub can make it public.",
            request.repository,
        )
