"""A small blocking client for the router, whose every failure is a CommandError in plain words."""

import contextlib
import http.client
import json
import os
import ssl
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import urlsplit

from disagg_api.errors import ConfigError
from disagg_cli.failure import CommandError

REPLY_TIMEOUT_S = 10
# A request may wait in the router's queue, and then for a long prompt.
STREAM_SILENCE_LIMIT_S = 600
MAX_REPLY_BYTES = 16 << 20
# Not OPENAI_API_KEY, which would be given away to whatever server --url names.
KEY_VARIABLE = "DISAGG_API_KEY"
# OpenSSL reads it, for this client and for aiohttp.
AUTHORITY_VARIABLE = "SSL_CERT_FILE"
# The event that ends a stream.
DONE = object()
_THIS_MACHINE = ("localhost", "127.0.0.1", "::1", "0.0.0.0")


class RouterClient:
    def __init__(self, url: str) -> None:
        self.url = _base_url(url)
        key = os.environ.get(KEY_VARIABLE, "").strip()
        if not (key.isascii() and key.isprintable()):  # Or an error would quote it.
            raise ConfigError(f"{KEY_VARIABLE}: set it to one key, on one line")
        self.headers = {"Authorization": f"Bearer {key}"} if key else {}
        # A proxy from the environment cannot reach this machine's loopback.
        proxies: dict[str, str] | None = {} if is_this_machine(self.url) else None
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler(proxies))

    def get(self, path: str) -> Any:
        with self.expecting_a_router(), self._open(path, None, REPLY_TIMEOUT_S) as response:
            return json.loads(self._receive(response.read))

    @contextlib.contextmanager
    def stream(self, path: str, body: dict[str, Any]) -> Iterator[Iterator[Any]]:
        """Gives the server-sent events. Leaving early disconnects, which cancels the request."""
        with self.expecting_a_router(), self._open(path, body, STREAM_SILENCE_LIMIT_S) as response:
            yield self._events(response)

    @contextlib.contextmanager
    def expecting_a_router(self) -> Iterator[None]:
        """Turns a parsing error into advice, as --url may be another kind of server."""
        try:
            yield
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise CommandError(
                f"{self.url} does not answer as a disagg router does; check --url"
            ) from None

    def _open(self, path: str, body: Any, timeout_s: float) -> http.client.HTTPResponse:
        request = urllib.request.Request(
            self.url + path,
            data=None if body is None else json.dumps(body).encode(),
            headers={"Content-Type": "application/json"},
        )
        for name, value in self.headers.items():
            request.add_unredirected_header(name, value)  # A redirect may lead anywhere.
        try:
            response: http.client.HTTPResponse = self._opener.open(request, timeout=timeout_s)
        except urllib.error.HTTPError as error:
            with error:
                words = error_words(self._receive(error.read))
            if error.code == http.HTTPStatus.UNAUTHORIZED:
                words = f"{words or 'it needs an API key'}; set {KEY_VARIABLE}"
            fallback = f"{self.url}{path} answered {error.code}; is --url a disagg router?"
            raise CommandError(f"{words} (HTTP {error.code})" if words else fallback) from None
        except (OSError, http.client.HTTPException) as error:
            message = f"cannot reach {self.url}: {_reason(error)}. {_advice(error)}"
            raise CommandError(message) from None
        return response

    def _receive(self, read: Callable[[int], bytes]) -> bytes:
        try:
            return read(MAX_REPLY_BYTES)
        except (OSError, http.client.HTTPException) as error:
            raise CommandError(f"the answer was cut off: {_reason(error)}") from None

    def _events(self, response: http.client.HTTPResponse) -> Iterator[Any]:
        while line := self._receive(response.readline):
            event = read_event(line)
            if event is DONE:
                return
            if event is not None:
                yield event
        raise CommandError(f"the answer was cut off: {self.url} closed the connection")


def is_this_machine(url: str) -> bool:
    return urlsplit(url).hostname in _THIS_MACHINE


def _base_url(url: str) -> str:
    """Normalizes --url, which may be a bare HOST:PORT or end in /v1."""
    base = (url if "://" in url else f"http://{url}").strip().rstrip("/").removesuffix("/v1")
    if "@" in base.partition("://")[2].partition("/")[0]:  # Errors and reports would repeat it.
        raise ConfigError(f"--url: leave out the user and password; a key goes in {KEY_VARIABLE}")
    with contextlib.suppress(ValueError):
        parts = urlsplit(base)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return base
    raise ConfigError(f"--url {url!r}: write an address such as http://127.0.0.1:8000")


def _cause(error: Exception) -> object:
    return error.reason if isinstance(error, urllib.error.URLError) else error


def _advice(error: Exception) -> str:
    match _cause(error):
        case ssl.SSLCertVerificationError():
            return f"Use a name that it is for; for a private CA, set {AUTHORITY_VARIABLE}"
        case ssl.SSLError() | ConnectionResetError():
            return "Check whether --url should start with http:// or https://"
    return "Start `disagg serve`, or give the router's address with --url"


def _reason(error: Exception) -> str:
    cause = _cause(error)
    return printable(getattr(cause, "strerror", None) or str(cause))


def read_event(line: bytes, parse: Callable[[bytes], Any] = json.loads) -> Any:
    """Parses a server-sent event line into a chunk, DONE or None. An error raises CommandError."""
    if not line.startswith(b"data:"):
        return None
    data = line.removeprefix(b"data:").strip()
    if data == b"[DONE]":
        return DONE
    event = parse(data)
    if event.get("error"):
        raise CommandError(error_words(data) or "the stream ended in an error")
    return event


def error_words(body: bytes) -> str | None:
    with contextlib.suppress(ValueError, LookupError, TypeError):
        return printable(str(json.loads(body)["error"]["message"]))
    return None


def printable(text: str) -> str:
    """Spells out control characters, so that text from a server cannot drive the terminal."""
    return text.translate(_SPELLED_OUT)


_SPELLED_OUT = {
    code: ascii(chr(code))[1:-1]
    for code in (*range(0x20), *range(0x7F, 0xA0), *range(0xD800, 0xE000))
    if chr(code) not in "\n\t"
}
