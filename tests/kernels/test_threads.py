"""The helper threads sleep when there is no work, and end with their program."""

import gc
import time

import psutil
from torch import float32

from disagg_worker.core.plan import Chunk
from disagg_worker.kernels.interface import Batch
from disagg_worker.kernels.self_check import Probe


def thread_ids():
    return {thread.id for thread in psutil.Process().threads()}


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_helpers_sleep_between_steps_and_end_with_their_program(make_kernels):
    probe = Probe(float32, float32)
    before = thread_ids()
    run = probe.compile(make_kernels(4), probe.empty_pool())
    helpers = thread_ids() - before
    assert len(helpers) == 3

    run(Batch.from_chunks([Chunk([1] * 50, 0, range(4))]))
    wait_until(lambda: all(psutil.Process(h).status() == psutil.STATUS_SLEEPING for h in helpers))

    del run
    gc.collect()
    wait_until(lambda: not helpers & thread_ids())
