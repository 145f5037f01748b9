"""The objects below one URL, through obstore, with its errors in a user's words."""

import math
import os
import re
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from functools import partial
from typing import TYPE_CHECKING, Any, BinaryIO, TypeVar

from trainer.errors import InputError, StoreError, StoreRefusedError
from trainer.storage.objects.places import url_parts

if TYPE_CHECKING:
    from obstore import ObjectMeta, PutResult

PART_BYTES = 8 << 20  # a larger file goes in several requests
PATIENCE = 30.0  # seconds, for a store that a command has to read before it can begin
_MOST_PARTS = 9_000  # S3 allows 10,000
_PARTS_AT_ONCE = 6
_LEAST_SECONDS, _SECONDS_A_REQUEST, _SECONDS_A_TRANSFER = 2.0, 10.0, 60.0
_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 5.0
_KEYS = {
    "s3": "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, and AWS_REGION or AWS_ENDPOINT_URL",
    "gs": "GOOGLE_APPLICATION_CREDENTIALS",
    "az": "AZURE_STORAGE_ACCOUNT_NAME and AZURE_STORAGE_ACCOUNT_KEY",
}
# What to look for in the library's error, and what to say. The first that matches counts.
_CAUSES = {
    r"169\.254\.169\.254|/latest/api/token|computeMetadata": "no keys were found",
    "TimedOut|[Tt]imeout,|timed out": "it timed out",
    "ConnectionRefused": "the connection was refused",
    "dns error": "its host name is unknown",
    "[Cc]ertificate": "its certificate is not trusted",
    "": "the connection failed",
}

T = TypeVar("T")


class ConflictError(Exception):
    """A conditional write found another version of the object than it expected."""


@dataclass(frozen=True)
class Version:
    """One state of an object."""

    etag: str
    size: int
    generation: str | None = field(default=None, compare=False)  # which GCS goes by
    written: datetime | None = field(default=None, compare=False)  # by the store's clock


