"""The host's share of one step of a large batch."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise
from time import thread_time

from benchmarks.figures import Finding, Spread, Table, Target
from benchmarks.scale.rig import Rig, cpu_s, outputs_of, requests_of
from disagg_worker.batch.input_batch import InputBatch
from disagg_worker.core.sequence import FinishedStep
from disagg_worker.executor.codec import Message, StepCodec

REQUESTS = 256
CONTEXT_TOKENS = 2000
STEPS = 160
MOST_MS = 0.5
PLAN, RECORD = "Plan", "Record the outcomes"
INPUTS, SEND = "Write the CPU model's inputs", "Encode it for other ranks"


def run(rounds: int) -> Iterator[Finding]:
    results = [_ms_a_step() for _ in range(rounds)]
    parts = {name: Spread.of(each[name] for each in results) for name in results[0]}
    yield Target(f"Planning a step for {REQUESTS} requests", parts[PLAN], "at most", MOST_MS, "ms")
    both = Spread.of(each[PLAN] + each[RECORD] for each in results)
    yield Table(
        f"Milliseconds of CPU in a step of {REQUESTS} requests with {CONTEXT_TOKENS:,} tokens.",
        (PLAN, RECORD, "Both", INPUTS, SEND),
        [(parts[PLAN], parts[RECORD], both, parts[INPUTS], parts[SEND])],
    )


def _ms_a_step() -> dict[str, float]:
    """The mean of overlapped steps."""
    rig, encoder, total = (
        Rig(REQUESTS, CONTEXT_TOKENS),
        StepCodec(),
        defaultdict[str, float](float),
    )
    rig.start(requests_of(REQUESTS, CONTEXT_TOKENS))

    def steps() -> None:
        running = rig.plan()
        for _ in range(STEPS):
            outputs = outputs_of(running)
            times = [thread_time()]
            step = rig.plan()
            times.append(thread_time())
            rig.scheduler.complete(running, outputs)
            times.append(thread_time())
            InputBatch.from_seqs(FinishedStep(running.seqs, outputs).resolve(step.seqs))
            times.append(thread_time())
            encoder.encode(Message(seqs=step.seqs))
            times.append(thread_time())
            assert len(step.seqs) == REQUESTS
            running = step
            for name, (start, end) in zip(
                (PLAN, RECORD, INPUTS, SEND), pairwise(times), strict=True
            ):
                total[name] += (end - start) * 1e3 / STEPS

    cpu_s(steps)
    return total
