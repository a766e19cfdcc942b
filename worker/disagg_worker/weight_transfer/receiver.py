"""A starting worker's end: its ready peers as a source of a model's files.

It is called on the thread that loads the model, which hashes and writes each chunk while the event
loop receives the next. A file enters the cache only if it has the digest that its origin gave it.
"""

import asyncio
import logging
import random
import time
from collections.abc import Callable, Coroutine, Iterator, Sequence
from concurrent.futures import Future
from contextlib import closing
from typing import Any, TypeVar

from disagg_api.model_files.cache import DIGEST, CorruptFileError, ModelCache
from disagg_api.model_files.source import File, Listing, OnBytes, UnavailableError
from disagg_api.streams import CopyCall, StreamEndedError
from disagg_api.v1 import weights_pb2 as pb
from disagg_worker.kv_transfer.transport.interface import Link, LinkError, Transport
from disagg_worker.weight_transfer import CHUNK_BYTES, STALL_S

log = logging.getLogger(__name__)

# A peer that has failed is left alone for this long, or each file would wait for it again.
REST_S = 10.0

T = TypeVar("T")


class PeerNetwork:
    """How a thread reaches the peers, whose streams and links belong to the event loop."""

    def __init__(
        self,
        addresses: Callable[[], Sequence[str]],
        dial: Callable[[str], CopyCall],
        transport: Transport,
    ) -> None:
        self.addresses, self.dial, self.transport = addresses, dial, transport
        self.loop = asyncio.get_running_loop()


class _Copy:
    """One Copy RPC and its link. Its calls block, and raise StreamEndedError or LinkError."""

    def __init__(self, network: PeerNetwork) -> None:
        self._network = network
        self._call: CopyCall | None = None
        self._link: Link | None = None
        self._step: asyncio.Task[Any] | None = None

    def ask(self, address: str, request: pb.CopyRequest) -> pb.CopyReply:
        async def ask() -> pb.CopyReply:
            self._call = self._network.dial(address)
            await self._call.write(request)
            return await self._call.read()

        return self._start(ask).result()

    def chunks(self, offer: pb.FileOffer) -> Iterator[memoryview]:
        """Each is valid until the next is asked for."""
        buffers = [memoryview(bytearray(min(CHUNK_BYTES, offer.size_bytes))) for _ in range(2)]

        async def connect() -> None:
            self._link = await self._network.transport.connect(offer.handshake)

        async def receive(start: int) -> memoryview:
            assert self._link is not None
            chunk = buffers[start // CHUNK_BYTES % 2][: offer.size_bytes - start]
            await self._link.receive([chunk])
            return chunk

        self._start(connect).result()
        arrived = None
        for start in range(0, offer.size_bytes, CHUNK_BYTES):
            arriving = self._start(receive, start)
            if arrived is not None:
                yield arrived
            arrived = arriving.result()
        if arrived is not None:
            yield arrived

    def close(self) -> None:
        async def close() -> None:
            if self._step is not None and self._step.cancel():
                await asyncio.wait([self._step])
            if self._link is not None:
                await self._link.close()
            if self._call is not None:
                self._call.close()

        asyncio.run_coroutine_threadsafe(close(), self._network.loop).result()

    def _start(self, step: Callable[..., Coroutine[Any, Any, T]], *args: object) -> Future[T]:
        async def bounded() -> T:
            self._step = asyncio.current_task()
            try:
                async with asyncio.timeout(STALL_S):
                    return await step(*args)
            except TimeoutError:
                raise LinkError(f"it sent nothing for {STALL_S:g} s") from None

        return asyncio.run_coroutine_threadsafe(bounded(), self._network.loop)


class PeerSource:
    def __init__(
        self, network: PeerNetwork, model: str, revision: str | None, cache: ModelCache
    ) -> None:
        self._network, self._cache = network, cache
        self._model, self._revision = model, revision or ""
        self._rests_until: dict[str, float] = {}
        # Peers and files. Another copy would be just as wrong.
        self._corrupt: set[tuple[str, str]] = set()
        self._last_failure = ""

    def listing(self, commit: str) -> Listing:
        def take(copy: _Copy, reply: pb.CopyReply) -> Listing:
            files = {name: File(f.size_bytes, f.etag) for name, f in reply.listing.files.items()}
            if commit not in ("", reply.listing.commit):
                raise ValueError("it listed another commit")
            return Listing.of(reply.listing.commit, files)

        return self._from_any(commit, "", take)

    def download(self, listing: Listing, name: str, on_bytes: OnBytes) -> None:
        def take(copy: _Copy, reply: pb.CopyReply) -> None:
            offer = reply.offer
            if not _is_as_listed(offer, listing.files[name]):
                raise CorruptFileError(f"{name} has another size or digest than is listed")
            chunks = copy.chunks(offer)
            self._cache.add(listing.commit, name, chunks, offer.size_bytes, on_bytes, offer.digest)

        self._from_any(listing.commit, name, take)

    def _from_any(self, commit: str, name: str, take: Callable[[_Copy, pb.CopyReply], T]) -> T:
        request = pb.CopyRequest(
            model=self._model, revision=self._revision, commit=commit, file=name
        )
        addresses, busy = self._network.addresses(), False
        for address in random.sample(addresses, len(addresses)):
            resting = time.monotonic() < self._rests_until.get(address, 0)
            if resting or (address, name) in self._corrupt:
                continue
            try:
                with closing(_Copy(self._network)) as copy:
                    reply = copy.ask(address, request)
                    if reply.busy:
                        busy = True
                    elif reply.refusal:
                        self._last_failure = f"peer {address}: {reply.refusal[:200]}"
                    else:
                        taken = take(copy, reply)
                        log.info("took %s from peer %s", name or "the list of files", address)
                        return taken
            except CorruptFileError as error:
                self._corrupt.add((address, name))
                self._failed(address, error)
            except (StreamEndedError, LinkError, ValueError) as error:
                self._rests_until[address] = time.monotonic() + REST_S
                self._failed(address, error)
        raise UnavailableError("the peers are busy" if busy else self._last_failure, busy=busy)

    def _failed(self, address: str, error: Exception) -> None:
        self._last_failure = f"peer {address}: {error}"
        log.warning("cannot copy from %s", self._last_failure)


def _is_as_listed(offer: pb.FileOffer, listed: File) -> bool:
    """The hub lists digests, so the peer's word is not needed. A bucket's ETag is none."""
    is_comparable = DIGEST.fullmatch(listed.etag) and len(listed.etag) == len(offer.digest)
    is_same = listed.etag == offer.digest if is_comparable else DIGEST.fullmatch(offer.digest)
    return bool(is_same) and listed.size_bytes in (0, offer.size_bytes)
