"""The routes on a server's own port: health, claims, and the OpenAI API for direct clients."""

import contextlib
from collections.abc import Mapping
from http import HTTPStatus

import aiohttp
from aiohttp import web
from aiohttp.typedefs import Handler

from disagg_api.errors import Code, RequestError
from disagg_api.security.keys import api_keys
from disagg_api.spec import RoleName, Spec
from disagg_cli.trtllm.keys import GROUPS
from disagg_cli.trtllm.serving import claims
from disagg_cli.trtllm.serving.processes import ServerProcesses
from disagg_router.http.access import demanding
from disagg_router.http.browsers import BrowserGuard

_FOR_THE_ROUTER = ("/v1/{path:.+}", "/tokenize", "/detokenize")
_HOP_BY_HOP = frozenset(("connection", "keep-alive", "transfer-encoding", "host", "expect"))


class Front:
    def __init__(
        self,
        processes: ServerProcesses,
        specs: Mapping[RoleName, Spec],
        token: str,
        probes: aiohttp.ClientSession,
        relays: aiohttp.ClientSession,
    ) -> None:
        self._processes, self._specs, self._token = processes, specs, token
        self._probes, self._relays = probes, relays
        spec = next(iter(specs.values()))
        self._model, self._keys = spec.served_name, api_keys(spec.security.api_keys)
        self._browsers = BrowserGuard(spec)
        self._orchestrator_has_keys = False

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/health", self._health),
            web.get("/metrics", self._metrics),
            web.get("/v1/models", self._guarded(self._models)),
            web.post(claims.PATH, self._claim),
            *(web.post(path, self._guarded(self._ask_the_router)) for path in _FOR_THE_ROUTER),
        ]

    def _guarded(self, handler: Handler) -> Handler:
        """Authenticates first, since a request can make the model load."""

        async def guarded(request: web.Request) -> web.StreamResponse:
            try:
                return await self._browsers.check(request, keyed)
            except RequestError as error:
                return _error(error.code, error.message)

        async def keyed(request: web.Request) -> web.StreamResponse:
            if self._keys:
                return await demanding(self._keys)(request, handler)
            if self._orchestrator_has_keys:
                words = "this server's orchestrator demands an API key; send requests there"
                return _error(Code.INVALID_API_KEY, words)
            return await handler(request)

        return guarded

    async def _health(self, _: web.Request) -> web.Response:
        """Reports healthy with no role yet, as scripts wait for this to start the orchestrator."""
        processes = self._processes
        if processes.worker is None:
            return web.json_response({"state": "standby", "role": processes.role})
        state, status = {"state": "starting"}, int(HTTPStatus.SERVICE_UNAVAILABLE)
        with contextlib.suppress(aiohttp.ClientError, TimeoutError):
            async with self._probes.get(f"{processes.worker.process.url}/readyz") as response:
                state, status = await response.json(), response.status
        return web.json_response(state | {"role": processes.worker.role}, status=status)

    async def _metrics(self, request: web.Request) -> web.StreamResponse:
        worker = self._processes.worker
        return await self._relay(request, worker.process.url) if worker else web.Response(text="")

    async def _models(self, _: web.Request) -> web.Response:
        card = {"id": self._model, "object": "model", "created": 0, "owned_by": "disagg"}
        return web.json_response({"object": "list", "data": [card]})

    async def _claim(self, request: web.Request) -> web.Response:
        asked = await claims.read_at_most(request.content, claims.MAX_CLAIM_BYTES)
        if not claims.is_signed(request.headers.get(claims.SIGNATURE, ""), self._token, asked):
            return web.Response(status=HTTPStatus.FORBIDDEN)
        wanted = claims.Claim.model_validate_json(asked)
        self._orchestrator_has_keys |= wanted.keyed
        status, words = self._grant(wanted.role, request)
        signature = claims.sign(self._token, asked, words.encode())
        return web.Response(status=status, text=words, headers={claims.SIGNATURE: signature})

    def _grant(self, role: RoleName, request: web.Request) -> tuple[int, str]:
        if self._processes.stopping:
            return HTTPStatus.SERVICE_UNAVAILABLE, "it is stopping"
        if worker := self._processes.claim(role, _our_host(request)):
            grant = claims.Grant(address=worker.address, spec=self._specs[role].as_written())
            return HTTPStatus.OK, grant.model_dump_json()
        return HTTPStatus.CONFLICT, (
            f"it is listed under {GROUPS[role]}, but --server_role or an earlier orchestrator "
            "gave it the other role. Correct the list, or restart that server"
        )

    async def _ask_the_router(self, request: web.Request) -> web.StreamResponse:
        if self._processes.stopping:
            return _error(Code.DRAINING, "this server is stopping")
        if (worker := self._processes.for_a_client(_our_host(request))) is None:
            words = "this is a context server, which generates no tokens; ask the orchestrator"
            return _error(Code.INVALID_REQUEST, words)
        if (url := await worker.router_url()) is None:
            return _error(Code.UNAVAILABLE, "this server is stopping, or taking another role")
        return await self._relay(request, url)

    async def _relay(self, request: web.Request, url: str) -> web.StreamResponse:
        reply = web.StreamResponse()
        try:
            async with self._relays.request(
                request.method,
                url + request.rel_url.raw_path,
                headers=_end_to_end(request.headers),
                data=request.content if request.body_exists else None,
                allow_redirects=False,
            ) as response:
                reply.set_status(response.status)
                reply.headers.update(_end_to_end(response.headers))
                await reply.prepare(request)
                async for part in response.content.iter_any():
                    await reply.write(part)
        except (aiohttp.ClientError, ConnectionError):
            if not reply.prepared:
                return _error(Code.UNAVAILABLE, "this server is restarting; try again")
            # An orderly end would pass half an answer off as whole.
            if request.transport:
                request.transport.abort()
        return reply


def _our_host(request: web.Request) -> str:
    """Returns the local address that the peer reached, which is real even with `--host 0.0.0.0`."""
    return str(request.get_extra_info("sockname")[0])


def _end_to_end(headers: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in headers.items() if name.lower() not in _HOP_BY_HOP}


def _error(code: Code, message: str) -> web.Response:
    body = RequestError(code, message).openai_body()
    return web.json_response(body, status=code.meaning.http_status)
