"""Runs the engine's steps and swaps on every rank, in order, on the model's thread.

The CPU runs a step there from end to end. On a GPU that thread only launches it, and a second one
waits for its download, so the next step is launched while this one runs.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import TYPE_CHECKING, Protocol, cast

from disagg_worker.config import RuntimeSettings
from disagg_worker.core.sequence import FinishedStep, ForwardMode, ScheduledSeq, SeqOutput
from disagg_worker.executor.codec import Message
from disagg_worker.executor.offload import Offloader
from disagg_worker.kv_cache.offload import SwapOp
from disagg_worker.sampling.gumbel import Floats
from disagg_worker.sampling.sampler import Sampler
from disagg_worker.spec_decode.acceptance import acceptance_for
from disagg_worker.spec_decode.drafter import Drafter, draft_modes, with_drafts
from disagg_worker.spec_decode.neural import NeuralDrafter
from disagg_worker.spec_decode.ngram import NgramDrafter

if TYPE_CHECKING:
    from disagg_worker.executor.cpu_runner import CPUModelRunner
    from disagg_worker.executor.gpu_runner import GPUModelRunner
    from disagg_worker.executor.startup import ModelRunner


class OtherRanks(Protocol):
    def announce(self, message: Message) -> Callable[[], None]: ...

    def guard(self) -> AbstractContextManager[None]: ...


class NoOtherRanks:
    def announce(self, message: Message) -> Callable[[], None]:
        return lambda: None

    def guard(self) -> AbstractContextManager[None]:
        return nullcontext()


class Executor:
    """Make it, and call it, on the event loop."""

    def __init__(
        self,
        runner: ModelRunner,
        settings: RuntimeSettings,
        thread: ThreadPoolExecutor,
        followers: OtherRanks | None = None,
        offloader: Offloader | None = None,
    ) -> None:
        self._thread, self._offloader = thread, offloader
        self._followers = followers = followers or NoOtherRanks()
        self._swap_waiter = ThreadPoolExecutor(1, "swap-events")
        self._steps: CPUSteps | GPUSteps
        if settings.kernels == "triton":
            self._steps = GPUSteps(cast("GPUModelRunner", runner), settings, followers)
        else:
            self._steps = CPUSteps(cast("CPUModelRunner", runner), settings, followers)

    def run_step(
        self, seqs: Sequence[ScheduledSeq], on_layers: Callable[[int], None]
    ) -> Awaitable[Sequence[SeqOutput]]:
        loop = asyncio.get_running_loop()

        def tell(layers: int) -> None:
            loop.call_soon_threadsafe(on_layers, layers)

        return _outputs(self._thread.submit(self._steps.start, seqs, tell))

    def run_swaps(self, swaps: Sequence[SwapOp]) -> Awaitable[None]:
        def launch() -> tuple[Callable[[], None], ...]:
            assert self._offloader is not None
            with self._followers.guard():
                return self._followers.announce(Message(swaps=swaps)), self._offloader.swap(swaps)

        def finish(launched: Future[tuple[Callable[[], None], ...]]) -> None:
            with self._followers.guard():
                for wait in launched.result():
                    wait()

        return asyncio.wrap_future(self._swap_waiter.submit(finish, self._thread.submit(launch)))


class CPUSteps:
    """The host samples and drafts between the passes, and tells the followers of each pass."""

    def __init__(
        self, runner: CPUModelRunner, settings: RuntimeSettings, followers: OtherRanks
    ) -> None:
        self._runner, self._followers = runner, followers
        spec, layout = settings.speculation, runner.sizing.layout
        self._sampler = Sampler(acceptance_for(spec))
        self._drafter: Drafter | None = NgramDrafter(spec.ngram) if spec.method == "ngram" else None
        if spec.has_caches:
            self._drafter = NeuralDrafter(
                forward=self._forward,
                modes=draft_modes(spec, layout.layers - layout.target_layers),
                looks_ahead=spec.looks_ahead,
                max_tokens=settings.max_batch_tokens,
                keeps_probabilities=spec.acceptance == "rejection",
            )
        self._previous = FinishedStep()

    def start(self, seqs: Sequence[ScheduledSeq], on_layers: object = None) -> FinishedStep:
        """It reports no layers: the CPU has no idle copy engine to start a transfer on."""
        seqs, self._previous = self._previous.resolve(seqs), FinishedStep()
        outputs = self._sampler.outputs(seqs, self._forward(ForwardMode.TARGET, seqs))
        if self._drafter is not None:
            outputs = with_drafts(self._drafter, seqs, outputs)
        self._previous = FinishedStep(seqs, outputs)
        return self._previous

    def _forward(self, mode: ForwardMode, seqs: Sequence[ScheduledSeq]) -> Floats:
        with self._followers.guard():
            wait_for_followers = self._followers.announce(Message(mode, seqs))
            logits = self._runner.forward(mode, seqs)
            wait_for_followers()
        return logits


class GPUSteps:
    def __init__(
        self, runner: GPUModelRunner, settings: RuntimeSettings, followers: OtherRanks
    ) -> None:
        self._runner, self._followers = runner, followers
        # Waits for the device's events, in their order.
        self._waiter = ThreadPoolExecutor(1, "device-events")
        spec = settings.speculation
        self._lookup = NgramDrafter(spec.ngram) if spec.method == "ngram" else None
        # Other ranks are known to be past only the all-reduce that ended the layer before.
        self._layers_behind = int(settings.shard.topology.ranks > 1)
        self._previous: Future[FinishedStep] | None = None

    def start(
        self, seqs: Sequence[ScheduledSeq], on_layers: Callable[[int], None] = lambda layers: None
    ) -> Future[FinishedStep]:
        previous, self._previous = self._previous, None
        if previous is None:  # It failed, and the slots have nothing to carry.
            seqs = FinishedStep().resolve(seqs)

        @cache
        def resolved() -> Sequence[ScheduledSeq]:
            if previous is None or not any(seq.carried for seq in seqs):
                return seqs
            return previous.result().resolve(seqs)

        def report(layers: int, wait: Callable[[], None]) -> None:
            wait()  # If this fails, so does the wait for the step.
            if layers > self._layers_behind:
                on_layers(layers - self._layers_behind)

        def finish() -> FinishedStep:
            with self._followers.guard():
                outputs = step.outputs()
                wait_for_followers()
            if self._lookup is not None:
                outputs = with_drafts(self._lookup, resolved(), outputs)
            return FinishedStep(resolved(), outputs)

        def after_layers(layers: int, wait: Callable[[], None]) -> None:
            self._waiter.submit(report, layers, wait)

        with self._followers.guard():
            wait_for_followers = self._followers.announce(Message(seqs=seqs))
            step = self._runner.execute(seqs, after_layers, resolved)
        self._previous = self._waiter.submit(finish)
        return self._previous


async def _outputs(started: Future[FinishedStep | Future[FinishedStep]]) -> Sequence[SeqOutput]:
    step = await asyncio.wrap_future(started)
    return (await asyncio.wrap_future(step) if isinstance(step, Future) else step).outputs
