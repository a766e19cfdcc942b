"""Who is calling, and who may use which route. One that is not listed here needs a key."""

import hashlib
from typing import NamedTuple

from aiohttp import hdrs, web
from aiohttp.typedefs import Handler, Middleware

from disagg_api.errors import Code, RequestError
from disagg_api.kubernetes import ROUTER_READY_PATH
from disagg_api.load import LOAD_PATH
from disagg_api.security.files import Renewed
from disagg_api.security.keys import Key, Keyring
from disagg_router import live
from disagg_router.dispatch.client import Client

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
        """Requests of different tenants learn nothing of each other."""
        return self.key.tenant if self.key else b""

    def may_see(self, tenant: bytes) -> bool:
        return self.key is None or self.key.is_operator or tenant == self.tenant

    def client(self, user: str | None = None) -> Client:
        """Without keys nobody has a ceiling, since any caller could pose as many."""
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
            request[_KEY] = _check(request.headers.get(hdrs.AUTHORIZATION, ""), keys)
        return await handler(request)

    return check_key


def _check(authorization: str, keys: Renewed[Keyring]) -> Key:
    keyring = keys.current()
    if keys.problem:  # The last good keys may be the very ones that were to be revoked.
        raise RequestError(Code.UNAVAILABLE, "the router cannot read its API keys; see its log")
    scheme, _, key = authorization.strip().partition(" ")
    if scheme.lower() != "bearer" or not key:
        message = "this route needs an API key; send it as `Authorization: Bearer KEY`"
        raise RequestError(Code.INVALID_API_KEY, message)
    if (found := keyring.find(key.strip())) is None:
        raise RequestError(Code.INVALID_API_KEY, "the API key is not one of this server's")
    return found
