"""One choice of an answer: what is new in its generation, as text."""

from collections.abc import Sequence
from dataclasses import dataclass

from disagg_api.v1 import worker_pb2 as pb
from disagg_router.dispatch.generation import Generation
from disagg_router.parsers.output_parser import OutputParser
from disagg_router.parsers.tool_calls import ParsedCall
from disagg_router.processing.input_processor import ProcessedRequest
from disagg_router.telemetry.meter import RequestMeter
from disagg_router.text.detokenizer import Detokenizer


@dataclass(slots=True)
class Delta:
    """A stretch of one choice, or all of it. Its tokens are those from `start` to `end`."""

    choice: "Choice"
    start: int
    end: int
    text: str
    reasoning: str
    calls: Sequence[ParsedCall]
    finish_reason: str | None

    @property
    def token_ids(self) -> list[int]:
        return self.choice.generation.tokens[self.start : self.end]


class Choice:
    """It holds its latest stretch itself, since making a `Delta` for each token would be felt."""

    __slots__ = (
        "_chunks",
        "_last_chunk_at",
        "_meter",
        "_parser",
        "calls",
        "detokenizer",
        "echo",
        "finish_reason",
        "generation",
        "index",
        "reasoning",
        "start",
        "text",
    )

    def __init__(
        self, index: int, generation: Generation, order: ProcessedRequest, meter: RequestMeter
    ) -> None:
        request = generation.request
        self.index = index
        self.generation = generation
        self.echo = order.echoes[index]
        self.detokenizer = Detokenizer(
            order.token_bytes,
            order.stop_strings,
            request.stop_token_ids,
            request.min_tokens,
            include_stop=order.include_stop,
        )
        self.start = 0
        self.text = self.reasoning = ""
        self.calls: Sequence[ParsedCall] = ()
        self.finish_reason: str | None = None
        self._meter, self._chunks = meter, meter.chunks
        self._last_chunk_at = 0.0
        self._parser = None if order.parser_config is None else OutputParser(order.parser_config)

    def advance(self, now: float) -> bool:
        """Moves on to the next stretch, if there is one."""
        generation, detokenizer = self.generation, self.detokenizer
        start = detokenizer.token_count
        new = generation.tokens[start:]
        if not new and not generation.finish:
            return False
        self.start, self.text = start, detokenizer.feed(new)
        if generation.finish or detokenizer.stopped:
            self._finish()
        chunks = self._chunks
        chunks.tokens += detokenizer.token_count - start
        if not start:
            self.text = self.echo + self.text
            self._meter.count_prompt(generation)
            self._meter.count_first_token(now)
        elif new:
            chunks.gaps_s.append(now - self._last_chunk_at)
        self._last_chunk_at = now
        if self._parser is not None:
            self._divide(self._parser)
        return True

    def delta(self) -> Delta:
        start, end = self.start, self.detokenizer.token_count
        return Delta(self, start, end, self.text, self.reasoning, self.calls, self.finish_reason)

    def _finish(self) -> None:
        self.text += self.detokenizer.flush()
        stopped = self.detokenizer.stopped or self.generation.finish == pb.FINISH_STOP
        self.finish_reason = "stop" if stopped else "length"

    def _divide(self, parser: OutputParser) -> None:
        parts = parser.feed(self.text, last=self.finish_reason is not None)
        self.text, self.reasoning, self.calls = parts.content, parts.reasoning, parts.calls
        if parts.calls and self.finish_reason == "stop":
            self.finish_reason = "tool_calls"


class PromptOnly(Choice):
    """Drops the one token that its job had to generate."""

    __slots__ = ()

    def advance(self, now: float) -> bool:
        if not self.generation.finish:
            return False
        self._meter.count_prompt(self.generation)
        self.text, self.finish_reason = self.echo, "length"
        return True
