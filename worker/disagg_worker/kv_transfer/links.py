"""A transfer session's links, one for each pair of ranks, which open and close together."""

from collections.abc import Awaitable, Callable, Sequence

import numpy as np

from disagg_worker.kv_cache.copy_plan import DESTINATION, GROUP, SIZE, SOURCE, Copies, TransferBatch
from disagg_worker.kv_cache.rank_mapping import RankPair
from disagg_worker.kv_transfer.agent import AgentLink, Spans
from disagg_worker.kv_transfer.context import TransferContext
from disagg_worker.utils.tasks import all_of, uninterrupted


class Links:
    """One end of the links. After a failure, blocks may be reused only once `close` returns."""

    def __init__(self, context: TransferContext) -> None:
        self._context = context
        self._links: dict[RankPair, AgentLink] = {}

    async def accept(
        self,
        pairs: Sequence[RankPair],
        announce: Callable[[list[bytes]], Awaitable[None]],
        trial: bytes,
    ) -> None:
        """Opens the sending end: announces the handshakes, then sends `trial` on each link."""
        agents, handshakes = self._context.agents, {}
        self._links = {pair: agents[pair.source].new_link() for pair in pairs}

        async def offer(pair: RankPair) -> None:
            handshakes[pair] = await self._links[pair].offer()

        await all_of(map(offer, pairs))
        await announce([handshakes[pair] for pair in pairs])
        await all_of(link.accept() for link in self._links.values())
        await all_of(link.send_trial(trial) for link in self._links.values())

    async def connect(
        self, pairs: Sequence[RankPair], handshakes: Sequence[bytes], trial_bytes: int
    ) -> set[bytes]:
        """Opens the receiving end, and returns the distinct trial payloads that arrived."""
        agents, echoes = self._context.agents, set()
        self._links = {pair: agents[pair.destination].new_link() for pair in pairs}

        async def connect(link: AgentLink, handshake: bytes) -> None:
            await link.connect(handshake)
            echoes.add(await link.receive_trial(trial_bytes))

        await all_of(map(connect, self._links.values(), handshakes))
        return echoes

    async def send(self, batches: Sequence[TransferBatch]) -> None:
        async def send(batch: TransferBatch) -> None:
            spans = self._spans(batch.copies, SOURCE, batch.pair.source)
            await self._links[batch.pair].send(spans, packed=batch.packed)

        await all_of(map(send, batches))

    async def receive(self, batches: Sequence[TransferBatch]) -> None:
        async def receive(batch: TransferBatch) -> None:
            spans = self._spans(batch.copies, DESTINATION, batch.pair.destination)
            await self._links[batch.pair].receive(spans, packed=batch.packed)

        await all_of(map(receive, batches))

    async def close(self) -> None:
        if self._links:
            await uninterrupted(all_of(link.close() for link in self._links.values()))

    def _spans(self, copies: Copies, side: int, rank: int) -> Spans:
        spans: Spans = copies[:, [side, SIZE]]
        spans[:, 0] += np.take(self._context.group_offsets(rank), copies[:, GROUP])
        return spans
