"""Lets any task post to a stream that only one may write."""

import asyncio
import contextlib
from typing import Any, Generic, TypeVar

from disagg_api.streams import Stream, StreamEndedError

T = TypeVar("T")


class Outbox(Generic[T]):
    """Lets any task post to a single-writer stream. It needs no bound: each link has one call at a
    time, and silent peers time out."""

    def __init__(self) -> None:
        self._frames: asyncio.Queue[T] = asyncio.Queue()

    def post(self, frame: T) -> None:
        self._frames.put_nowait(frame)

    async def deliver(self, stream: Stream[Any, T]) -> None:
        """Returns when the stream has ended, which its reader learns too."""
        with contextlib.suppress(StreamEndedError):
            while True:
                await stream.write(await self._frames.get())
