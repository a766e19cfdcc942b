"""What is still to be written to one session.

It cannot outgrow a batch, however slowly the worker reads: a cancel removes an unsent submit.
"""

import asyncio
from typing import Any

from disagg_api.v1 import worker_pb2 as pb

# Keeps a frame of many long prompts well under the limit on a message's size.
MAX_FRAME_TOKENS = 1 << 20


class Outbox:
    def __init__(self) -> None:
        self._submits: dict[int, pb.Submit] = {}
        self._cancels: list[int] = []
        # The frame's other fields: the latest value of each, and those that are still to be sent.
        self._settings: dict[str, Any] = {}
        self._unsent: dict[str, Any] = {}
        self._filled = asyncio.Event()

    def submit(self, submit: pb.Submit) -> None:
        self._submits[submit.id] = submit
        self._filled.set()

    def cancel(self, attempt_id: int) -> None:
        if self._submits.pop(attempt_id, None) is None:
            self._cancels.append(attempt_id)
            self._filled.set()

    def tell(self, **fields: Any) -> None:
        """Sends those of a frame's fields that differ from what this session was last told."""
        for name, value in fields.items():
            if self._settings.get(name) != value:
                self._settings[name] = self._unsent[name] = value
                self._filled.set()

    async def next_frame(self) -> pb.RouterFrame:
        while not (self._submits or self._cancels or self._unsent):
            self._filled.clear()
            await self._filled.wait()
        frame = pb.RouterFrame(cancels=self._cancels, **self._unsent)
        self._unsent = {}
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
