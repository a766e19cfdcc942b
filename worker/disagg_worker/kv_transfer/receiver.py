"""The decode side of all hand-offs: proves each prefill peer, keeps lanes to it, and fetches."""

import asyncio
import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from disagg_api.errors import RequestError
from disagg_api.sizes import ceil_div
from disagg_api.streams import Dialer
from disagg_worker.core.request import Peer, Request, State
from disagg_worker.kv_transfer.context import Site
from disagg_worker.kv_transfer.session import Lane
from disagg_worker.utils.tasks import Background

log = logging.getLogger(__name__)

# Large enough to take the path that blocks take, and not a transport's shortcut for small messages.
PAIRING_TRIAL_BYTES = 256 << 10
LANE_TRIAL_BYTES = 16
PAIRING_RETRY_S = 1.0
MAX_IDLE_LANES = 16
_GIVEN_UP = (State.WAITING, State.PREEMPTED, State.ENDED)


@dataclass(slots=True)
class _Pairing:
    task: asyncio.Task[None]
    # None until the first trial ends, and then empty if the latest one worked.
    error: str | None = None
    in_doubt: asyncio.Event = field(default_factory=asyncio.Event)
    idle_lanes: list[Lane] = field(default_factory=list)


class Receiver:
    def __init__(
        self, site: Site, dialer: Dialer, background: Background, on_change: Callable[[], None]
    ) -> None:
        self._site = site
        self._dialer = dialer
        self._background = background
        self._on_change = on_change
        self._pairings: dict[Peer, _Pairing] = {}

    def trial_results(self) -> dict[str, str]:
        """For each peer's incarnation, why its latest trial failed; empty if it worked."""
        return {
            peer.incarnation: pairing.error
            for peer, pairing in self._pairings.items()
            if pairing.error is not None
        }

    def pair_with(self, peers: Iterable[Peer]) -> None:
        """Hand-offs under way from a peer that is no longer listed go on: it may be draining."""
        wanted = dict.fromkeys(peers)
        for peer in [peer for peer in self._pairings if peer not in wanted]:
            pairing = self._pairings.pop(peer)
            pairing.task.cancel()
            for lane in pairing.idle_lanes:
                self._background.start(lane.close())
        for peer in wanted:
            if peer not in self._pairings:
                self._pairings[peer] = _Pairing(self._background.start(self._keep_paired(peer)))
        self._on_change()

    async def try_transfer(self, peer: Peer) -> None:
        """Moves real bytes from the peer to every rank over new lanes, or raises RequestError."""
        for dp_rank in range(self._site.layout.topology.dp_size):
            await self._put_away(await self._open(peer, dp_rank, PAIRING_TRIAL_BYTES))

    def follower_of(self, request: Request) -> Callable[[], None]:
        """Call the result when the request changes. It starts and ends the hand-offs."""
        task: asyncio.Task[None] | None = None
        reserved = asyncio.Event()

        def over(_: object) -> None:
            nonlocal task
            task = None
            reserved.clear()
            self._site.engine.transfer_over(request)

        def follow() -> None:
            nonlocal task
            if task is None:
                if request.state is State.REQUESTED:
                    task = self._background.start(self._fetch(request, reserved))
                    # Not a `finally`: a task that is cancelled before it starts runs no code.
                    task.add_done_callback(over)
            elif request.state is State.RECEIVING:
                reserved.set()
            elif request.state in _GIVEN_UP and not task.cancelling():
                task.cancel()

        return follow

    async def _fetch(self, request: Request, reserved: asyncio.Event) -> None:
        async def reserve() -> None:
            self._site.engine.granted(request)
            await reserved.wait()

        assert request.generation is not None
        assert request.generation.prefill is not None
        peer, dp_rank, engine = request.generation.prefill, request.dp_rank, self._site.engine
        try:
            lane = self._idle_lane(peer, dp_rank) or await self._open(
                peer, dp_rank, LANE_TRIAL_BYTES
            )
            try:
                received = await lane.fetch(request, reserve)
            except BaseException:
                await lane.close()
                raise
        except RequestError as error:
            log.warning("%s", error.message)
            self._site.totals.failures += 1
            if pairing := self._pairings.get(peer):
                pairing.in_doubt.set()
            engine.end(request, error)
            return
        self._site.totals.handoffs += 1
        engine.received(request, received)
        await self._put_away(lane)

    async def _keep_paired(self, peer: Peer) -> None:
        """A failed hand-off leads to a new trial, and a failed trial to another: never to a ban."""
        pairing = self._pairings[peer]
        while True:
            pairing.in_doubt.clear()
            try:
                await self.try_transfer(peer)
            except RequestError as error:
                if pairing.error != error.message:
                    log.warning("trial transfer: %s", error.message)
                pairing.error = error.message
            else:
                pairing.error = ""
            self._on_change()
            await (asyncio.sleep(PAIRING_RETRY_S) if pairing.error else pairing.in_doubt.wait())

    async def _open(self, peer: Peer, dp_rank: int, trial_bytes: int) -> Lane:
        lane = Lane(self._site, peer, dp_rank, self._dialer.prefill(peer.address), self._background)
        try:
            await lane.open(trial_bytes)
        except BaseException:
            await lane.close()
            raise
        lane.listening.add_done_callback(lambda _: self._drop_if_idle(lane))
        return lane

    def _idle_lane(self, peer: Peer, dp_rank: int) -> Lane | None:
        if lanes := self._idle_lanes(peer, dp_rank):
            self._pairings[peer].idle_lanes.remove(lanes[-1])
        return lanes[-1] if lanes else None

    def _idle_lanes(self, peer: Peer, dp_rank: int) -> list[Lane]:
        pairing = self._pairings.get(peer)
        return [lane for lane in pairing.idle_lanes if lane.dp_rank == dp_rank] if pairing else []

    async def _put_away(self, lane: Lane) -> None:
        pairing = self._pairings.get(lane.peer)
        most = ceil_div(MAX_IDLE_LANES, self._site.layout.topology.dp_size)
        if (
            pairing
            and lane.failure is None
            and len(self._idle_lanes(lane.peer, lane.dp_rank)) < most
        ):
            pairing.idle_lanes.append(lane)
        else:
            await lane.close()

    def _drop_if_idle(self, lane: Lane) -> None:
        pairing = self._pairings.get(lane.peer)
        if pairing and lane in pairing.idle_lanes:
            pairing.idle_lanes.remove(lane)
            pairing.in_doubt.set()
            self._background.start(lane.close())
