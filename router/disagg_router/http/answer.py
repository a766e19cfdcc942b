"""Follows a request's generations, and yields what is new in each as text."""

import asyncio
from typing import Any

from disagg_api.errors import RequestError
from disagg_router.dispatch.dispatcher import Admission, Dispatcher
from disagg_router.http.choice import Choice, Delta, joined
from disagg_router.http.logprobs import MAX_LOGPROBS
from disagg_router.http.order import Order
from disagg_router.schema.strict import invalid
from disagg_router.telemetry.meter import RequestMeter


class Answer:
    def __init__(
        self, dispatcher: Dispatcher, admission: Admission, order: Order, meter: RequestMeter
    ) -> None:
        self._dispatcher = dispatcher
        self._meter = meter
        self._changed = asyncio.Event()
        notify = self._changed.set
        self.generations = dispatcher.start(admission, order.jobs, notify, meter.arrived_at)
        self._choices = [Choice(index, each, order) for index, each in enumerate(self.generations)]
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
            if failed and not any(delta.choice.generation.error for delta in deltas):
                raise RequestError(failed[0].code, failed[0].message, failed[0].param)
            if deltas:
                return deltas
            await self._changed.wait()

    async def whole(self, logprobs_per_token: int) -> list[Delta]:
        """One delta for each choice, once all have finished."""
        deltas: list[list[Delta]] = [[] for _ in self._choices]
        tokens = 0
        while not self.is_complete:
            for delta in await self.next_deltas():
                deltas[delta.choice.index].append(delta)
                tokens += delta.end - delta.start
            if tokens * logprobs_per_token > MAX_LOGPROBS:
                problem = f"the reply would have over {MAX_LOGPROBS}; stream it, or ask for fewer"
                raise invalid("logprobs", problem)
        return [joined(each) for each in deltas]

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

    def _take(self, choice: Choice) -> Delta | None:
        delta, generation = choice.take(), choice.generation
        if delta is None:
            return None
        if delta.finish_reason:
            self._open.remove(choice)
            self._dispatcher.cancel([generation])
        if delta.start == 0 and generation.job.sampling.choice == 0:
            self._meter.count_prompt(len(generation.job.prompt), generation.cached_tokens)
        if count := delta.end - delta.start:
            choice.last_token_at = self._meter.count_tokens(count, choice.last_token_at)
        return delta
