"""Who may use which route. One that is not listed here needs a key."""

from aiohttp import hdrs, web
from aiohttp.typedefs import Handler, Middleware

from disagg_api.errors import Code, RequestError
from disagg_api.kubernetes import ROUTER_READY_PATH
from disagg_api.load import LOAD_PATH
from disagg_api.security.files import Renewed
from disagg_api.security.keys import Keyring
from disagg_router import live

# The kubelet, Prometheus and the operator hold no key.
PROBE_PATHS = frozenset({"/livez", ROUTER_READY_PATH, "/health", "/metrics", LOAD_PATH})
_OPEN_PATHS = PROBE_PATHS | live.PATHS
# The launcher follows /status.
PLAIN_PORT_PATHS = PROBE_PATHS | {"/status"}


def demanding(keys: Renewed[Keyring]) -> Middleware:
    @web.middleware
    async def check_key(request: web.Request, handler: Handler) -> web.StreamResponse:
        resource = request.match_info.route.resource
        if resource is None or resource.canonical not in _OPEN_PATHS:
            _check(request.headers.get(hdrs.AUTHORIZATION, ""), keys)
        return await handler(request)

    return check_key


def _check(authorization: str, keys: Renewed[Keyring]) -> None:
    keyring = keys.current()
    if keys.problem:  # The last good keys may be the very ones that were to be revoked.
        raise RequestError(Code.UNAVAILABLE, "the router cannot read its API keys; see its log")
    scheme, _, key = authorization.strip().partition(" ")
    if scheme.lower() != "bearer" or not key:
        message = "this route needs an API key; send it as `Authorization: Bearer KEY`"
        raise RequestError(Code.INVALID_API_KEY, message)
    if not keyring.has(key.strip()):
        raise RequestError(Code.INVALID_API_KEY, "the API key is not one of this server's")
