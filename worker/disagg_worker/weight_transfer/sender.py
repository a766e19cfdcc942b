"""A ready worker's end: offers the files that it loaded, and sends a few at a time."""

import asyncio
import logging
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from io import BufferedReader
from pathlib import Path

from disagg_api.model_files.cache import ModelCache, commit_of
from disagg_api.model_files.source import File, Listing
from disagg_api.streams import CopyStream, StreamEndedError
from disagg_api.v1 import weights_pb2 as pb
from disagg_worker.kv_transfer.transport.interface import LinkError, Transport, UnsafeBuffersError
from disagg_worker.utils.tasks import uninterrupted
from disagg_worker.weight_transfer import CHUNK_BYTES, STALL_S

log = logging.getLogger(__name__)

MAX_SENDS = 2


@dataclass(frozen=True, slots=True)
class Offer:
    """A snapshot, with the digests that its files had when they were loaded."""

    model: str
    revision: str
    folder: Path
    listing: Listing
    digests: dict[str, str]

    @classmethod
    def of(cls, model: str, revision: str | None, folder: Path) -> "Offer":
        cache, commit = ModelCache(folder.parents[1]), commit_of(folder)
        # Another program's cache, used without the hub, has no listing.
        listing = cache.listing(commit) or Listing.of(
            commit, {str(p.relative_to(folder)): File() for p in folder.rglob("*") if p.is_file()}
        )
        digests = {name: digest for name in listing.files if (digest := cache.digest(commit, name))}
        return cls(model, revision or "", folder, listing, digests)

    def answers(self, request: pb.CopyRequest) -> bool:
        if request.commit:
            return (request.model, request.commit) == (self.model, self.listing.commit)
        return (request.model, request.revision) == (self.model, self.revision)


class WeightSender:
    def __init__(self, on_crash: Callable[[BaseException], None]) -> None:
        self._on_crash = on_crash
        self._offers: Sequence[Offer] = ()
        self._transport: Transport | None = None
        self._sends = 0
        # Its own, so that a slow disk holds up nothing that requests need.
        self._disk = ThreadPoolExecutor(MAX_SENDS, "weights")

    def offer(self, offers: Sequence[Offer], transport: Transport) -> None:
        self._offers, self._transport = offers, transport

    async def serve(self, stream: CopyStream) -> None:
        """Serves one Copy RPC."""
        try:
            async with asyncio.timeout(STALL_S):
                request = await stream.read()
            await self._answer(request, stream)
        except (StreamEndedError, LinkError, OSError) as error:  # TimeoutError is the last kind.
            log.warning("a starting worker's copy broke off: %s", str(error) or "it stalled")
        except UnsafeBuffersError as error:
            self._on_crash(error)

    async def _answer(self, request: pb.CopyRequest, stream: CopyStream) -> None:
        offer = next((each for each in self._offers if each.answers(request)), None)
        if offer is None:
            await stream.write(pb.CopyReply(refusal="it has not loaded that model and revision"))
        elif not request.file:
            files = {n: pb.ListedFile(**f._asdict()) for n, f in offer.listing.files.items()}
            listing = pb.FileListing(commit=offer.listing.commit, files=files)
            await stream.write(pb.CopyReply(listing=listing))
        elif request.file not in offer.digests:
            await stream.write(pb.CopyReply(refusal="it has no such file with a known digest"))
        elif self._sends >= MAX_SENDS:
            await stream.write(pb.CopyReply(busy=True))
        else:
            self._sends += 1
            try:
                await self._send(offer.folder / request.file, offer.digests[request.file], stream)
            finally:
                self._sends -= 1

    async def _send(self, path: Path, digest: str, stream: CopyStream) -> None:
        assert self._transport is not None
        loop = asyncio.get_running_loop()
        file, size_bytes = await loop.run_in_executor(self._disk, _open, path)
        buffer = memoryview(bytearray(min(CHUNK_BYTES, size_bytes)))
        async with AsyncExitStack() as stack, asyncio.timeout(STALL_S) as limit:
            stack.callback(self._disk.submit, file.close)
            handshake = self._transport.new_handshake()
            stack.push_async_callback(lambda: uninterrupted(handshake.withdraw()))
            offer = pb.FileOffer(size_bytes=size_bytes, digest=digest, handshake=handshake.text)
            await stream.write(pb.CopyReply(offer=offer))
            link = await handshake.accepted()
            stack.push_async_callback(lambda: uninterrupted(link.close()))
            for start in range(0, size_bytes, CHUNK_BYTES):
                chunk = buffer[: size_bytes - start]
                if await loop.run_in_executor(self._disk, file.readinto, chunk) != len(chunk):
                    raise OSError(f"{path} has become shorter")
                await link.send([chunk])
                limit.reschedule(loop.time() + STALL_S)
            # To close the link now could cut off the last chunk.
            with suppress(StreamEndedError):
                await stream.read()


def _open(path: Path) -> tuple[BufferedReader, int]:
    file = path.open("rb")
    return file, os.fstat(file.fileno()).st_size
