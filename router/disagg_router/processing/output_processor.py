"""Output processing: detokenizes and parses each choice's new tokens, and emits them as `Delta`s.

`ChoiceStream.drain` is the only reader of a choice's tokens. Streamed and unstreamed replies differ
only in the `Sink` that it feeds. It runs for every token, from the `StreamFlusher` while the
request's task sleeps, so it never awaits and it allocates as little as it can.
"""

import asyncio
import time
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import orjson

from disagg_api.errors import RequestError
from disagg_api.v1 import worker_pb2 as pb
from disagg_router.dispatch.dispatcher import Admission, Dispatcher
from disagg_router.dispatch.generation import Generation
from disagg_router.parsers.calls import CallDelta, whole_calls
from disagg_router.parsers.output_parser import AnswerPart, Section, parsers_for
from disagg_router.processing.flusher import StreamFlusher, Write
from disagg_router.processing.input_processor import ProcessedRequest
from disagg_router.processing.reasoning import ReasoningDetokenizer
from disagg_router.protocols.base import MAX_LOGPROBS, Affixes, Delta, Usage
from disagg_router.telemetry.meter import RequestMeter
from disagg_router.telemetry.vllm_requests import Answer
from disagg_router.text.detokenizer import Detokenizer
from disagg_router.validation import invalid


def unframed(size: int) -> Affixes:
    return b"", b""


class Sink(NamedTuple):
    """A destination for deltas. Any bytes that `emit` returns are written to the transport."""

    emit: Callable[[Delta], bytes | None] | None
    transport: asyncio.Transport | None = None
    # Gives the HTTP chunk framing for a write of a given size.
    framing: Callable[[int], Affixes] = unframed
    # `ResponseFormatter.template`, which bypasses `emit` for plain text.
    template: Callable[[Delta], Affixes] | None = None


# Leaves new tokens in their generation, and wakes the request's task.
_DETACHED = Sink(None)


class OutputProcessor:
    """Submits a request's choices to the dispatcher, and follows them to their end."""

    def __init__(
        self,
        dispatcher: Dispatcher,
        admission: Admission,
        request: ProcessedRequest,
        meter: RequestMeter,
        flusher: StreamFlusher,
    ) -> None:
        self._dispatcher = dispatcher
        self._wakeup = asyncio.Event()
        self._failure: Exception | None = None
        self.generations = dispatcher.start(
            admission, request.engine_requests, arrived_at=meter.arrived_at
        )
        # A prompt counts once in the usage, however many choices it has.
        self._first_choices = [g for g in self.generations if g.request.sampling.choice == 0]
        kind: type[ChoiceStream] = ParsedStream if request.parser_config else ChoiceStream
        kind = PromptOnlyStream if request.prompt_only else kind
        self._choices = self._unfinished = [
            kind(index, generation, request, meter, flusher, self._wake)
            for index, generation in enumerate(self.generations)
        ]
        meter.output = self

    @property
    def is_finished(self) -> bool:
        return not self._unfinished

    @property
    def finish_reasons(self) -> list[str]:
        return [choice.finish_reason for choice in self._choices if choice.finish_reason]

    def answers(self) -> list[Answer]:
        return [
            Answer(choice.generation, choice.finish_reason, choice.detokenizer.token_count)
            for choice in self._choices
        ]

    def usage(self) -> Usage:
        return Usage(
            prompt_tokens=sum(len(each.request.prompt) for each in self._first_choices),
            cached_tokens=sum(each.cached_tokens for each in self._first_choices),
            output_tokens=sum(choice.detokenizer.token_count for choice in self._choices),
            reasoning_tokens=sum(choice.reasoning_tokens for choice in self._choices),
        )

    async def next_deltas(self, sink: Sink | None = None) -> list[Delta]:
        """Waits for new output. A choice's error is raised after the tokens that preceded it.

        With a sink, output goes there until a choice ends or the client falls behind. Only what
        the sink did not get is returned, which may be nothing.
        """
        while not (deltas := self._drain_backlog()):
            self._attach(sink or _DETACHED)
            try:
                await self._wakeup.wait()
            finally:
                self._attach(_DETACHED)
            if sink:
                return self._drain_backlog()
        return deltas

    async def full_output(self, logprobs_per_token: int) -> list[Delta]:
        """Waits for all choices to finish, and returns each one's deltas merged into one."""
        texts: list[list[str]] = [[] for _ in self._choices]
        reasonings: list[list[str]] = [[] for _ in self._choices]
        calls: list[list[CallDelta]] = [[] for _ in self._choices]
        merged: dict[int, Delta] = {}
        tokens = 0

        def accumulate(delta: Delta) -> None:
            nonlocal tokens
            index = delta.index
            texts[index].append(delta.text)
            reasonings[index].append(delta.reasoning)
            calls[index] += delta.tool_calls
            if delta.finish_reason:
                text, reasoning = "".join(texts[index]), "".join(reasonings[index])
                merged[index] = replace(
                    delta,
                    start=0,
                    text=text,
                    reasoning=reasoning,
                    tool_calls=list(whole_calls(calls[index])),
                )
            tokens += delta.end - delta.start
            if tokens * logprobs_per_token > MAX_LOGPROBS:
                problem = f"the reply would have over {MAX_LOGPROBS}; stream it, or ask for fewer"
                raise invalid("logprobs", problem)

        while not self.is_finished:
            for delta in await self.next_deltas(Sink(accumulate)):
                accumulate(delta)
        return [merged[index] for index in range(len(self._choices))]

    def _attach(self, sink: Sink) -> None:
        for choice in self._unfinished:
            choice.attach(sink)

    def _wake(self, failure: Exception | None) -> None:
        self._failure = self._failure or failure
        if not self._wakeup.is_set():
            self._attach(_DETACHED)
            self._wakeup.set()

    def _drain_backlog(self) -> list[Delta]:
        """Returns the output that no sink has taken, and releases the choices that finished."""
        deltas: list[Delta] = []
        backlog, now = Sink(deltas.append), time.monotonic()
        for choice in self._unfinished:
            if not choice.finish_reason and self._failure is None:
                choice.attach(backlog)
                choice.drain(now)
                choice.attach(_DETACHED)
        self._wakeup.clear()
        if self._failure is not None:
            raise self._failure
        if finished := [choice.generation for choice in self._unfinished if choice.finish_reason]:
            self._unfinished = [choice for choice in self._unfinished if not choice.finish_reason]
            # A worker does not see stop strings, and would go on generating.
            self._dispatcher.cancel(finished)
        failed = [c.generation.error for c in self._unfinished if c.generation.error]
        if failed and not any(delta.generation.error for delta in deltas):
            raise RequestError(failed[0].code, failed[0].message, failed[0].param)
        return deltas


