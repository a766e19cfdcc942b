"""What /v1/responses and /v1/messages share on the way out: a reply as a row of blocks."""

from abc import abstractmethod
from typing import Literal, TypeAlias

import orjson

from disagg_router.parsers.calls import CallDelta
from disagg_router.protocols.base import Delta, GenerationRequest, ResponseFormatter
from disagg_router.protocols.messages import Json

Kind: TypeAlias = Literal["reasoning", "text", "call"]


def named_event(name: str, /, **fields: object) -> bytes:
    payload: Json = {"type": name, **fields}
    return b"event: %b\ndata: %b\n\n" % (name.encode(), orjson.dumps(payload))


class BlockFormatter(ResponseFormatter):
    """Opens, extends and closes blocks of reasoning, text and calls, one at a time."""

    def __init__(self, request: GenerationRequest) -> None:
        super().__init__(request)
        # The latest block's place, and its kind while it is open.
        self._index = -1
        self._kind: Kind | None = None
        self._finish_reason: str | None = None
        self._stop_reason: str | int | None = None

    def stream_delta(self, delta: Delta) -> bytes:
        events = b""
        if delta.reasoning:
            events = self._write("reasoning", delta.reasoning)
        if delta.text:
            events += self._write("text", delta.text)
        for call in delta.tool_calls:
            events += self._write_call(call)
        if delta.finish_reason:
            self._finish_reason, self._stop_reason = delta.finish_reason, delta.stop_reason
            if self._index < 0:  # Clients take the first block for granted.
                events += self._begin("text")
            events += self._end(is_whole=delta.finish_reason != "length")
        return events

    @abstractmethod
    def _open(self, kind: Kind, call: CallDelta | None) -> bytes: ...

    @abstractmethod
    def _extend(self, piece: str) -> bytes: ...

    @abstractmethod
    def _close(self, kind: Kind, *, is_whole: bool) -> bytes: ...

    def _write(self, kind: Kind, piece: str) -> bytes:
        if self._kind == kind:
            return self._extend(piece)
        return self._begin(kind) + self._extend(piece)

    def _write_call(self, call: CallDelta) -> bytes:
        events = self._begin("call", call) if call.id else b""
        if call.arguments:
            events += self._extend(call.arguments)
        if call.state != "open":
            events += self._end(is_whole=call.state == "complete")
        return events

    def _begin(self, kind: Kind, call: CallDelta | None = None) -> bytes:
        events = self._end(is_whole=True)
        self._index, self._kind = self._index + 1, kind
        return events + self._open(kind, call)

    def _end(self, *, is_whole: bool) -> bytes:
        kind, self._kind = self._kind, None
        return self._close(kind, is_whole=is_whole) if kind else b""
