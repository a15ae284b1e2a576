"""The bytes behind a `data:` or http(s) URL."""

import base64
import time
import urllib.parse
import urllib.request
from typing import Any

TIMEOUT_SECONDS = 30.0
MAX_DOWNLOAD_BYTES = 64 * 2**20
_URL_PUNCTUATION = "%/:?#[]@!$&'()*+,;="


def read_data_url(url: str) -> bytes:
    """Raises ValueError if the URL is malformed."""
    header, comma, payload = url.partition(",")
    if not comma:
        raise ValueError("a data: URL needs a comma before its data")
    data = urllib.parse.unquote_to_bytes(payload)
    if not header.lower().endswith(";base64"):
        return data
    try:
        return base64.b64decode(b"".join(data.split()).rstrip(b"=") + b"==", altchars=b"-_")
    except ValueError as error:
        raise ValueError("its base64 is malformed") from error


def download(url: str) -> bytes:
    """Fetch an http(s) URL within TIMEOUT_SECONDS and MAX_DOWNLOAD_BYTES."""
    if "@" in urllib.parse.urlsplit(url).netloc:
        raise ValueError("a user name or password in a URL is not supported")
    deadline = time.monotonic() + TIMEOUT_SECONDS
    too_large = f"it is larger than {MAX_DOWNLOAD_BYTES:,} bytes"
    request = urllib.request.Request(
        urllib.parse.quote(url, safe=_URL_PUNCTUATION), headers={"User-Agent": "jaxmm"}
    )
    data = bytearray()
    with _opener().open(request, timeout=TIMEOUT_SECONDS) as response:
        if (response.length or 0) > MAX_DOWNLOAD_BYTES:
            raise ValueError(too_large)
        # read1 returns whatever has come, so a server that drips bytes still meets the deadline.
        while chunk := response.read1(2**16):
            data += chunk
            if len(data) > MAX_DOWNLOAD_BYTES:
                raise ValueError(too_large)
            if time.monotonic() > deadline:
                raise TimeoutError(f"timed out after {TIMEOUT_SECONDS:g} seconds")
        if response.length:
            raise ValueError(f"the connection closed {response.length:,} bytes before the end")
    return bytes(data)


class _RedirectHandler(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, request: Any, response: Any, *details: Any) -> urllib.request.Request | None:
        response.close()  # urllib would read the redirect's own body, however long
        return super().redirect_request(request, response, *details)


def _opener() -> urllib.request.OpenerDirector:
    """urllib's default opener would follow a redirect to FTP as well."""
    opener = urllib.request.OpenerDirector()
    for handler in (
        urllib.request.ProxyHandler,
        urllib.request.HTTPHandler,
        urllib.request.HTTPSHandler,
        _RedirectHandler,
        urllib.request.HTTPDefaultErrorHandler,
        urllib.request.HTTPErrorProcessor,
        urllib.request.UnknownHandler,
    ):
        opener.add_handler(handler())
    return opener