class ChoiceStream:
    """One choice's output. It keeps all per-token state in one object, for CPU cache locality."""

    __slots__ = (
        "_affixes",
        "_affixes_are_for_text",
        "_chunks",
        "_echo",
        "_emit",
        "_flusher",
        "_framing",
        "_index",
        "_last_chunk_at",
        "_meter",
        "_reasoning",
        "_start",
        "_template",
        "_text",
        "_transport",
        "_wake",
        "detokenizer",
        "finish_reason",
        "generation",
    )

    def __init__(
        self,
        index: int,
        generation: Generation,
        request: ProcessedRequest,
        meter: RequestMeter,
        flusher: StreamFlusher,
        wake: Callable[[Exception | None], None],
    ) -> None:
        self._index, self._echo = index, request.echoes[index]
        self._meter, self._chunks = meter, meter.chunks
        self._flusher, self._wake = flusher, wake
        self.generation = generation
        self.detokenizer = Detokenizer(
            request.token_bytes,
            request.stop_strings,
            generation.request.stop_token_ids,
            generation.request.min_tokens,
            include_stop=request.include_stop,
        )
        # The latest delta's fields. The fast path sends them without allocating a `Delta`.
        self._start, self._text, self._reasoning = 0, "", ""
        self.finish_reason: str | None = None
        self._last_chunk_at = 0.0
        self._affixes: Affixes = ()
        self._affixes_are_for_text: bool | None = None
        self.attach(_DETACHED)
        generation.notify = self._schedule

    @property
    def reasoning_tokens(self) -> int:
        return 0

    def attach(self, sink: Sink) -> None:
        self._emit, self._transport, self._framing, self._template = sink

    def drain(self, now: float) -> Write | None:
        """Emits the new tokens as one delta, and returns any bytes that are to be written."""
        emit, transport, framing = self._emit, self._transport, self._framing
        if emit is None:
            self.wake()
            return None
        data = None
        try:
            if self._advance(now):
                text, is_text = self._text or self._reasoning, not self._reasoning
                is_one_string = text and (is_text or not self._text)
                # The first chunk and the last have more fields than the template.
                if self._template and is_one_string and self._start and not self.finish_reason:
                    if self._affixes_are_for_text is not is_text:
                        self._affixes = self._template(self._delta())
                        self._affixes_are_for_text = is_text
                    data = orjson.dumps(text).join(self._affixes)
                else:
                    data = self._emit_deltas(emit)
        except Exception as error:
            self._wake(error)
            return None
        if self.finish_reason or self.generation.error is not None:
            self.wake()
        if not data or transport is None:
            return None
        return transport, data.join(framing(len(data)))

    def wake(self) -> None:
        self._wake(None)

    def _schedule(self) -> None:
        self._flusher.add(self)

    def _advance(self, now: float) -> bool:
        """Detokenizes the new tokens. Returns False if nothing has changed."""
        generation, detokenizer = self.generation, self.detokenizer
        start = detokenizer.token_count
        new = generation.tokens[start:]
        if not new and not generation.finish:
            return False
        self._start, self._text = start, detokenizer.feed(new)
        if generation.finish or detokenizer.stopped:
            self._text += detokenizer.flush()
            stopped = detokenizer.stopped or generation.finish == pb.FINISH_STOP
            self.finish_reason = "stop" if stopped else "length"
        chunks = self._chunks
        chunks.tokens += detokenizer.token_count - start
        if not start:
            self._text = self._echo + self._text
            self._meter.count_prompt(generation)
            self._meter.count_first_token(now)
        elif new:
            chunks.gaps_s.append(now - self._last_chunk_at)
        self._last_chunk_at = now
        return True

    def _emit_deltas(self, emit: Callable[[Delta], bytes | None]) -> bytes | None:
        return emit(self._delta())

    def _delta(self) -> Delta:
        return Delta(
            self._index,
            self.generation,
            self._start,
            self.detokenizer.token_count,
            self._text,
            self._reasoning,
            (),
            self.finish_reason,
            self.detokenizer.stopped_by,
        )


