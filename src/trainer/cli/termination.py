"""A command's final message: in its log, and where `kubectl describe pod` shows it."""

import json
import logging
import os
from contextlib import suppress
from pathlib import Path

from trainer.cli.output import Output, in_words
from trainer.errors import EXIT_BAD_INPUT, EXIT_STOPPED, Stopped, TrainerError
from trainer.host.signals import StopRequest
from trainer.runs.folder import MANIFEST
from trainer.storage.ephemeral import over_limit
from trainer.storage.json_files import DamageError, read_json
from trainer.storage.objects.places import as_urls

_MAX_BYTES = 4096
_STATUSES = {0: "finished", EXIT_BAD_INPUT: "refused", EXIT_STOPPED: "stopped"}


log = logging.getLogger(__name__)


def conclude(error: TrainerError | Stopped | None, stop: StopRequest, output: Output) -> int:
    """Report how the command ended, and return its exit status."""
    output.display.close()
    status, message = 0, ""
    if isinstance(error, Stopped):
        stop.failure = stop.failure or over_limit()
        error = stop.failure or error
    if isinstance(error, Stopped):
        status, message = EXIT_STOPPED, f"Stopped by {error}. {stop.how_to_continue}"
        log.info("%s", message)
    elif error:
        status, message = error.exit_status, in_words(error)
        log.error("%s", message)
    _write_termination_log(status, message, output.out)
    return status


def _write_termination_log(exit_status: int, message: str, out: Path | None) -> None:
    named = os.environ.get("TRAINER_TERMINATION_LOG")
    path = Path(named or "/dev/termination-log")
    if not (named or path.is_file()):
        return
    facts: dict[str, object] = {"status": _STATUSES.get(exit_status, "failed")}
    facts["exit_status"] = exit_status
    facts |= {"out": as_urls(str(out))} if out else {}
    with suppress(DamageError, OSError, KeyError, TypeError):
        if out and exit_status != EXIT_BAD_INPUT:
            run = read_json(out / MANIFEST)
            facts |= {"step": run["step"], "checkpoint_step": run["checkpoint_step"]}
            facts |= {key: run["result"][key] for key in ("val_loss", "weights_sha256")}
    while len(line := json.dumps({**facts, "message": message})) > _MAX_BYTES and message:
        message = message[: len(message) // 2]
    with suppress(OSError):
        path.write_text(line)
