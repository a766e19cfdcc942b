"""`trtllm-serve disaggregated`: a router whose workers are behind the file's fixed URLs."""

import asyncio
import logging
import os
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import aiohttp

from disagg_api.errors import ConfigError
from disagg_api.spec import RoleName, Spec, merged
from disagg_api.spec_file import parse_spec
from disagg_cli.failure import CommandError
from disagg_cli.trtllm.serving.claims import Claim, Grant, claim
from disagg_router.discovery import Endpoint

CLAIM_PERIOD_S = 1.0
WAITING_PERIOD_S = 0.2

log = logging.getLogger(__name__)


class Servers:
    """Worker discovery. It repeats its claims, since a restarted server has no role."""

    def __init__(self, urls: Mapping[RoleName, Sequence[str]], token: str) -> None:
        self._roles = {url: role for role, listed in urls.items() for url in listed}
        self._token = token
        self.keyed = False
        # A silent server keeps its last grant, so that the router reports it as lost.
        self._grants: dict[str, Grant] = {}
        self._problems: dict[str, str] = {}

    async def wait_for_all(self, limit_s: float) -> None:
        log.info("waiting for %s", ", ".join(self._roles))
        try:
            async with aiohttp.ClientSession() as http, asyncio.timeout(limit_s):
                while self._missing:
                    await self._claim(http, self._missing)
                    if self._problems:
                        raise ConfigError("\n".join(self._problems.values()))
                    await asyncio.sleep(WAITING_PERIOD_S * bool(self._missing))
        except TimeoutError:
            raise CommandError(
                f"no answer from {', '.join(self._missing)} in {limit_s:g} s. Start those "
                "servers, or raise --server_start_timeout"
            ) from None

    async def watch(self) -> AsyncIterator[frozenset[Endpoint]]:
        known = None
        async with aiohttp.ClientSession() as http:
            while True:
                if (endpoints := self._endpoints) != known:
                    yield (known := endpoints)
                await asyncio.sleep(CLAIM_PERIOD_S)
                before = set(self._problems.values())
                await self._claim(http, list(self._roles))
                for problem in set(self._problems.values()) - before:
                    log.warning("%s", problem)

    def specs(self, role: RoleName) -> list[dict[str, Any]]:
        return [self._grants[url].spec for url, its in self._roles.items() if its == role]

    @property
    def _missing(self) -> list[str]:
        return [url for url in self._roles if url not in self._grants]

    @property
    def _endpoints(self) -> frozenset[Endpoint]:
        return frozenset(Endpoint(self._roles[url], g.address) for url, g in self._grants.items())

    async def _claim(self, http: aiohttp.ClientSession, urls: list[str]) -> None:
        async def one(url: str) -> None:
            wanted = Claim(role=self._roles[url], keyed=self.keyed)
            try:
                if grant := await claim(http, self._token, wanted, url):
                    self._grants[url] = grant
                    self._problems.pop(url, None)
                elif url in self._grants:
                    self._problems[url] = (
                        f"{url} no longer answers; see its log, and start it again"
                    )
            except ConfigError as error:
                self._problems[url] = str(error)

        await asyncio.gather(*map(one, urls))


@dataclass(frozen=True)
class Orchestrator:
    """The orchestrator's settings, from its file and flags."""

    host: str
    port: int
    urls: Mapping[RoleName, Sequence[str]]
    # For a host that lacks the servers' folder.
    model: str | None
    # A part of a spec, which wins over the servers'.
    settings: dict[str, Any]

    def router_spec(self, servers: Servers, overrides: Sequence[str]) -> Spec:
        """Builds the router's spec from the servers', which have its templates and parsers."""
        prefills, decodes = servers.specs("prefill"), servers.specs("decode")
        spec = decodes[0]
        for section in ("router", "tracing"):
            for other in (*decodes, *prefills):
                spec = merged({section: other.get(section, {})}, spec)
        name = spec["model"]["name"]
        if self.model and name.startswith("/") and not os.path.isdir(name):  # noqa: PTH112
            log.info("%r is not on this host, so the tokenizer is that of %r", name, self.model)
            spec = merged(spec, {"model": {"name": self.model}})
        counts = {"prefill": {"replicas": len(prefills)}, "decode": {"replicas": len(decodes)}}
        return parse_spec(merged(spec, self.settings | counts), overrides)
