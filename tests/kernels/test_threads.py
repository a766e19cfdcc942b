"""The helper threads sleep when there is no work, and end with their program."""

import itertools
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import torch
from torch import float32

from disagg_worker.batch.input_batch import InputBatch
from disagg_worker.core.sequence import ScheduledSeq
from tests.kernels.harness import on_rows
from tests.kernels.probes import Probe
from tests.support.polling import attempts


def thread_ids():
    return {thread.id for thread in psutil.Process().threads()}


def wait_until(condition):
    for _ in attempts(30):
        if condition():
            return


def asleep(helpers):
    return all(psutil.Process(helper).status() == psutil.STATUS_SLEEPING for helper in helpers)


def test_helpers_sleep_between_steps_and_end_with_their_program(make_kernels):
    probe = Probe(float32, float32)
    before = thread_ids()
    run = probe.compile(make_kernels(4), probe.empty_pool())
    helpers = thread_ids() - before
    assert len(helpers) == 3

    run(InputBatch.from_seqs([ScheduledSeq([1] * 50, 0, [range(4)])]))
    wait_until(lambda: asleep(helpers))

    del run
    wait_until(lambda: not helpers & thread_ids())


def test_helpers_sleep_while_a_call_waits_and_end_without_the_collector(make_kernels):
    kernels, before, helpers = make_kernels(3), thread_ids(), set()

    def wait_for_other_ranks(x, out):
        helpers.update(thread_ids() - before)
        wait_until(lambda: asleep(helpers))

    on_rows(
        kernels, torch.ones(99, 4), lambda x, b: kernels.call(wait_for_other_ranks, [x], b, width=0)
    )
    assert len(helpers) == 2
    wait_until(lambda: not helpers & thread_ids())


def test_a_limit_that_changes_in_mid_step_changes_no_result(make_kernels):
    kernels, probe = make_kernels(4), Probe(float32, float32)
    run = probe.compile(kernels, probe.empty_pool())
    batch = InputBatch.from_seqs([ScheduledSeq([1, 2, 3, 4, 5] * 10, 0, [range(4)])])
    expected = run(batch).clone()
    with ThreadPoolExecutor(1) as thread:
        results = thread.submit(lambda: [run(batch).clone() for _ in range(100)])
        for limit in itertools.takewhile(
            lambda _: not results.done(), itertools.cycle((1, 3, 2, 4))
        ):
            kernels.limit_threads(limit)
            time.sleep(1e-4)
    kernels.limit_threads(1024)
    assert all(torch.equal(each, expected) for each in results.result())
