"""What is still to be written to one session.

It cannot outgrow a batch, however slowly the worker reads: a cancel removes an unsent submit.
"""

import asyncio

from disagg_api.v1 import worker_pb2 as pb

# Keeps a frame of many long prompts well under the limit on a message's size.
MAX_FRAME_TOKENS = 1 << 20


class Outbox:
    def __init__(self) -> None:
        self._submits: dict[int, pb.Submit] = {}
        self._cancels: list[int] = []
        self._peers: pb.PrefillPeers | None = None
        self._watches_cache = self._watch_sent = False
        self._filled = asyncio.Event()

    def submit(self, submit: pb.Submit) -> None:
        self._submits[submit.id] = submit
        self._filled.set()

    def cancel(self, attempt_id: int) -> None:
        if self._submits.pop(attempt_id, None) is None:
            self._cancels.append(attempt_id)
            self._filled.set()

    def announce(self, peers: pb.PrefillPeers) -> None:
        self._peers = peers
        self._filled.set()

    def watch_cache(self) -> None:
        if not self._watches_cache:
            self._watches_cache = True
            self._filled.set()

    async def next_frame(self) -> pb.RouterFrame:
        while not (
            self._submits
            or self._cancels
            or self._peers is not None
            or self._watches_cache != self._watch_sent
        ):
            self._filled.clear()
            await self._filled.wait()
        frame = pb.RouterFrame(
            cancels=self._cancels,
            prefill_peers=self._peers,
            watch_cache=self._watches_cache != self._watch_sent,
        )
        self._peers, self._watch_sent = None, self._watches_cache
        # A worker applies submits before cancels, so in one frame they could overfill its batch.
        if self._cancels:
            self._cancels = []
        else:
            self._move_submits(frame)
        return frame

    def _move_submits(self, frame: pb.RouterFrame) -> None:
        tokens = 0
        while self._submits and tokens < MAX_FRAME_TOKENS:
            submit = self._submits.pop(next(iter(self._submits)))
            frame.submits.append(submit)
            tokens += len(submit.token_ids)
