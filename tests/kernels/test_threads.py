"""The helper threads sleep when there is no work, and end with their program."""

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
