"""Cancelling the multipart uploads that a killed or paused process has left open in S3.

They are billed although no listing shows them, and their process could still complete them.
obstore has no call for this, but it signs whatever URL it is given as an endpoint.
"""

import urllib.error
import urllib.request
from collections.abc import Callable, Iterator
from datetime import timedelta
from http.client import HTTPException
from urllib.parse import quote, urlencode
from xml.etree import ElementTree

from trainer.errors import StoreError, StoreRefusedError
from trainer.storage.objects.store import Store

_VALID_FOR = timedelta(minutes=15)


def cancel_partial_uploads(store: Store, is_ours: Callable[[str], bool]) -> None:
    """Cancel the open uploads of the names that `is_ours` accepts."""
    if store.scheme != "s3":
        return
    top = store.key("-").removesuffix("-")
    for key, upload in list(_open_uploads(store, top)):
        if key.startswith(top) and is_ours(key.removeprefix(top)):
            _request(store, "DELETE", key, {"uploadId": upload})


def _open_uploads(store: Store, prefix: str) -> Iterator[tuple[str, str]]:
    query = {"uploads": "", "prefix": prefix}
    while answer := _request(store, "GET", "", query):
        try:
            page = ElementTree.fromstring(answer)
        except ElementTree.ParseError:
            raise StoreError(f"The store of {store.url} has sent a broken answer.") from None
        for upload in page.iterfind("{*}Upload"):
            yield upload.findtext("{*}Key", ""), upload.findtext("{*}UploadId", "")
        if page.findtext("{*}IsTruncated") != "true":
            return
        query["key-marker"] = page.findtext("{*}NextKeyMarker", "")
        query["upload-id-marker"] = page.findtext("{*}NextUploadIdMarker", "")


def _request(store: Store, method: str, key: str, query: dict[str, str]) -> bytes:
    """The body of the answer. It is empty if what was asked for is not there."""
    import obstore
    from obstore.store import S3Store

    with store.explaining():
        bucket = obstore.sign(store.client, "GET", "-", _VALID_FOR).partition("/-?")[0]
        # The signer appends a key, which the # turns into a fragment that is never sent.
        target = f"{bucket}/{quote(key)}?{urlencode(query, quote_via=quote)}#"
        signer = S3Store(
            store.bucket, aws_endpoint_url_s3=target, virtual_hosted_style_request=True
        )
        url = obstore.sign(signer, method, "-", _VALID_FOR)  # type: ignore[call-overload]
    try:
        request = urllib.request.Request(url, method=method)
        with urllib.request.urlopen(request, timeout=store.seconds_a_request) as answer:
            return bytes(answer.read())
    except urllib.error.HTTPError as error:
        if error.code == 404:
            return b""
        kind = StoreRefusedError if error.code < 500 or error.code == 501 else StoreError
        raise kind(f"The store of {store.url} answers with status {error.code}.") from None
    except (OSError, HTTPException):
        raise StoreError(f"The store of {store.url} cannot be reached.") from None
