"""Follows a request's generations, and yields what is new in each as text."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from disagg_api.errors import RequestError
from disagg_api.v1 import worker_pb2 as pb
from disagg_router.dispatch.dispatcher import Admission, Dispatcher
from disagg_router.dispatch.generation import Generation, Job
from disagg_router.telemetry.meter import RequestMeter
from disagg_router.text.detokenizer import Detokenizer


class Delta(NamedTuple):
    """A stretch of one choice, or all of it."""

    choice: int
    text: str
    token_ids: list[int]
    finish_reason: str | None
    is_first: bool


@dataclass(eq=False, slots=True)
class _Choice:
    index: int
    generation: Generation
    detokenizer: Detokenizer
    last_token_at: float | None = None
    finish_reason: str | None = None


class Answer:
    def __init__(
        self,
        dispatcher: Dispatcher,
        admission: Admission,
        jobs: Sequence[Job],
        token_bytes: Mapping[int, bytes],
        stop_strings: Sequence[str],
        meter: RequestMeter,
    ) -> None:
        self._dispatcher = dispatcher
        self._meter = meter
        self._changed = asyncio.Event()
        self.generations = dispatcher.start(admission, jobs, self._changed.set, meter.arrived_at)
        self._choices = [
            _Choice(i, g, Detokenizer(token_bytes, stop_strings, j.stop_token_ids, j.min_tokens))
            for i, (g, j) in enumerate(zip(self.generations, jobs, strict=True))
        ]
        self._open = list(self._choices)
        meter.answer = self

    @property
    def is_complete(self) -> bool:
        return not self._open

    @property
    def finish_reasons(self) -> list[str]:
        return [choice.finish_reason for choice in self._choices if choice.finish_reason]

    async def next_deltas(self) -> list[Delta]:
        """Waits for news. A choice's error is raised after the tokens that came before it."""
        while True:
            self._changed.clear()
            deltas = [delta for choice in tuple(self._open) if (delta := self._take(choice))]
            failed = [c.generation.error for c in self._open if c.generation.error]
            if failed and not any(self._owes_text(delta) for delta in deltas):
                raise RequestError(failed[0].code, failed[0].message, failed[0].param)
            if deltas:
                return deltas
            await self._changed.wait()

    async def whole(self) -> list[Delta]:
        """One delta for each choice, once all have finished."""
        texts: list[list[str]] = [[] for _ in self._choices]
        while not self.is_complete:
            for delta in await self.next_deltas():
                texts[delta.choice].append(delta.text)
        return [
            Delta(
                c.index,
                "".join(texts[c.index]),
                c.generation.tokens[: c.detokenizer.token_count],
                c.finish_reason,
                is_first=True,
            )
            for c in self._choices
        ]

    def usage(self) -> dict[str, Any]:
        """A prompt counts once, however many choices it has."""
        firsts = [c.generation for c in self._choices if c.generation.job.sampling.choice == 0]
        prompt = sum(len(generation.job.prompt) for generation in firsts)
        completion = sum(choice.detokenizer.token_count for choice in self._choices)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(g.cached_tokens for g in firsts)},
        }

    def _owes_text(self, delta: Delta) -> bool:
        return self._choices[delta.choice].generation.error is not None

    def _take(self, choice: _Choice) -> Delta | None:
        generation, detokenizer = choice.generation, choice.detokenizer
        start = detokenizer.token_count
        if start == len(generation.tokens) and not generation.finish:
            return None
        text = detokenizer.feed(generation.tokens[start:])
        if generation.finish:
            text += detokenizer.flush()
        if detokenizer.stopped or generation.finish:
            stopped = detokenizer.stopped or generation.finish == pb.FINISH_STOP
            choice.finish_reason = "stop" if stopped else "length"
            self._open.remove(choice)
            self._dispatcher.cancel([generation])
        token_ids = generation.tokens[start : detokenizer.token_count]
        if token_ids:
            if start == 0 and generation.job.sampling.choice == 0:
                self._meter.count_prompt(len(generation.job.prompt), generation.cached_tokens)
            choice.last_token_at = self._meter.count_tokens(len(token_ids), choice.last_token_at)
        return Delta(choice.index, text, token_ids, choice.finish_reason, start == 0)
