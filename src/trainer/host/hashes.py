"""Hashes of large files, remembered so that a rerun need not read a whole model to check it."""

import hashlib
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from trainer.host.files import sha256_json
from trainer.host.volumes import HASHES

_LEAST_BYTES = 64 << 20
_BLOCK_BYTES = 4 << 20
# Some volumes keep times so coarsely that a second change this soon would not show.
_LEAST_AGE_SECONDS = 2


def remembered_sha256(path: Path, cache: Path, advance: Callable[[int], None]) -> str:
    status = path.stat()
    identity = [str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    note = cache / HASHES / sha256_json(identity)
    with suppress(OSError, ValueError):
        digest, check = note.read_text().split()
        if check == sha256_json(digest):
            advance(status.st_size)
            return digest
    is_settled = time.time() - status.st_ctime > _LEAST_AGE_SECONDS
    hashing, block = hashlib.sha256(), memoryview(bytearray(_BLOCK_BYTES))
    with path.open("rb", buffering=0) as file:
        while count := file.readinto(block):
            hashing.update(block[:count])
            advance(count)
    digest = hashing.hexdigest()
    if status.st_size >= _LEAST_BYTES and is_settled:
        with suppress(OSError):
            note.parent.mkdir(parents=True, exist_ok=True)
            note.write_text(f"{digest} {sha256_json(digest)}\n")
    return digest
