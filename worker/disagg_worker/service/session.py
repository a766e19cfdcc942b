"""One router's stream: its requests go in, and their tokens and the worker's state come out.

Nothing is queued for the router. A frame is built from the requests' present state when the stream
can take one, so a slow router costs no memory and gets larger frames.
"""

import asyncio
import contextlib
from dataclasses import dataclass
from typing import Protocol

from disagg_api.errors import RequestError
from disagg_api.streams import SessionStream, StreamEndedError, error_to_wire
from disagg_api.v1 import worker_pb2 as pb
from disagg_worker.core.plan import Sampling
from disagg_worker.core.request import Finish, Generation, Peer, Request
from disagg_worker.engine import Watcher

_FINISH = {Finish.STOP: pb.FINISH_STOP, Finish.LENGTH: pb.FINISH_LENGTH}


class Host(Protocol):
    """What a session needs of its worker."""

    def generate(self, request: Request, watcher: Watcher) -> None: ...

    def cancel(self, request: Request) -> None: ...

    def peers_changed(self) -> None: ...

    def info(self) -> pb.WorkerInfo: ...

    def load(self) -> pb.WorkerLoad: ...


@dataclass(slots=True)
class _Entry:
    request: Request
    arrived_with: int
    reported: int


class Session:
    def __init__(self, host: Host, stream: SessionStream) -> None:
        self.prefill_peers: list[Peer] = []
        self._host = host
        self._stream = stream
        self._entries: dict[int, _Entry] = {}
        self._with_news: dict[int, _Entry] = {}
        self._wake = asyncio.Event()
        self._caught_up = asyncio.Event()

    def wake(self) -> None:
        self._caught_up.clear()
        self._wake.set()

    async def flushed(self) -> None:
        await self._caught_up.wait()

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as tasks:
                writing = tasks.create_task(self._write_frames())
                await self._read_frames()
                writing.cancel()
        finally:
            self._caught_up.set()
            # Newest first, so that the blocks of one do not admit the next.
            for entry in reversed(list(self._entries.values())):
                self._host.cancel(entry.request)

    async def _read_frames(self) -> None:
        with contextlib.suppress(StreamEndedError):
            while True:
                self._apply(await self._stream.read())

    def _apply(self, frame: pb.RouterFrame) -> None:
        if frame.HasField("prefill_peers"):
            self.prefill_peers = [_peer(peer) for peer in frame.prefill_peers.peers]
            self._host.peers_changed()
        for submit in frame.submits:
            if submit.id not in self._entries:
                self._submit(submit.id, _request(submit))
        for request_id in frame.cancels:
            if entry := self._entries.pop(request_id, None):
                self._host.cancel(entry.request)
                self._with_news.pop(request_id, None)

    def _submit(self, request_id: int, request: Request) -> None:
        entry = _Entry(request, len(request.tokens), len(request.tokens))
        self._entries[request_id] = entry

        def note(_: Request) -> None:
            if request.outcome is not None or len(request.tokens) > entry.reported:
                self._with_news[request_id] = entry
                self.wake()

        try:
            self._host.generate(request, note)
        except RequestError as error:
            request.end(error)
            note(request)

    async def _write_frames(self) -> None:
        info = load = None
        with contextlib.suppress(StreamEndedError):
            while True:
                self._wake.clear()
                new_info, new_load = self._host.info(), self._host.load()
                if self._with_news or new_info != info or new_load != load:
                    frame = pb.WorkerFrame(
                        info=new_info if new_info != info else None,
                        load=new_load,
                        outputs=[self._output(*item) for item in self._with_news.items()],
                    )
                    self._with_news.clear()
                    info, load = new_info, new_load
                    await self._stream.write(frame)
                if not self._wake.is_set():
                    self._caught_up.set()
                    await self._wake.wait()

    def _output(self, request_id: int, entry: _Entry) -> pb.Output:
        request, outcome = entry.request, entry.request.outcome
        output = pb.Output(id=request_id, token_ids=request.tokens[entry.reported :])
        if entry.reported == entry.arrived_with:
            output.cached_tokens = request.cached
        entry.reported = len(request.tokens)
        if outcome is not None:
            del self._entries[request_id]
            if isinstance(outcome, RequestError):
                output.error.CopyFrom(error_to_wire(outcome))
            else:
                output.finish = _FINISH[outcome]
        return output


def _peer(peer: pb.Peer) -> Peer:
    return Peer(peer.address, peer.incarnation)


def _request(submit: pb.Submit) -> Request:
    tokens, sampling = list(submit.token_ids), submit.sampling
    generation = Generation(
        max_length=len(tokens) + submit.max_new_tokens,
        min_length=len(tokens) + submit.min_new_tokens,
        stop_tokens=tuple(submit.stop_token_ids),
        sampling=Sampling(
            sampling.temperature, sampling.top_p, sampling.top_k, sampling.seed, sampling.choice
        ),
        prefill=_peer(submit.prefill) if submit.HasField("prefill") else None,
        local_prefill_tokens=submit.local_prefill_tokens,
    )
    return Request(tokens, generation)
