"""One choice of an answer: what is new in its generation, as text."""

from collections.abc import Sequence
from dataclasses import dataclass

from disagg_api.v1 import worker_pb2 as pb
from disagg_router.chat.calls import Call
from disagg_router.chat.reader import Reader
from disagg_router.dispatch.generation import Generation
from disagg_router.http.order import Order
from disagg_router.text.detokenizer import Detokenizer


@dataclass(slots=True)
class Delta:
    """A stretch of one choice, or all of it. Its tokens are those from `start` to `end`."""

    choice: "Choice"
    start: int
    end: int
    text: str
    reasoning: str = ""
    calls: Sequence[Call] = ()
    finish_reason: str | None = None

    @property
    def token_ids(self) -> list[int]:
        return self.choice.generation.tokens[self.start : self.end]


class Choice:
    def __init__(self, index: int, generation: Generation, order: Order) -> None:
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
        self.finish_reason: str | None = None
        self.last_token_at: float | None = None
        self._prompt_only = order.prompt_only
        self._reader = None if order.reading is None else Reader(order.reading)

    def take(self) -> Delta | None:
        generation, detokenizer = self.generation, self.detokenizer
        start = detokenizer.token_count
        if not generation.finish and (self._prompt_only or start == len(generation.tokens)):
            return None
        if self._prompt_only:
            self.finish_reason = "length"
            return Delta(self, 0, 0, self.echo, finish_reason=self.finish_reason)
        text = detokenizer.feed(generation.tokens[start:])
        if generation.finish:
            text += detokenizer.flush()
        if detokenizer.stopped or generation.finish:
            stopped = detokenizer.stopped or generation.finish == pb.FINISH_STOP
            self.finish_reason = "stop" if stopped else "length"
        delta = Delta(self, start, detokenizer.token_count, text if start else self.echo + text)
        if self._reader is not None:
            parts = self._reader.feed(text, last=self.finish_reason is not None)
            delta.text, delta.reasoning, delta.calls = parts.content, parts.reasoning, parts.calls
            if parts.calls and self.finish_reason == "stop":
                self.finish_reason = "tool_calls"
        delta.finish_reason = self.finish_reason
        return delta


def joined(deltas: Sequence[Delta]) -> Delta:
    last = deltas[-1]
    text, reasoning = "".join(d.text for d in deltas), "".join(d.reasoning for d in deltas)
    return Delta(last.choice, 0, last.end, text, reasoning, last.calls, last.finish_reason)
