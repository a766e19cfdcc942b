"""Runs the engine's steps and host-tier moves in order, on the model's thread and off the loop.

On a device, a plain step is only launched there. A second thread waits for it, so the next one can
be launched at once, and takes its tokens on the device. Any other step needs the host in between.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import TypeAlias

from disagg_worker.config import RuntimeSettings
from disagg_worker.core.kv_layout import KvLayout
from disagg_worker.core.sequence import ScheduledSeq, SeqOutput, with_carried
from disagg_worker.engine.engine import RunStep, RunSwaps
from disagg_worker.executor.decoding import Decoding
from disagg_worker.executor.interface import ForwardMode, ModelRunner, OnLayers
from disagg_worker.executor.offload import Offloader
from disagg_worker.kv_cache.offload import SwapOp

# Still a future only while a device runs the step.
_Result: TypeAlias = list[SeqOutput] | Future[list[SeqOutput]]


def run_steps(
    passes: ModelRunner, thread: Executor, settings: RuntimeSettings, layout: KvLayout
) -> RunStep:
    """Call it on the event loop."""
    decoding = Decoding.of(passes, settings.speculation, layout, settings.max_batch_tokens)
    return _Steps(decoding, thread).run


def run_swaps(tier: Offloader, thread: Executor) -> RunSwaps:
    """`thread` is the one that runs the steps."""
    waiter = ThreadPoolExecutor(1, "tier-events")

    def run(swaps: Sequence[SwapOp]) -> Awaitable[None]:
        launched = thread.submit(tier.swap, swaps)
        return asyncio.wrap_future(waiter.submit(lambda: launched.result()()))

    return run


class _Steps:
    def __init__(self, decoding: Decoding, thread: Executor) -> None:
        self._decoding, self._passes, self._thread = decoding, decoding.passes, thread
        self._loop = asyncio.get_running_loop()
        # Waits for the device's events, in their order.
        self._waiter = ThreadPoolExecutor(1, "device-events")
        self._previous: _Result = []

    def run(
        self, seqs: Sequence[ScheduledSeq], on_layers: Callable[[int], None]
    ) -> Awaitable[list[SeqOutput]]:
        report = partial(self._report_layers, on_layers)
        return _outcomes(self._thread.submit(self._start, seqs, report))

    def _start(self, seqs: Sequence[ScheduledSeq], on_layers: OnLayers) -> _Result:
        previous, self._previous = self._previous, []
        stays_on_device = self._passes.asynchronous and self._decoding.is_plain(seqs)
        if not (stays_on_device and isinstance(previous, Future)):
            seqs = _filled(seqs, previous)
        launched = self._passes.launch(ForwardMode.TARGET, seqs, on_layers)
        finish = partial(self._decoding.finish, seqs, launched)
        self._previous = self._waiter.submit(finish) if stays_on_device else finish()
        return self._previous

    def _report_layers(
        self, on_layers: Callable[[int], None], layers: int, wait: Callable[[], None]
    ) -> None:
        def report() -> None:
            wait()  # If this fails, so does the wait for the step's result.
            self._loop.call_soon_threadsafe(on_layers, layers)

        self._waiter.submit(report)


def _filled(seqs: Sequence[ScheduledSeq], previous: _Result) -> list[ScheduledSeq]:
    if isinstance(previous, Future):
        previous = [] if previous.exception() else previous.result()
    return [
        seq if seq.carried_from is None else _in_vain(seq) for seq in with_carried(seqs, previous)
    ]


def _in_vain(seq: ScheduledSeq) -> ScheduledSeq:
    """The token to carry never came, so the engine will ignore this chunk's outcome. Its
    placeholder must not get into the request's notes, nor be taken for history by a drafter."""
    return replace(seq, carried_from=None, sampling=None, propose=0)


async def _outcomes(started: Future[_Result]) -> list[SeqOutput]:
    result = await asyncio.wrap_future(started)
    return await asyncio.wrap_future(result) if isinstance(result, Future) else result
