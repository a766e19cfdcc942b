"""API-key authentication, tenants and rate limits. A route that is not listed here needs a key."""

import hashlib
import math
import time
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from aiohttp import hdrs, web
from aiohttp.typedefs import Handler, Middleware

from disagg_api.errors import Code, RequestError
from disagg_api.kubernetes import ROUTER_READY_PATH
from disagg_api.load import LOAD_PATH
from disagg_api.security.files import Renewed
from disagg_api.security.keys import Key, Keyring
from disagg_router import live
from disagg_router.dispatch.fair_queue import Client

# The kubelet, Prometheus and the operator hold no key.
PROBE_PATHS = frozenset({"/livez", ROUTER_READY_PATH, "/health", "/metrics", LOAD_PATH})
_OPEN_PATHS = PROBE_PATHS | live.PATHS
# The launcher follows /status.
PLAIN_PORT_PATHS = PROBE_PATHS | {"/status"}
_KEY = web.RequestKey("key", Key)


class Caller(NamedTuple):
    # None on a router that demands no keys.
    key: Key | None
    address: str

    @property
    def tenant(self) -> bytes:
        """The isolation domain for the prefix cache, the grammar cache and the request log."""
        return self.key.tenant if self.key else b""

    def may_see(self, tenant: bytes) -> bool:
        return self.key is None or self.key.is_operator or tenant == self.tenant

    def client(self, user: str | None = None) -> Client:
        """Returns the fair-share identity. With no key it has no ceiling, as anyone can forge
        it."""
        if self.key:
            return Client(self.tenant, self.key.priority_ceiling)
        name = f"user {user}" if user else f"address {self.address}"
        return Client(hashlib.sha256(name.encode()).digest()[:16])


def caller_of(request: web.Request) -> Caller:
    return Caller(request.get(_KEY), request.remote or "")


def demanding(keys: Renewed[Keyring]) -> Middleware:
    @web.middleware
    async def check_key(request: web.Request, handler: Handler) -> web.StreamResponse:
        resource = request.match_info.route.resource
        if resource is None or resource.canonical not in _OPEN_PATHS:
            request[_KEY] = _check(request.headers, keys)
        return await handler(request)

    return check_key


def _check(headers: Mapping[str, str], keys: Renewed[Keyring]) -> Key:
    keyring = keys.current()
    if keys.problem:  # The last good keys may be the very ones that were to be revoked.
        raise RequestError(Code.UNAVAILABLE, "the router cannot read its API keys; see its log")
    scheme, _, bearer = headers.get(hdrs.AUTHORIZATION, "").strip().partition(" ")
    # Anthropic's SDK sends both headers if it finds both kinds of credential.
    offers = (bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
    if not (given := [each.strip() for each in offers if each]):
        fix = "send it as `Authorization: Bearer KEY` or `x-api-key: KEY`"
        raise RequestError(Code.INVALID_API_KEY, f"this route needs an API key; {fix}")
    for key in given:
        if (found := keyring.find(key)) is not None:
            return found
    raise RequestError(Code.INVALID_API_KEY, "the API key is not one of this server's")


_MINUTE_S = 60.0


@dataclass(slots=True)
class _Bucket:
    # When the token bucket will be full again. Spending moves this on, so it may go into debt.
    full_at: float = 0.0

    def wait_s(self, per_minute: int | None, now: float) -> float:
        """Returns the wait until the bucket holds one unit."""
        return self.full_at + _MINUTE_S / per_minute - _MINUTE_S - now if per_minute else 0.0

    def spend(self, amount: int, per_minute: int | None, now: float) -> None:
        if per_minute:
            self.full_at = max(self.full_at, now) + amount * _MINUTE_S / per_minute


class RateLimits:
    def __init__(self) -> None:
        self._requests: defaultdict[bytes, _Bucket] = defaultdict(_Bucket)
        self._tokens: defaultdict[bytes, _Bucket] = defaultdict(_Bucket)

    def admit(self, key: Key | None) -> None:
        """Counts a request, or raises RequestError."""
        if key is not None:
            now, bucket = time.monotonic(), self._requests[key.digest]
            _check_bucket(bucket, key.requests_per_minute, "requests", now)
            self.check_tokens(key)
            bucket.spend(1, key.requests_per_minute, now)

    def check_tokens(self, key: Key | None) -> None:
        if key is not None:
            _check_bucket(
                self._tokens[key.digest], key.tokens_per_minute, "tokens", time.monotonic()
            )

    def charge(self, key: Key | None, tokens: int) -> None:
        """Spends tokens after the fact, since an output's length is not known beforehand."""
        if key is not None:
            self._tokens[key.digest].spend(tokens, key.tokens_per_minute, time.monotonic())


def _check_bucket(bucket: _Bucket, per_minute: int | None, unit: str, now: float) -> None:
    if (wait_s := math.ceil(bucket.wait_s(per_minute, now))) > 0:
        message = f"this key is limited to {per_minute} {unit} a minute; try again in {wait_s} s"
        raise RequestError(Code.RATE_LIMITED, message, retry_after_s=wait_s)