class Store:
    """The objects below a URL, by their names relative to it."""

    def __init__(self, url: str, patience: float = math.inf) -> None:
        """A request times out early enough for several tries within `patience` seconds."""
        self.scheme, self.bucket, self._prefix = url_parts(url)
        self.url = url.rstrip("/")
        longest = max(_LEAST_SECONDS, patience / 4)
        self.seconds_a_request = min(_SECONDS_A_REQUEST, longest)
        self.last_progress = time.monotonic()  # when a transfer last got further
        self._furthest: dict[str, int] = {}
        self.client = self._connect(self.seconds_a_request, retries=2)
        # If one part fails for good, the whole upload begins again.
        self._for_transfers = self._connect(min(_SECONDS_A_TRANSFER, longest), retries=10)

    def key(self, name: str) -> str:
        return "/".join(filter(None, (self._prefix, name)))

    def list(self, folder: str = "") -> dict[str, Version]:
        """The objects in a folder and below it."""
        top = self.key(folder)
        with self.explaining():
            found = [meta for page in self.client.list(top or None) for meta in page]
        # A console marks a folder with an empty object of its name.
        folders = {top, *(key for meta in found for key in _folders_of(meta["path"]))}
        return {
            meta["path"].removeprefix(self._prefix).lstrip("/"): _version(meta)
            for meta in found
            if meta["path"] not in folders
        }

    def stat(self, name: str) -> Version | None:
        try:
            with self.explaining(FileNotFoundError):
                return _version(self.client.head(self.key(name)))
        except FileNotFoundError:
            return None

    def read(self, name: str) -> tuple[bytes, Version] | None:
        """A small object."""
        try:
            with self.explaining(FileNotFoundError):
                answer = self.client.get(self.key(name))
                version = _version(answer.meta)
                return bytes(answer.bytes()), version
        except FileNotFoundError:
            return None

    def write(self, name: str, content: bytes, replacing: Version | None) -> Version:
        """Write a small object, if it is still that version, or with None if there is none."""
        from obstore.exceptions import AlreadyExistsError, PreconditionError

        mode: Any = "create"
        if replacing:
            mode = {"e_tag": replacing.etag}
            mode |= {"version": replacing.generation} if replacing.generation else {}
        client = self._for_transfers if len(content) > PART_BYTES // 64 else self.client
        conflicts = (AlreadyExistsError, PreconditionError)
        try:
            with self.explaining(*conflicts):
                return _written(client.put(self.key(name), content, mode=mode), len(content))
        except conflicts:
            raise ConflictError from None

    def upload(
        self, name: str, file: BinaryIO, size: int, before_commit: Callable[[], None] = lambda: None
    ) -> Version:
        """Upload a file in parts. It has no effect if `before_commit` raises."""
        part = max(PART_BYTES, math.ceil(size / _MOST_PARTS))

        def parts() -> Iterator[bytes]:
            for start in range(0, size, part):
                yield os.pread(file.fileno(), min(part, size - start), start)
                if start > self._furthest.get(name, 0):  # or it only repeats a try that failed
                    self._furthest[name], self.last_progress = start, time.monotonic()
            with ThreadPoolExecutor(1) as aside:  # obstore cannot be called from within itself
                aside.submit(before_commit).result()

        with self.explaining():
            result = self._for_transfers.put(
                self.key(name), parts(), chunk_size=part, max_concurrency=_PARTS_AT_ONCE
            )
        self._furthest.pop(name, None)
        return _written(result, size)

    def download(self, name: str, version: Version, file: BinaryIO, patience: float) -> None:
        """Download that version, in parts. Raises ConflictError if it is no longer there."""
        from obstore.exceptions import PreconditionError

        def part(start: int) -> Any:
            span = start, min(start + PART_BYTES, version.size)
            try:
                with self.explaining(PreconditionError, FileNotFoundError):
                    options: Any = {"if_match": version.etag}
                    options |= {"range": span} if version.size > PART_BYTES else {}
                    return self._for_transfers.get(self.key(name), options=options).bytes()
            except (PreconditionError, FileNotFoundError):
                raise ConflictError from None

        with ThreadPoolExecutor(_PARTS_AT_ONCE) as pool:
            coming: deque[Future[Any]] = deque()
            for start in range(0, version.size, PART_BYTES):
                coming.append(pool.submit(retrying, partial(part, start), patience))
                if len(coming) == _PARTS_AT_ONCE:
                    file.write(coming.popleft().result())
            while coming:
                file.write(coming.popleft().result())

    def delete(self, name: str) -> None:
        try:
            with self.explaining(FileNotFoundError):
                self.client.delete(self.key(name))
        except FileNotFoundError:
            pass

    @contextmanager
    def explaining(self, *expected: type[BaseException]) -> Iterator[None]:
        """Turn the library's errors, other than those expected, into ours."""
        from obstore.exceptions import BaseError

        try:
            yield
        except expected:
            raise
        except (BaseError, FileNotFoundError) as error:
            raise self._explained(str(error)) from None

    def _connect(self, seconds: float, retries: int) -> Any:
        from obstore.store import from_url

        again: Any = {"max_retries": retries, "retry_timeout": timedelta(seconds=seconds)}
        # HTTP is used only for an endpoint that the user has written with http://.
        options: Any = {"allow_http": True, "timeout": timedelta(seconds=seconds)}
        url = f"{self.scheme}://{self.bucket}"
        try:
            return from_url(url, client_options=options, retry_config=again)
        except Exception:  # its text may quote a key
            raise InputError(
                f"The variables for {url} are incomplete or invalid.",
                f"Check {_KEYS[self.scheme]}.",
            ) from None

    def _explained(self, text: str) -> StoreError:
        """Only a status and its code are passed on, since an answer may quote keys and tokens."""
        status = re.search(r"status code: (\d{3})", text)
        code = re.search(r"<Code>(\w{1,60})</Code>", text)
        said = " ".join(found[1] for found in (status, code) if found)
        remedy, where = f"Check {_KEYS[self.scheme]}.", self.url
        if code and code[1] in ("NoSuchBucket", "ContainerNotFound"):
            return StoreRefusedError(
                f"There is no bucket {self.scheme}://{self.bucket}.",
                "Create it, or check its name and the store's endpoint.",
            )
        if "incorrectly configured region" in text:
            return StoreRefusedError(f"{where} is in another region.", "Set AWS_REGION.")
        if status and status[1] in ("400", "401", "403") and said != "400 RequestTimeout":
            return StoreRefusedError(f"The store refuses access to {where} ({said}).", remedy)
        if (status and status[1] == "501") or "NotPartial" in text:
            lack = said or "range requests"
            return StoreRefusedError(f"The store of {where} lacks a feature of S3 ({lack}).")
        cause = next(cause for sign, cause in _CAUSES.items() if re.search(sign, text))
        return StoreError(f"The store of {where} cannot be reached: {said or cause}.", remedy)


def pauses() -> Iterator[float]:
    """The seconds to wait before each further try."""
    pause = _FIRST_PAUSE
    while True:
        yield pause
        pause = min(2 * pause, _LONGEST_PAUSE)


def retrying(work: Callable[[], T], patience: float) -> T:
    """Call `work` until the store lets it through, refuses it, or `patience` seconds are over."""
    deadline, waits = time.monotonic() + patience, pauses()
    while True:
        try:
            return work()
        except StoreError as error:
            pause = next(waits)
            if isinstance(error, StoreRefusedError) or time.monotonic() + pause > deadline:
                raise
            time.sleep(pause)


def _folders_of(key: str) -> Iterator[str]:
    while key := key.rpartition("/")[0]:
        yield key


def _version(meta: "ObjectMeta") -> Version:
    return Version(_quoted(meta["e_tag"]), meta["size"], meta["version"], meta["last_modified"])


def _written(result: "PutResult", size: int) -> Version:
    return Version(_quoted(result["e_tag"]), size, result["version"])


def _quoted(etag: str | None) -> str:
    """Some stores give an ETag no quotes in a listing, or call it weak if they compress."""
    return '"{}"'.format((etag or "").removeprefix("W/").strip('"'))
