"""The decode side of KV transfers: tests each prefill peer, pools sessions, and fetches KV."""

import asyncio
import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from disagg_api.errors import RequestError
from disagg_api.sizes import ceil_div
from disagg_api.streams import Dialer
from disagg_worker.core.request import Peer, Request, State
from disagg_worker.kv_transfer.context import TransferContext
from disagg_worker.kv_transfer.session import FETCH, HANDOFF, KVTransferSession
from disagg_worker.utils.tasks import Background

log = logging.getLogger(__name__)

# Large enough to take the path that blocks take, and not a transport's shortcut for small messages.
PAIRING_TRIAL_BYTES = 256 << 10
SESSION_TRIAL_BYTES = 16
PAIRING_RETRY_S = 1.0
MAX_IDLE_SESSIONS = 16
_GIVEN_UP = (State.WAITING, State.PREEMPTED, State.ENDED)


@dataclass(slots=True)
class _Pairing:
    task: asyncio.Task[None]
    # None until the first trial transfer ends, and then empty if the latest one worked.
    error: str | None = None
    needs_retest: asyncio.Event = field(default_factory=asyncio.Event)
    idle_sessions: list[KVTransferSession] = field(default_factory=list)


class _Fetch(NamedTuple):
    task: asyncio.Task[None]
    # Set once the scheduler has allocated the prompt's blocks.
    reserved: asyncio.Event


class Receiver:
    def __init__(
        self,
        context: TransferContext,
        dialer: Dialer,
        background: Background,
        on_change: Callable[[], None],
    ) -> None:
        self._context = context
        self._dialer = dialer
        self._background = background
        self._on_change = on_change
        self._pairings: dict[Peer, _Pairing] = {}
        self._fetches: dict[Request, _Fetch] = {}

    def trial_results(self) -> dict[str, str]:
        """Returns each peer's latest trial error by its incarnation; empty if the trial worked."""
        return {
            peer.incarnation: pairing.error
            for peer, pairing in self._pairings.items()
            if pairing.error is not None
        }

    def pair_with(self, peers: Iterable[Peer]) -> None:
        """Sets the prefill peers. Transfers from a dropped peer go on, as it may be draining."""
        wanted = dict.fromkeys(peers)
        for peer in [peer for peer in self._pairings if peer not in wanted]:
            pairing = self._pairings.pop(peer)
            pairing.task.cancel()
            for session in pairing.idle_sessions:
                self._background.start(session.close())
        for peer in wanted:
            if peer not in self._pairings:
                self._pairings[peer] = _Pairing(self._background.start(self._keep_paired(peer)))
        self._on_change()

    async def try_transfer(self, peer: Peer) -> None:
        """Runs a trial transfer from the peer to every rank, or raises RequestError."""
        for dp_rank in range(self._context.layout.topology.dp_size):
            await self._release(await self._open(peer, dp_rank, PAIRING_TRIAL_BYTES))

    async def open_for_fetches(self, peer: Peer, dp_rank: int) -> KVTransferSession:
        return await self._open(peer, dp_rank, SESSION_TRIAL_BYTES, FETCH)

    def on_request_changed(self, request: Request) -> None:
        """Starts, resumes or cancels the request's transfer, as its new state demands."""
        fetch = self._fetches.get(request)
        if fetch is None:
            if request.state is State.REQUESTED:
                reserved = asyncio.Event()
                task = self._background.start(self._fetch(request, reserved))
                self._fetches[request] = _Fetch(task, reserved)
                # Not a `finally`: a task that is cancelled before it starts runs no code.
                task.add_done_callback(lambda _: self._on_fetch_done(request))
        elif request.state is State.RECEIVING:
            fetch.reserved.set()
        elif request.state in _GIVEN_UP and not fetch.task.cancelling():
            fetch.task.cancel()

    def _on_fetch_done(self, request: Request) -> None:
        del self._fetches[request]
        self._context.engine.transfer_over(request)

    async def _fetch(self, request: Request, reserved: asyncio.Event) -> None:
        async def reserve() -> None:
            self._context.engine.granted(request)
            await reserved.wait()

        assert request.params is not None
        assert request.params.prefill is not None
        peer, dp_rank, engine = request.params.prefill, request.dp_rank, self._context.engine
        try:
            session = self._take_idle(peer, dp_rank) or await self._open(
                peer, dp_rank, SESSION_TRIAL_BYTES
            )
            try:
                received = await session.fetch(request, reserve)
            except BaseException:
                await session.close()
                raise
        except RequestError as error:
            log.warning("%s", error.message)
            self._context.totals.failures += 1
            if pairing := self._pairings.get(peer):
                pairing.needs_retest.set()
            engine.end(request, error)
            return
        self._context.totals.handoffs += 1
        engine.received(request, received)
        await self._release(session)

    async def _keep_paired(self, peer: Peer) -> None:
        """Repeats the trial transfer after each failure, so that no peer is banned."""
        pairing = self._pairings[peer]
        while True:
            pairing.needs_retest.clear()
            try:
                await self.try_transfer(peer)
            except RequestError as error:
                if pairing.error != error.message:
                    log.warning("trial transfer: %s", error.message)
                pairing.error = error.message
            else:
                pairing.error = ""
            self._on_change()
            await (asyncio.sleep(PAIRING_RETRY_S) if pairing.error else pairing.needs_retest.wait())

    async def _open(
        self, peer: Peer, dp_rank: int, trial_bytes: int, what: str = HANDOFF
    ) -> KVTransferSession:
        session = KVTransferSession(
            self._context, peer, dp_rank, self._dialer.prefill(peer.address), self._background, what
        )
        try:
            await session.open(trial_bytes)
        except BaseException:
            await session.close()
            raise
        session.listening.add_done_callback(lambda _: self._drop_if_idle(session))
        return session

    def _take_idle(self, peer: Peer, dp_rank: int) -> KVTransferSession | None:
        if sessions := self._idle_sessions(peer, dp_rank):
            self._pairings[peer].idle_sessions.remove(sessions[-1])
        return sessions[-1] if sessions else None

    def _idle_sessions(self, peer: Peer, dp_rank: int) -> list[KVTransferSession]:
        pairing = self._pairings.get(peer)
        return (
            [session for session in pairing.idle_sessions if session.dp_rank == dp_rank]
            if pairing
            else []
        )

    async def _release(self, session: KVTransferSession) -> None:
        pairing = self._pairings.get(session.peer)
        most = ceil_div(MAX_IDLE_SESSIONS, self._context.layout.topology.dp_size)
        if (
            pairing
            and session.failure is None
            and len(self._idle_sessions(session.peer, session.dp_rank)) < most
        ):
            pairing.idle_sessions.append(session)
        else:
            await session.close()

    def _drop_if_idle(self, session: KVTransferSession) -> None:
        pairing = self._pairings.get(session.peer)
        if pairing and session in pairing.idle_sessions:
            pairing.idle_sessions.remove(session)
            pairing.needs_retest.set()
            self._background.start(session.close())
