"""Fetches a request's prefix from a peer's cache into this worker's, before it is admitted.

The request only waits, and then finds an ordinary prefix hit. So whatever goes wrong here costs a
recompute: nothing fails, and nobody is blamed.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import TypeAlias

from disagg_api.errors import RequestError
from disagg_worker.core.request import Finish, Peer, Request, Source
from disagg_worker.kv_transfer.context import TransferContext
from disagg_worker.kv_transfer.session import KVTransferSession
from disagg_worker.utils.tasks import Background

log = logging.getLogger(__name__)

MAX_FETCHES = 16
MAX_FETCH_S = 60.0
MAX_IDLE_SESSIONS = 8
IDLE_S = 30.0
# After a failure, requests do not wait for that peer again for so long.
BACKOFF_S = 2.0

OpenSession: TypeAlias = Callable[[Peer, int], Awaitable[KVTransferSession]]


class Fetcher:
    def __init__(
        self, context: TransferContext, open_session: OpenSession, background: Background
    ) -> None:
        self._context = context
        self._sharing = context.engine.scheduler.sharing
        self._open_session = open_session
        self._background = background
        self._turns = asyncio.Semaphore(MAX_FETCHES)
        # By the hash of its first block, so that a burst fetches a prefix once.
        self._under_way: dict[bytes, asyncio.Task[None]] = {}
        # Oldest first, each with the timer that closes it.
        self._idle: dict[KVTransferSession, asyncio.TimerHandle] = {}
        self._failed: set[Peer] = set()

    def start(self, request: Request) -> None:
        """Keeps a request that has just been submitted from admission while its source is tried."""
        source = request.source
        if source is not None and self._first_lacking(request, source) is not None:
            request.is_fetching = True
            self._background.start(self._hold(request, source))

    def _first_lacking(self, request: Request, source: Source) -> bytes | None:
        """Returns the hash of the first block to fetch, or None if a fetch is not worth it."""
        if source.peer in self._failed or request.outcome is not None:
            return None
        size, cached = self._context.layout.block_tokens, self._sharing.cached_tokens(request)
        most = min(source.tokens, request.reusable_tokens, len(request.hashes) * size)
        is_worth_it = most - most % size - cached >= max(1, source.min_tokens)
        return request.hashes[cached // size] if is_worth_it else None

    async def _hold(self, request: Request, source: Source) -> None:
        fetching = None
        try:
            async with asyncio.timeout(min(source.limit_s, MAX_FETCH_S)):
                while fetching is None and (first := self._first_lacking(request, source)):
                    if first in self._under_way:
                        # With no turn, or one burst would keep all other requests from fetching.
                        await asyncio.wait([self._under_way[first]])
                        continue
                    async with self._turns:
                        if fetching := self._begin(request, source):
                            await asyncio.wait([fetching])
        except TimeoutError:
            # Closing its links may take a while, and the request need not wait for that.
            if fetching is not None and fetching.cancel():
                self._give_up(source.peer, f"it took over {source.limit_s:.1f} s")
        self._context.engine.scheduler.fetch_over(request)
        self._context.engine.wake()

    def _begin(self, request: Request, source: Source) -> asyncio.Task[None] | None:
        """Starts its fetch, unless that became needless while it waited for a turn."""
        first = self._first_lacking(request, source)
        if first is None or first in self._under_way:
            return None
        fetching = self._under_way[first] = self._background.start(self._fetch(request, source))
        fetching.add_done_callback(lambda _: self._under_way.pop(first))
        return fetching

    async def _fetch(self, request: Request, source: Source) -> None:
        sharing, totals, ready = self._sharing, self._context.totals, asyncio.Event()
        wanted = sharing.prefix_of(request, request.reusable_tokens)
        dp_rank, cached = sharing.best_rank(wanted), sharing.cached_tokens(request)
        session = copy = None
        now = asyncio.get_running_loop().time
        try:
            session = self._take_idle(source.peer, dp_rank) or await self._open_session(
                source.peer, dp_rank
            )
            # The router prices fetches by this time. With a session's opening in it, one fetch
            # could make all look too dear, and then no session would stay open to show otherwise.
            began = now()
            tokens = await session.ask(wanted, cached + max(1, source.min_tokens))
            if tokens:
                copy = sharing.borrow(sharing.prefix_of(wanted, tokens), dp_rank, ready.set)
                if copy is None:
                    return  # Closing the session frees the peer's blocks.
                self._context.engine.wake()
                await ready.wait()
                received = await session.receive(copy)
                sharing.arrived(copy)
                request.timeline.fetch_s = now() - began
                request.fetched_tokens += tokens - cached
                request.fetched_bytes += received.transfer_bytes
                totals.fetched_tokens += tokens - cached
            self._keep(session)
            session = None
        except RequestError as error:
            self._give_up(source.peer, error.message)
        finally:
            try:
                if copy is not None:  # Other requests stop waiting for its blocks.
                    self._context.engine.end(copy, Finish.CANCELLED)
                if session is not None:
                    await session.close()
            finally:
                if copy is not None:
                    sharing.release(copy)
                    self._context.engine.wake()

    def _give_up(self, peer: Peer, reason: str) -> None:
        self._context.totals.failed_fetches += 1
        if peer not in self._failed:
            log.info("computing a prefix that %s has cached: %s", peer.address, reason)
            self._failed.add(peer)
            asyncio.get_running_loop().call_later(BACKOFF_S, self._failed.remove, peer)

    # ---- Idle sessions ----

    def _take_idle(self, peer: Peer, dp_rank: int) -> KVTransferSession | None:
        for session in reversed(self._idle):
            if (session.peer, session.dp_rank) == (peer, dp_rank) and session.failure is None:
                self._idle.pop(session).cancel()
                return session
        return None

    def _keep(self, session: KVTransferSession) -> None:
        self._idle[session] = asyncio.get_running_loop().call_later(IDLE_S, self._close, session)
        if len(self._idle) > MAX_IDLE_SESSIONS:
            self._close(next(iter(self._idle)))

    def _close(self, session: KVTransferSession) -> None:
        self._idle.pop(session).cancel()
        self._background.start(session.close())
