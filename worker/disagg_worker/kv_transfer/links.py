"""One end of a lane's links, one for each pair of ranks, which open, carry and close together."""

from collections.abc import Awaitable, Callable, Sequence

import numpy as np

from disagg_worker.kv_cache.copy_plan import DESTINATION, GROUP, SIZE, SOURCE, Copies, Shipment
from disagg_worker.kv_cache.rank_mapping import Pair
from disagg_worker.kv_transfer.agent import PoolInvitation, PoolLink, Spans
from disagg_worker.kv_transfer.context import Site
from disagg_worker.utils.tasks import all_of, uninterrupted


class Links:
    """After any failure, the blocks are safe only once `close` has returned."""

    def __init__(self, site: Site) -> None:
        self._site = site
        self._links: dict[Pair, PoolLink] = {}

    async def accept(
        self,
        pairs: Sequence[Pair],
        announce: Callable[[list[bytes]], Awaitable[None]],
        trial: bytes,
    ) -> None:
        """`announce` takes the invitations to the peer. Then `trial` goes over each link."""
        invitations: dict[Pair, PoolInvitation] = {}

        async def invite(pair: Pair) -> None:
            invitations[pair] = await self._site.ports[pair.source].invite()

        async def accept(pair: Pair) -> None:
            self._links[pair] = await invitations[pair].accepted()

        try:
            await all_of(map(invite, pairs))
            await announce([invitations[pair].text for pair in pairs])
            await all_of(map(accept, pairs))
        finally:
            await _finish([invitation.withdraw for invitation in invitations.values()])
        await all_of(link.send_trial(trial) for link in self._links.values())

    async def connect(
        self, pairs: Sequence[Pair], invitations: Sequence[bytes], trial_bytes: int
    ) -> set[bytes]:
        """Gives what the links' trials brought."""
        echoes = set()

        async def connect(pair: Pair, invitation: bytes) -> None:
            link = self._links[pair] = await self._site.ports[pair.destination].connect(invitation)
            echoes.add(await link.receive_trial(trial_bytes))

        await all_of(map(connect, pairs, invitations))
        return echoes

    async def send(self, shipments: Sequence[Shipment]) -> None:
        async def send(shipment: Shipment) -> None:
            spans = self._spans(shipment.copies, SOURCE, shipment.pair.source)
            await self._links[shipment.pair].send(spans, packed=shipment.packed)

        await all_of(map(send, shipments))

    async def receive(self, shipments: Sequence[Shipment]) -> None:
        async def receive(shipment: Shipment) -> None:
            spans = self._spans(shipment.copies, DESTINATION, shipment.pair.destination)
            await self._links[shipment.pair].receive(spans, packed=shipment.packed)

        await all_of(map(receive, shipments))

    async def close(self) -> None:
        await _finish([link.close for link in self._links.values()])

    def _spans(self, copies: Copies, side: int, rank: int) -> Spans:
        spans: Spans = copies[:, [side, SIZE]]
        spans[:, 0] += np.take(self._site.group_offsets(rank), copies[:, GROUP])
        return spans


async def _finish(cleanups: Sequence[Callable[[], Awaitable[None]]]) -> None:
    if cleanups:
        await uninterrupted(all_of(cleanup() for cleanup in cleanups))
