"""Starts a request's generations, and gives what is new in them as text: in pieces, or whole."""

import asyncio
import time
from dataclasses import replace
from typing import Any

from disagg_api.errors import RequestError
from disagg_router.dispatch.dispatcher import Admission, Dispatcher
from disagg_router.http.choice import Choice, Delta, PromptOnly
from disagg_router.http.relay import ChoiceStream, Sink
from disagg_router.processing.flusher import StreamFlusher
from disagg_router.processing.input_processor import ProcessedRequest
from disagg_router.protocols.openai_logprobs import MAX_LOGPROBS
from disagg_router.telemetry.meter import RequestMeter
from disagg_router.validation import invalid


class OutputProcessor:
    def __init__(
        self,
        dispatcher: Dispatcher,
        admission: Admission,
        order: ProcessedRequest,
        meter: RequestMeter,
        pump: StreamFlusher,
    ) -> None:
        self._dispatcher = dispatcher
        self._changed = asyncio.Event()
        self._failure: Exception | None = None
        self.generations = dispatcher.start(
            admission, order.engine_requests, arrived_at=meter.arrived_at
        )
        kind = PromptOnly if order.prompt_only else Choice
        self._choices = [
            kind(index, each, order, meter) for index, each in enumerate(self.generations)
        ]
        self._open = {
            choice: ChoiceStream(choice, pump, self._hand_back) for choice in self._choices
        }
        meter.answer = self

    @property
    def is_complete(self) -> bool:
        return not self._open

    @property
    def finish_reasons(self) -> list[str]:
        return [choice.finish_reason for choice in self._choices if choice.finish_reason]

    async def next_deltas(self, outlet: Sink | None = None) -> list[Delta]:
        """Waits for news. A choice's error is raised after the tokens that came before it.

        With an outlet, the relays pass the news on until a choice ends or the client is behind.
        What they have not passed on is returned, and may be nothing.
        """
        while not (deltas := self._take_all()):
            if outlet:
                for relay in self._open.values():
                    relay.open(outlet)
            try:
                await self._changed.wait()
            finally:
                self._close_relays()
            if outlet:
                return self._take_all()
        return deltas

    async def whole(self, logprobs_per_token: int) -> list[Delta]:
        """One delta for each choice, once all have finished."""
        texts: list[list[str]] = [[] for _ in self._choices]
        reasonings: list[list[str]] = [[] for _ in self._choices]
        wholes: dict[int, Delta] = {}
        tokens = 0

        def keep(delta: Delta) -> bytes:
            nonlocal tokens
            index = delta.choice.index
            texts[index].append(delta.text)
            reasonings[index].append(delta.reasoning)
            if delta.finish_reason:
                text, reasoning = "".join(texts[index]), "".join(reasonings[index])
                wholes[index] = replace(delta, start=0, text=text, reasoning=reasoning)
            tokens += delta.end - delta.start
            if tokens * logprobs_per_token > MAX_LOGPROBS:
                problem = f"the reply would have over {MAX_LOGPROBS}; stream it, or ask for fewer"
                raise invalid("logprobs", problem)
            return b""

        while not self.is_complete:
            for delta in await self.next_deltas(Sink(keep)):
                keep(delta)
        return [wholes[choice.index] for choice in self._choices]

    def usage(self) -> dict[str, Any]:
        """A prompt counts once, however many choices it has."""
        firsts = [c.generation for c in self._choices if c.generation.request.sampling.choice == 0]
        prompt = sum(len(generation.request.prompt) for generation in firsts)
        completion = sum(choice.detokenizer.token_count for choice in self._choices)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(g.cached_tokens for g in firsts)},
        }

    def _hand_back(self, failure: Exception | None) -> None:
        self._failure = self._failure or failure
        if not self._changed.is_set():
            self._close_relays()
            self._changed.set()

    def _close_relays(self) -> None:
        for relay in self._open.values():
            relay.close()

    def _take_all(self) -> list[Delta]:
        self._changed.clear()
        if self._failure is not None:
            raise self._failure
        now = time.monotonic()
        deltas = [c.delta() for c in self._open if not c.finish_reason and c.advance(now)]
        if finished := [choice.generation for choice in self._open if choice.finish_reason]:
            self._open = {c: relay for c, relay in self._open.items() if not c.finish_reason}
            self._dispatcher.cancel(finished)
        failed = [c.generation.error for c in self._open if c.generation.error]
        if failed and not any(delta.choice.generation.error for delta in deltas):
            raise RequestError(failed[0].code, failed[0].message, failed[0].param)
        return deltas
