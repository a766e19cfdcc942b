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
        "_last_token_at",
        "_meter",
        "_prompt_only",
        "_reader",
        "around_reasoning",
        "around_text",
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
        # Kept here by the reply, for the chunks that have only the one or the other.
        self.around_text: tuple[bytes, bytes] | None = None
        self.around_reasoning: tuple[bytes, bytes] | None = None
        self._delta = Delta(self)
        self._meter, self._chunks = meter, meter.chunks
        self._last_token_at = 0.0
        self._prompt_only = order.prompt_only
        self._reader = None if order.reading is None else Reader(order.reading)

    @property
    def finish_reason(self) -> str | None:
        return self._delta.finish_reason

    def take(self) -> Delta | None:
        generation, detokenizer, delta = self.generation, self.detokenizer, self._delta
        if self._prompt_only:
            return self._take_prompt()
        start = detokenizer.token_count
        new = generation.tokens[start:]
        if not new and not generation.finish:
            return None
        text = detokenizer.feed(new)
        if generation.finish or detokenizer.stopped:
            text += detokenizer.flush()
            stopped = detokenizer.stopped or generation.finish == pb.FINISH_STOP
            delta.finish_reason = "stop" if stopped else "length"
        delta.start = start
        delta.end = end = detokenizer.token_count
        delta.text = text if start else self.echo + text
        if not start:
            self._meter.count_prompt(generation)
            self._last_token_at = self._meter.count_first_tokens(end)
        elif new:
            self._last_token_at = self._chunks.count(end - start, self._last_token_at)
        if self._reader is not None:
            parts = self._reader.feed(text, last=delta.finish_reason is not None)
            delta.text, delta.reasoning, delta.calls = parts.content, parts.reasoning, parts.calls
            if parts.calls and delta.finish_reason == "stop":
                delta.finish_reason = "tool_calls"
        return delta

    def _take_prompt(self) -> Delta | None:
        if not self.generation.finish:
            return None
        self._meter.count_prompt(self.generation)
        self._delta.text, self._delta.finish_reason = self.echo, "length"
        return self._delta
