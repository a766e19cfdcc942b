"""One router's stream: requests go in; tokens, the worker's state and cache changes come out.

Nothing is queued for the router. A frame is built from the requests' present state when the stream
can take one, so a slow router costs no memory and gets larger frames.
"""

import asyncio
import contextlib
from collections.abc import Callable
from typing import Protocol

from disagg_api.errors import RequestError
from disagg_api.streams import ROLL_CALL_S, SessionStream, StreamEndedError
from disagg_api.v1 import worker_pb2 as pb
from disagg_worker.core.request import Peer, Request
from disagg_worker.engine.engine import Watcher
from disagg_worker.server.messages import KVEventEncoder, OutputTracker, peer_from, request_from

# A frame is closed once its logprobs exceed this, well below gRPC's message limit.
FULL_FRAME_BYTES = 1 << 20


class Host(Protocol):
    """What a session needs of its worker."""

    def generate(self, request: Request, watcher: Watcher) -> None: ...

    def cancel(self, request: Request) -> None: ...

    def peers_changed(self) -> None: ...

    def info(self) -> pb.WorkerInfo: ...

    def load(self) -> pb.WorkerLoad: ...

    def subscribe_kv_events(self) -> KVEventEncoder | None: ...

    def on_commit(self, commit: str) -> None: ...

    def on_weight_peers(self, addresses: list[str]) -> None: ...

    def tokenizer_files(self) -> bytes: ...


class Session:
    def __init__(self, host: Host, stream: SessionStream) -> None:
        self.prefill_peers: list[Peer] = []
        self.has_no_successor = False
        # Its router may have another worker fetch KV from this one, which is draining.
        self.needs_kv = False
        self._owes_tokenizer = self._owes_roll_call = False
        self._roll_call: asyncio.TimerHandle | None = None
        self._host = host
        self._stream = stream
        self._trackers: dict[int, OutputTracker] = {}
        self._with_output: dict[int, OutputTracker] = {}
        self._info: pb.WorkerInfo | None = None
        self._info_may_differ = True
        self._cache: KVEventEncoder | None = None
        self._wake = asyncio.Event()
        self._caught_up = asyncio.Event()

    def wake(self) -> None:
        """Schedules a frame that checks the worker's info as well as its load."""
        self._info_may_differ = True
        self.load_changed()

    def load_changed(self) -> None:
        self._caught_up.clear()
        self._wake.set()

    @property
    def requests(self) -> list[Request]:
        return [tracker.request for tracker in self._trackers.values()]

    def offer_answers(self, offer: Callable[[Request], None]) -> None:
        """Asks the router to move the answers that have begun."""
        for tracker in self._trackers.values():
            request = tracker.request
            if request.outcome is None and request.has_begun and not request.is_leaving:
                offer(request)
                self.needs_kv = True
                self._with_output[tracker.id] = tracker
                self.load_changed()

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
            if self._roll_call is not None:
                self._roll_call.cancel()
            if self._cache is not None:
                self._cache.subscription.close()
            for tracker in list(self._trackers.values()):
                self._host.cancel(tracker.request)

    async def _read_frames(self) -> None:
        with contextlib.suppress(StreamEndedError):
            while True:
                self._apply(await self._stream.read())

    def _apply(self, frame: pb.RouterFrame) -> None:
        if frame.HasField("prefill_peers"):
            self.prefill_peers = [peer_from(peer) for peer in frame.prefill_peers.peers]
            self._host.peers_changed()
        if frame.HasField("has_no_successor"):
            self.has_no_successor = frame.has_no_successor
            self._host.peers_changed()
        if frame.weight_peers.addresses:
            self._host.on_weight_peers(list(frame.weight_peers.addresses))
        if frame.may_exit:
            self.needs_kv = False
            self._host.peers_changed()
        if frame.HasField("commit"):
            self._host.on_commit(frame.commit)
        if frame.send_tokenizer:
            self._owes_tokenizer = True
            self.load_changed()
        if frame.watch_cache and self._cache is None:
            self._cache = self._host.subscribe_kv_events()
            self.load_changed()
        for submit in frame.submits:
            if submit.id not in self._trackers:
                self._submit(OutputTracker(submit.id, request_from(submit)))
        for request_id in frame.cancels:
            if tracker := self._trackers.pop(request_id, None):
                self._host.cancel(tracker.request)
                self._with_output.pop(request_id, None)

    def _submit(self, tracker: OutputTracker) -> None:
        self._trackers[tracker.id] = tracker
        self._plan_roll_call()

        def on_change(_: Request) -> None:
            if tracker.has_output:
                self._with_output[tracker.id] = tracker
                self.load_changed()

        try:
            self._host.generate(tracker.request, on_change)
        except RequestError as error:
            tracker.request.end(error)
            on_change(tracker.request)

    def _plan_roll_call(self) -> None:
        """Schedules the periodic `alive_ids`, by which the router detects lost requests."""

        def call() -> None:
            self._roll_call, self._owes_roll_call = None, bool(self._trackers)
            self._plan_roll_call()
            self.load_changed()

        if self._trackers and self._roll_call is None:
            self._roll_call = asyncio.get_running_loop().call_later(ROLL_CALL_S, call)

    async def _write_frames(self) -> None:
        load = None
        with contextlib.suppress(StreamEndedError):
            while True:
                self._wake.clear()
                new_info, new_load = self._new_info(), self._host.load()
                cache = self._cache.next_changes() if self._cache else None
                has_changed = new_info is not None or cache is not None or new_load != load
                if self._with_output or self._owes_tokenizer or self._owes_roll_call or has_changed:
                    load = new_load
                    frame = pb.WorkerFrame(info=new_info, load=load, cache=cache)
                    self._add_owed(frame)
                    self._add_outputs(frame)
                    await self._stream.write(frame)
                if self._cache and self._cache.subscription.pending:
                    await asyncio.sleep(0)  # A large cache is sent over many loop iterations.
                elif not self._wake.is_set() and not self._with_output:
                    self._caught_up.set()
                    await self._wake.wait()

    def _new_info(self) -> pb.WorkerInfo | None:
        if not self._info_may_differ:
            return None
        sent, self._info, self._info_may_differ = self._info, self._host.info(), False
        return None if self._info == sent else self._info

    def _add_owed(self, frame: pb.WorkerFrame) -> None:
        if self._owes_tokenizer:
            frame.tokenizer_files = self._host.tokenizer_files()
        if self._owes_roll_call:
            frame.alive_ids.extend(r.id for r in self._trackers.values() if not r.request.outcome)
        self._owes_tokenizer = self._owes_roll_call = False

    def _add_outputs(self, frame: pb.WorkerFrame) -> None:
        next_tokens, size_bytes = {}, 0
        for tracker in list(self._with_output.values()):
            del self._with_output[tracker.id]
            if (token := tracker.take_single_token()) is not None:
                next_tokens[tracker.id] = token
                continue
            if tracker.request.outcome is not None:
                del self._trackers[tracker.id]
            frame.outputs.append(output := tracker.take_output())
            if tracker.request.context.logits_params is not None:
                size_bytes += output.ByteSize()
                if size_bytes > FULL_FRAME_BYTES:
                    break
        frame.next_ids.extend(next_tokens)
        frame.next_token_ids.extend(next_tokens.values())