class ParsedStream(ChoiceStream):
    """A choice that may have reasoning or tool calls."""

    __slots__ = ("_is_streamed", "_parser", "_parts", "_reasoner")

    def __init__(
        self,
        index: int,
        generation: Generation,
        request: ProcessedRequest,
        meter: RequestMeter,
        flusher: StreamFlusher,
        wake: Callable[[Exception | None], None],
    ) -> None:
        super().__init__(index, generation, request, meter, flusher, wake)
        config, self._is_streamed = request.parser_config, request.stream
        assert config is not None
        reasoning_parser, self._parser = parsers_for(config)
        self._reasoner: ReasoningDetokenizer | None = None
        if config.first is not Section.ANSWER:
            self.detokenizer = self._reasoner = ReasoningDetokenizer(
                request.token_bytes,
                request.stop_strings,
                generation.request.stop_token_ids,
                generation.request.min_tokens,
                include_stop=request.include_stop,
                parser=reasoning_parser,
            )
        # Output with calls waits here, where the fast path does not see it.
        self._parts: tuple[str, list[AnswerPart]] | None = None

    @property
    def reasoning_tokens(self) -> int:
        return self._reasoner.reasoning_tokens if self._reasoner else 0

    def _advance(self, now: float) -> bool:
        if not super()._advance(now):
            return False
        self._reasoning = self._reasoner.take_reasoning() if self._reasoner else ""
        if self._parser is None or not (self._text or self.finish_reason):
            return True
        last = self.finish_reason is not None
        cut = self.finish_reason == "length" or isinstance(self.detokenizer.stopped_by, str)
        parts, calls = self._parser.feed(self._text, last=last, cut=cut), self._parser.calls
        self._text = parts[0].content
        if parts[0].calls:
            self._parts, self._text, self._reasoning = (self._reasoning, parts), "", ""
        if last and calls.has_broken_call and self._is_streamed:
            self.finish_reason = "length"
        elif self.finish_reason == "stop" and calls.count:
            self.finish_reason = "tool_calls"
        return True

    def _emit_deltas(self, emit: Callable[[Delta], bytes | None]) -> bytes | None:
        """Content that follows a call needs a delta of its own, to keep their order."""
        whole = self._delta()
        if self._parts is None:
            return emit(whole)
        (reasoning, parts), self._parts = self._parts, None
        deltas = [
            replace(whole, start=whole.end, text=p.content, tool_calls=p.calls, finish_reason=None)
            for p in parts
        ]
        deltas[0].start, deltas[0].reasoning = whole.start, reasoning
        deltas[-1].finish_reason = whole.finish_reason
        return b"".join(emit(delta) or b"" for delta in deltas)


class PromptOnlyStream(ChoiceStream):
    """A choice with `max_tokens` 0: echoes the prompt, and drops the one generated token."""

    __slots__ = ()

    def _advance(self, now: float) -> bool:
        if not self.generation.finish:
            return False
        self._meter.count_prompt(self.generation)
        self._text, self.finish_reason = self._echo, "length"
        return True
