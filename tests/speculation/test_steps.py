"""How steps follow one another on the model's thread, on the CPU and on a device."""

import numpy as np
import pytest

from disagg_worker.core.sequence import PLACEHOLDER_TOKEN, SamplingContext, ScheduledSeq
from tests.speculation.toy import GREEDY, finished, markov, toy_steps

COUNTS_UP = markov(np.roll(np.eye(10), 1, axis=1))
pytestmark = pytest.mark.parametrize("device", [False, True], ids=["host", "device"])


def first(context, slot=0, **more):
    return ScheduledSeq(list(context.tokens), 0, [[slot]], GREEDY, slot, context=context, **more)


def carried(context, start, slot=0, drafts=0, **more):
    more |= {"carried": True, "drafts": drafts, "context": context}
    return ScheduledSeq([PLACEHOLDER_TOKEN] * (1 + drafts), start, [[slot]], GREEDY, slot, **more)


def test_tokens_are_carried_into_and_out_of_a_step_that_looks_drafts_up(device):
    steps = toy_steps(COUNTS_UP, None, device, method="ngram", ngram={"maxMatch": 3})
    looping, other = SamplingContext([1, 2, 3, 9, 0], 5), SamplingContext([6], 1)
    one = steps.start([first(other, 1), first(looping)])
    two = steps.start([carried(looping, 5, propose=2), carried(other, 1, 1)])
    three = steps.start([carried(other, 2, 1)])
    assert [output.tokens for output in finished(one)] == [[7], [1]]
    assert [output[:2] for output in finished(two)] == [([2], []), ([8], [])]
    assert [output.tokens for output in finished(three)] == [[9]]
    looping.tokens.extend([1, 2])
    seq = ScheduledSeq([2], 6, [[0]], GREEDY, propose=2, context=looping)
    assert finished(steps.start([seq]))[0][:2] == ([3], [9, 0])


def test_a_carried_sequence_starts_after_the_drafts_that_were_really_accepted(device):
    def errs_after_3(history):
        return COUNTS_UP([0] if history[-1] == 3 else history)

    steps = toy_steps(COUNTS_UP, errs_after_3, device, method="draft", model="toy")
    context = SamplingContext([1], 1)
    started = [steps.start([first(context, propose=3)])]
    started += [steps.start([carried(context, at, drafts=3, propose=3)]) for at in (1, 5)]
    found = [finished(each)[0][:2] for each in started]
    assert found == [([2], [3, 1, 2]), ([3, 4], [5, 6, 7]), ([5, 6, 7, 8], [9, 0, 1])]


def test_a_token_that_never_came_harms_no_other_sequence(device):
    def model(history):
        return COUNTS_UP(history) * (np.nan if history == [3] else 1)

    steps = toy_steps(model, COUNTS_UP, device, method="draft", model="toy")
    broken, fine = SamplingContext([3], 1), SamplingContext([5], 1)
    one = steps.start([first(broken, propose=2), first(fine, 1, propose=2)])
    two = steps.start([carried(broken, 1, 0, 2), carried(fine, 1, 1, 2)])
    assert finished(one)[0].error
    assert finished(two)[1].tokens == [7, 8, 9]


def test_a_step_that_fails_does_not_fail_the_next_nor_is_carried_from(device):
    def model(history):
        if history == [3]:
            raise MemoryError
        return COUNTS_UP(history)

    steps, failing = toy_steps(model, None, device), SamplingContext([3], 1)
    with pytest.raises(MemoryError):
        steps.start([first(failing)])
    outputs = finished(steps.start([carried(failing, 1), first(SamplingContext([5], 1), 1)]))
    assert [list(output.tokens) for output in outputs] == [[], [6]]
