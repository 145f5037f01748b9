"""Turning the machine's failures, as the libraries raise them, into messages for a user."""

import errno
import os
import re
from pathlib import Path

from trainer.errors import InputError, LastingError, LostPeerError, TrainerError, first_line
from trainer.host import gpu_faults, shared_memory

# The errors with which volumes refuse an operation that they do not support.
UNSUPPORTED = (errno.ENOSYS, errno.EOPNOTSUPP, errno.EPERM, errno.EXDEV, errno.EINVAL)
_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_OF_PEERS = ("third_party/gloo", "Gloo ", "NCCL ")
_NO_MEMORY = ("can't allocate memory", "out of memory")


def explain_fault(error: BaseException) -> TrainerError | None:
    """The user's error for a known failure of the machine, or the error itself if it is ours.

    Returns None for anything else, which is a bug and should keep its traceback.
    """
    if isinstance(error, TrainerError):
        return error
    # safetensors and torch wrap the system's error in their own, so the text is all there is.
    text = str(error)
    # These come first: NCCL words them like a full disk or a lost peer.
    if fault := shared_memory.explain_nccl_failure(error):
        return fault
    if (report := gpu_faults.cuda_report(error)) and "out of memory" not in text:
        if gpu_faults.needs_traceback(report):
            return None
        if of_gpu := gpu_faults.explain_report(report):
            return of_gpu
    if any(os.strerror(number) in text for number in _FULL):
        return TrainerError(
            f"The disk is full: {first_line(error)}",
            "Saved work is intact. Free some space or lower --keep-checkpoints, "
            "then run the same command again.",
        )
    if isinstance(error, MemoryError) or any(phrase in text for phrase in _NO_MEMORY):
        return TrainerError(
            "Memory ran out.",
            "Saved work is intact. Run it again with more memory, a lower --micro-batch-tokens "
            "or --gradient-checkpointing.",
        )
    if isinstance(error, RuntimeError) and (
        type(error).__name__.startswith("Dist") or any(mark in text for mark in _OF_PEERS)
    ):
        return LostPeerError(f"Contact with another process was lost: {_plain(first_line(error))}")
    if "does not have a deterministic implementation" in text:
        return InputError(
            f"This model uses {text.split(maxsplit=1)[0]}, which has no deterministic kernel here.",
            "Pass --no-deterministic. A run will then not repeat to the bit.",
        )
    if isinstance(error, OSError) and error.filename2 and error.errno in UNSUPPORTED:
        return _no_rename(f"The volume at {_mount_point(error.filename2)}", error.errno)
    if isinstance(error, PermissionError):
        return InputError(
            f"User {os.getuid()} may not use {error.filename}: {error.strerror}.",
            "Change its owner or permissions, or give a container the --user that wrote it.",
        )
    if (number := system_error(error)) is None:
        return None
    if number in (errno.ENOSYS, errno.EOPNOTSUPP) and "while serializing" in text:
        return _no_rename("The volume of --out or of the cache", number)  # safetensors renames
    is_path_wrong = number in (errno.ENOTDIR, errno.EISDIR, errno.ENAMETOOLONG, errno.ELOOP)
    where = getattr(error, "filename", None) or "Reading or writing failed"
    problem = f"{where}: {getattr(error, 'strerror', None) or os.strerror(number)}."
    return InputError(problem) if is_path_wrong else TrainerError(problem)


def may_pass(error: BaseException) -> bool:
    """Whether the same work could succeed if it were tried again. A bug would only recur."""
    if (fault := explain_fault(error)) is None:
        return isinstance(error, OSError) or bool(gpu_faults.cuda_report(error))
    return not isinstance(fault, InputError | LastingError)


def system_error(error: BaseException) -> int | None:
    """The error's errno, if it has one. Libraries written in Rust give it only in their text."""
    found = re.search(r"\(os error (\d{1,3})\)", str(error))
    return getattr(error, "errno", None) or (int(found[1]) if found else None)


def _no_rename(volume: str, number: int) -> InputError:
    return InputError(
        f"{volume} cannot rename files and folders ({os.strerror(number)}), "
        "so a write could be left half done.",
        "Use a disk or NFS volume. For a bucket, give its URL: --out s3://BUCKET/FOLDER",
    )


def _mount_point(path: str) -> Path:
    return next(filter(os.path.ismount, Path(path).resolve().parents))


def _plain(line: str) -> str:
    """The message without gloo's source file and its advice on debugging."""
    return re.sub(r"^\[.*?\] | This is typically.*", "", line)
