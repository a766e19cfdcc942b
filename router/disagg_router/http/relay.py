"""Passes one choice's later tokens on for a task that sleeps. This is the work of every token."""

import asyncio
from collections.abc import Callable
from typing import NamedTuple

import orjson

from disagg_router.http.choice import Choice, Delta
from disagg_router.http.client_io import Affixes, ResponseWriter, unframed
from disagg_router.processing.flusher import StreamFlusher, Write


class Sink(NamedTuple):
    """Where an answer's deltas go."""

    format: Callable[[Delta], bytes]
    # Where the formatted bytes go, if there are any.
    sender: ResponseWriter | None = None
    # Gives what `format` puts around the text, if that is all that differs between chunks.
    template: Callable[[Delta], Affixes] | None = None


class ChoiceStream:
    """The pump's `Source`. It keeps what a token needs in one object, for the CPU's caches."""

    __slots__ = (
        "_around",
        "_around_is_for_content",
        "_choice",
        "_format",
        "_framing",
        "_hand_back",
        "_pump",
        "_template",
        "_transport",
    )

    def __init__(
        self, choice: Choice, pump: StreamFlusher, hand_back: Callable[[Exception | None], None]
    ) -> None:
        """`hand_back` is called when the task is needed, with the exception if that is why."""
        self._choice = choice
        self._pump = pump
        self._hand_back = hand_back
        self._format: Callable[[Delta], bytes] | None = None
        self._template: Callable[[Delta], Affixes] | None = None
        self._transport: asyncio.Transport | None = None
        self._framing: Callable[[int], Affixes] = unframed
        self._around = (b"", b"")
        self._around_is_for_content: bool | None = None
        choice.generation.notify = self._notify

    def open(self, outlet: Sink) -> None:
        self._format, sender, self._template = outlet
        if sender is not None:
            self._transport, self._framing = sender.transport, sender.framing

    def close(self) -> None:
        self._format = None

    def make(self, now: float) -> Write | None:
        choice = self._choice
        if self._format is None or choice.generation.error is not None:
            self.wake()
            return None
        try:
            if not choice.advance(now):
                return None
            text, is_content = choice.text or choice.reasoning, not choice.reasoning
            is_one_text = text and (is_content or not choice.text)
            # The first chunk and the last have more in them than the template has.
            if self._template and is_one_text and choice.start and not choice.finish_reason:
                if self._around_is_for_content is not is_content:
                    self._around = self._template(choice.delta())
                    self._around_is_for_content = is_content
                data = orjson.dumps(text).join(self._around)
            else:
                data = self._format(choice.delta())
                if choice.finish_reason:
                    self.wake()
        except Exception as error:
            self._hand_back(error)
            return None
        if not data or self._transport is None:
            return None
        return self._transport, data.join(self._framing(len(data)))

    def wake(self) -> None:
        self._hand_back(None)

    def _notify(self) -> None:
        self._pump.add(self)
