"""Keeps web pages from using a router that their visitor can reach, unless they are allowed to.

A page can send a POST to any address, which shows in `Origin`. Or it can point its own DNS name at
the router and read the answers too (DNS rebinding), which shows in `Host`.
"""

import ipaddress
import socket
from fnmatch import fnmatchcase

from aiohttp import hdrs, web
from aiohttp.typedefs import Handler

from disagg_api.errors import Code, RequestError
from disagg_api.spec import Spec
from disagg_router.validation import quoted

PREFLIGHT_MAX_AGE_S = 600
_EXPOSED_HEADERS = "Retry-After, X-Request-Id, Request-Id, X-Unknown-Fields"
# Nobody can register these, nor a name without a dot.
_PRIVATE_NAMES = ("*.localhost", "*.local", "*.internal", "*.svc", "*.home.arpa")


class BrowserGuard:
    def __init__(self, spec: Spec, *, own_name: str = "", on_cluster: bool = False) -> None:
        settings, security = spec.router, spec.security
        self._origins = {origin.lower() for origin in settings.allowed_origins}
        names = (*_PRIVATE_NAMES, *settings.allowed_hosts, socket.gethostname(), own_name)
        self._hosts = [name.lower() for name in names]
        self._has_list = bool(settings.allowed_hosts)
        self._is_published = on_cluster or security.api_keys is not None

    def install(self, app: web.Application) -> None:
        app.middlewares.append(self.check)
        app.on_response_prepare.append(self._add_cors_headers)

    @web.middleware
    async def check(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        headers = request.headers
        host, origin = headers.get(hdrs.HOST, "").lower(), headers.get(hdrs.ORIGIN)
        if self._checks_host(request) and not self._allows_host(host):
            message = f"the host {quoted(host)} is not allowed; add it to router.allowedHosts"
            raise RequestError(Code.FORBIDDEN, message)
        if origin is None:
            return await handler(request)
        # A proxy may have changed Host, and no page can forge the second header.
        is_own = (
            origin.lower().partition("://")[2] == host
            or headers.get("Sec-Fetch-Site") == "same-origin"
        )
        if not is_own and not self._allows_origin(origin):
            message = f"pages at {quoted(origin)} are not allowed; add it to router.allowedOrigins"
            raise RequestError(Code.FORBIDDEN, message)
        if request.method == hdrs.METH_OPTIONS:
            return _preflight_answer(request)
        return await handler(request)

    def _checks_host(self, request: web.Request) -> bool:
        """Decides whether to check Host. Remote programs use names that the router cannot know."""
        if self._has_list:
            return True
        if request.secure:  # The page's name would not be in the certificate.
            return False
        own_address = (request.get_extra_info("sockname") or ("",))[0]
        if own_address.startswith(("127.", "::ffff:127.")) or own_address == "::1":
            return True
        is_browser = request.headers.get(hdrs.USER_AGENT, "").startswith("Mozilla/")
        return is_browser and not self._is_published

    def _allows_host(self, host: str) -> bool:
        if host.startswith("["):
            return True
        name = host.partition(":")[0].removesuffix(".")
        try:
            ipaddress.ip_address(name)
        except ValueError:
            return "." not in name or any(fnmatchcase(name, each) for each in self._hosts)
        return True

    def _allows_origin(self, origin: str) -> bool:
        return "*" in self._origins or origin.lower() in self._origins

    async def _add_cors_headers(self, request: web.Request, response: web.StreamResponse) -> None:
        origin = request.headers.get(hdrs.ORIGIN)
        if origin is not None and self._allows_origin(origin):
            headers = response.headers
            headers[hdrs.ACCESS_CONTROL_ALLOW_ORIGIN] = "*" if "*" in self._origins else origin
            headers[hdrs.ACCESS_CONTROL_EXPOSE_HEADERS] = _EXPOSED_HEADERS
            headers[hdrs.VARY] = hdrs.ORIGIN


def _preflight_answer(request: web.Request) -> web.Response:
    # A wildcard would not cover Authorization.
    wanted = request.headers.get(hdrs.ACCESS_CONTROL_REQUEST_HEADERS, "")
    headers = {
        "Access-Control-Allow-Methods": "GET, POST",
        "Access-Control-Allow-Headers": wanted if wanted.isascii() else "",
        "Access-Control-Max-Age": str(PREFLIGHT_MAX_AGE_S),
    }
    return web.Response(status=204, headers=headers)
