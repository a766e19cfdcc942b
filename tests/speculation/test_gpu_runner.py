"""Under a real engine, the GPU's runner gives the CPU's tokens, with every drafter and feature.

It runs over torch's own operations here, which is quick. `tests/gpu` adds Triton and late streams.
"""

import functools
import itertools
from dataclasses import replace

import pytest

from disagg_api.model_files.tokenizer_files import pack
from disagg_worker.core.sequence import Grammar, LogitsParams
from disagg_worker.core.topology import Topology
from disagg_worker.sampling.grammars import Grammars
from tests.speculation.workers import Ranks, Worker, accepted_share, jobs, tokens_of
from tests.speculation.zoo import PAIRS

FEATURES = [
    {},
    {"logits_params": LogitsParams(repetition_penalty=1.1, frequency_penalty=0.2, logprobs=2)},
    {"logits_params": LogitsParams(logit_bias={7: 3}, presence_penalty=0.3, prompt_logprobs=1)},
    {"logits_params": LogitsParams(min_p=0.2)},
    {"logits_params": LogitsParams(grammar=Grammar("start: /[ -~]*/")), "stop_tokens": (0,)},
    {"stop_tokens": tuple(range(0, 250, 5)), "min_length": 20},
]
JOBS = [
    (prompt, replace(wanted, **features))
    for (prompt, wanted), features in zip(jobs(length=18), FEATURES, strict=True)
]


async def served(pair, ranks, jobs=JOBS, **config):
    async with Worker(ranks, prepare=Grammars(pack(pair.target)).prepare, **config) as worker:
        return await worker.all_at_once(jobs), worker.scheduler.totals


@pytest.fixture(scope="module")
def without_drafts(zoo):
    runs = {}

    async def run(name):
        if name not in runs:
            runs[name], _ = await served(zoo[name], Ranks(zoo[name].target), overlap=False)
        return runs[name]

    return run


@pytest.fixture(scope="module")
def on_gpu(zoo):
    return functools.cache(lambda name: Ranks(*zoo[name], gpu=True, max_batch_tokens=48))


@pytest.mark.parametrize("name", PAIRS)
async def test_overlapped_drafts_change_no_token_or_logprob(name, zoo, on_gpu, without_drafts):
    requests, _ = await served(zoo[name], on_gpu(name), overlap=True, max_batch_size=4)
    expected = await without_drafts(name)
    assert tokens_of(requests) == tokens_of(expected)
    assert accepted_share(requests) > 0.2
    for actual, wanted in zip(requests, expected, strict=True):
        found, right = ([*r.logprobs, *r.prompt_logprobs] for r in (actual, wanted))
        assert [each.logprob for each in found] == pytest.approx([e[0] for e in right], abs=2e-3)


async def test_preemption_and_failed_steps_leave_nothing_in_a_slot(zoo, on_gpu):
    pair, ranks, calls = zoo[PAIRS[0]], on_gpu(PAIRS[0]), itertools.count(1)
    growing = [(prompt[-5:], replace(wanted, max_length=36)) for prompt, wanted in JOBS[:4]]
    expected, _ = await served(pair, Ranks(pair.target), growing)
    real = ranks.leader._finish

    def fail_now_and_then(step):
        real(step)
        if next(calls) in (5, 20):
            raise MemoryError

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ranks.leader, "_finish", fail_now_and_then)
        patch.setattr(ranks.leader.graphs, "_graphs", {})
        small_pool = {"block_counts": (7,), "max_seq_len": 48}
        requests, totals = await served(pair, ranks, growing, overlap=True, **small_pool)
    assert totals.preemptions
    assert tokens_of(requests) == tokens_of(expected)


@pytest.mark.parametrize(
    "topology", [Topology(2), Topology(2, expert=2, attention_data=True), Topology(2, pipeline=2)]
)
async def test_followers_stay_in_step_without_sampling(topology, zoo, without_drafts):
    ranks = Ranks(*zoo[PAIRS[0]], topology, gpu=True)
    requests, _ = await served(zoo[PAIRS[0]], ranks, overlap=True)
    assert tokens_of(requests) == tokens_of(await without_drafts(PAIRS[0]))
    assert accepted_share(requests) > 0.2


@pytest.mark.parametrize("acceptance", ["rejection", "relaxed"])
async def test_each_rule_accepts_what_it_does_on_the_cpu(acceptance, zoo):
    target, speculation = zoo[PAIRS[0]]
    speculation = speculation | {"acceptance": acceptance}
    if acceptance == "relaxed":
        markers = {"beginThinkingToken": JOBS[1][0][3], "endThinkingToken": 11}
        speculation["relaxed"] = markers | {"topK": 20, "delta": 0.9}
    warm = [
        (prompt, replace(w, sampling=replace(w.sampling, temperature=1.5))) for prompt, w in JOBS
    ]
    answers = []
    for ranks in (Ranks(target, speculation, gpu=True), Ranks(target, speculation), Ranks(target)):
        # Both runners must be given the same numbers of drafts, which overlap leaves to timing.
        async with Worker(ranks, overlap=False) as worker:
            answers.append(tokens_of(await worker.one_by_one(warm[:3])))
    assert answers[0] == answers[1] != answers[2]
