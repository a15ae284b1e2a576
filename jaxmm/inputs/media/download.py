"""The bytes behind a `data:` or http(s) URL."""

import base64
import http.client
import socket
import ssl
import time
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Collection
from typing import Any

Domains = Collection[str] | None
FIRST_PAUSE_SECONDS = 0.5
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


def download(url: str, *, max_bytes: int, timeout: float, retries: int, domains: Domains) -> bytes:
    """Fetch an http(s) URL. Each try has `timeout` seconds; only failures that may pass are tried again."""
    url = urllib.parse.quote(url, safe=_URL_PUNCTUATION)
    _check_host(url, domains)
    for attempt in range(retries):
        try:
            return _fetch(url, max_bytes, timeout, domains)
        except (OSError, http.client.IncompleteRead) as error:
            if not _may_pass(error):
                raise
        time.sleep(min(FIRST_PAUSE_SECONDS * 2**attempt, timeout))
    return _fetch(url, max_bytes, timeout, domains)


def _may_pass(error: Exception) -> bool:
    if isinstance(error, urllib.error.HTTPError):
        return error.code in (408, 429, 500, 502, 503, 504)
    cause = error.reason if isinstance(error, urllib.error.URLError) else error
    if isinstance(cause, socket.gaierror):
        return cause.errno == socket.EAI_AGAIN
    return isinstance(cause, ConnectionError | TimeoutError | ssl.SSLEOFError | http.client.IncompleteRead)


def _check_host(url: str, domains: Domains) -> None:
    parts = urllib.parse.urlsplit(url)
    if "@" in urllib.parse.unquote(parts.netloc):
        raise ValueError("a user name or password in a URL is not supported")
    if domains is not None and parts.hostname not in [domain.lower() for domain in domains]:
        raise ValueError(f"the host {parts.hostname!r} is not among the allowed domains")


def _fetch(url: str, max_bytes: int, timeout: float, domains: Domains) -> bytes:
    deadline = time.monotonic() + timeout
    too_large = f"it is larger than {max_bytes:,} bytes"
    request = urllib.request.Request(url, headers={"User-Agent": "jaxmm"})
    data = bytearray()
    with _opener(domains).open(request, timeout=timeout) as response:
        if (response.length or 0) > max_bytes:
            raise ValueError(too_large)
        # read1 returns whatever has come, so a server that drips bytes still meets the deadline.
        while chunk := response.read1(2**16):
            data += chunk
            if len(data) > max_bytes:
                raise ValueError(too_large)
            if time.monotonic() > deadline:
                raise TimeoutError(f"timed out after {timeout:g} seconds")
        if response.length:
            raise ConnectionError(f"the connection closed {response.length:,} bytes before the end")
    return bytes(data)


class _RedirectHandler(urllib.request.HTTPRedirectHandler):
    def __init__(self, domains: Domains) -> None:
        self._domains = domains

    def redirect_request(self, request: Any, response: Any, *details: Any) -> urllib.request.Request | None:
        response.close()  # urllib would read the redirect's own body, however long
        if redirected := super().redirect_request(request, response, *details):
            _check_host(redirected.full_url, self._domains)
        return redirected


def _opener(domains: Domains) -> urllib.request.OpenerDirector:
    """urllib's default opener would follow a redirect to FTP as well."""
    opener = urllib.request.OpenerDirector()
    for handler in (
        urllib.request.ProxyHandler,
        urllib.request.HTTPHandler,
        urllib.request.HTTPSHandler,
        urllib.request.HTTPDefaultErrorHandler,
        urllib.request.HTTPErrorProcessor,
        urllib.request.UnknownHandler,
    ):
        opener.add_handler(handler())
    opener.add_handler(_RedirectHandler(domains))
    return opener
