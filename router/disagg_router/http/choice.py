"""One choice of an answer: what is new in its generation, as text."""

from collections.abc import Sequence
from dataclasses import dataclass

from disagg_api.v1 import worker_pb2 as pb
from disagg_router.chat.calls import Call
from disagg_router.chat.reader import Reader
from disagg_router.dispatch.generation import Generation
from disagg_router.http.order import Order
from disagg_router.telemetry.meter import RequestMeter
from disagg_router.text.detokenizer import Detokenizer


@dataclass(slots=True)
class Delta:
    """A stretch of one choice, or all of it. Its tokens are those from `start` to `end`."""

    choice: "Choice"
    start: int = 0
    end: int = 0
    text: str = ""
    reasoning: str = ""
    calls: Sequence[Call] = ()
    finish_reason: str | None = None

    @property
    def token_ids(self) -> list[int]:
        return self.choice.generation.tokens[self.start : self.end]


class Choice:
    """It has one delta, good until the next is taken: making one for each token would be felt."""

    __slots__ = (
        "_chunks",
        "_delta",
        "_last_chunk_at",
        "_meter",
        "_reader",
        "around",
        "around_is_for_content",
        "detokenizer",
        "echo",
        "generation",
        "index",
    )

    def __init__(
        self, index: int, generation: Generation, order: Order, meter: RequestMeter
    ) -> None:
        job = generation.job
        self.index = index
        self.generation = generation
        self.echo = order.echoes[index]
        self.detokenizer = Detokenizer(
            order.token_bytes,
            order.stop_strings,
            job.stop_token_ids,
            job.min_tokens,
            include_stop=order.include_stop,
        )
        # Kept here by the reply: the bytes before and after the text of a chunk with nothing else.
        self.around = (b"", b"")
        self.around_is_for_content: bool | None = None
        self._delta = Delta(self)
        self._meter, self._chunks = meter, meter.chunks
        self._last_chunk_at = 0.0
        self._reader = None if order.reading is None else Reader(order.reading)

    @property
    def finish_reason(self) -> str | None:
        return self._delta.finish_reason

    def take(self, now: float) -> Delta | None:
        generation, detokenizer, delta = self.generation, self.detokenizer, self._delta
        start = delta.end
        new = generation.tokens[start:]
        if not new and not generation.finish:
            return None
        delta.text = detokenizer.feed(new)
        delta.start = start
        delta.end = end = detokenizer.token_count
        if generation.finish or detokenizer.stopped:
            self._finish(delta)
        chunks = self._chunks
        chunks.tokens += end - start
        if not start:
            delta.text = self.echo + delta.text
            self._meter.count_prompt(generation)
            self._meter.count_first_token(now)
        elif new:
            chunks.gaps_s.append(now - self._last_chunk_at)
        self._last_chunk_at = now
        if self._reader is not None:
            _divide(delta, self._reader)
        return delta

    def _finish(self, delta: Delta) -> None:
        delta.text += self.detokenizer.flush()
        stopped = self.detokenizer.stopped or self.generation.finish == pb.FINISH_STOP
        delta.finish_reason = "stop" if stopped else "length"


class PromptOnly(Choice):
    """Drops the one token that its job had to generate."""

    __slots__ = ()

    def take(self, now: float) -> Delta | None:
        if not self.generation.finish:
            return None
        self._meter.count_prompt(self.generation)
        self._delta.text, self._delta.finish_reason = self.echo, "length"
        return self._delta


def _divide(delta: Delta, reader: Reader) -> None:
    parts = reader.feed(delta.text, last=delta.finish_reason is not None)
    delta.text, delta.reasoning, delta.calls = parts.content, parts.reasoning, parts.calls
    if parts.calls and delta.finish_reason == "stop":
        delta.finish_reason = "tool_calls"
