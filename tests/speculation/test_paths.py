"""With every drafter, a request's tokens and drafts are the same on whichever path it takes."""

import functools
from dataclasses import replace

import pytest

from disagg_worker.core.topology import Topology
from tests.speculation.workers import Ranks, Worker, accepted_share, jobs, tokens_of
from tests.speculation.zoo import PAIRS

JOBS = jobs()
every_pair = pytest.mark.parametrize("name", PAIRS)


@pytest.fixture(scope="module")
def loaded(zoo):
    @functools.cache
    def load(name, role="decode", **changes):
        return Ranks(*zoo[name], **changes)

    return load


@pytest.fixture(scope="module")
def cold(zoo, loaded):
    """Whole prompts, one at a time and with no reuse. Its tokens are those without drafts."""
    runs = {}

    async def run(name):
        if name not in runs:
            async with Worker(Ranks(zoo[name].target), prefix_reuse=False) as plain:
                expected = tokens_of(await plain.one_by_one(JOBS))
            async with Worker(loaded(name), prefix_reuse=False) as worker:
                requests = await worker.one_by_one(JOBS)
            assert tokens_of(requests) == expected
            runs[name] = worker, requests
        return runs[name]

    return run


def assert_alike(name, worker, requests, cold_worker, cold_requests):
    """How many drafts are asked for may differ, and with that where steps end."""
    assert tokens_of(requests) == tokens_of(cold_requests)
    shared = worker.proposed.keys() & cold_worker.proposed.keys()
    assert len(shared) >= 20
    for key in shared:
        shorter, longer = sorted((worker.proposed[key], cold_worker.proposed[key]), key=len)
        assert shorter == longer[: len(shorter)]


def acceptance_of(requests):
    return [request.drafting.acceptance for request in requests]


@every_pair
async def test_drafts_are_accepted_and_rejected_and_change_no_token(name, cold):
    worker, requests = await cold(name)
    counts = worker.scheduler.totals.acceptance
    assert [0 < counts.accepted[i] < counts.drafted[i] for i in range(3)] == [True] * 3
    if name != "ngram":
        # By chance it would be one in 259.
        assert accepted_share(requests[::2]) > 0.3
        assert accepted_share(requests[1::2]) > 0.3


@every_pair
async def test_cached_as_cold(name, loaded, cold):
    async with Worker(loaded(name)) as worker:
        for _ in range(2):
            requests = await worker.one_by_one(JOBS)
            assert_alike(name, worker, requests, *await cold(name))
            assert acceptance_of(requests) == acceptance_of((await cold(name))[1])
    assert sum(request.cached for request in requests) > 150


@pytest.mark.parametrize("name", [name for name in PAIRS if name != "ngram"])
async def test_restored_from_the_host_tier_as_cold(name, loaded, cold):
    small = loaded(name, max_seq_len=128, kv_max_tokens=128, kv_host_tokens=2048)
    order = (0, 4, 5, 0)  # Those in between share no block with it.
    async with Worker(small, overlap=True) as worker:
        requests = await worker.one_by_one([JOBS[index] for index in order])
    cold_worker, cold_requests = await cold(name)
    assert_alike(name, worker, requests, cold_worker, [cold_requests[index] for index in order])
    assert worker.scheduler.swaps.restored_blocks > 0


@every_pair
async def test_split_and_chunked_as_whole(name, zoo, loaded, cold):
    small = {"max_batch_tokens": 13, "block_tokens": 8}
    # A lookup has no KV, so its prefill worker need not know of it.
    sender = Ranks(zoo[name].target, **small) if name == "ngram" else loaded(name, **small)
    assert (
        sender.leader.model.identity.fingerprint == loaded(name).leader.model.identity.fingerprint
    )
    async with Worker(sender) as prefill, Worker(loaded(name)) as worker:
        requests = await worker.one_by_one(JOBS, prefill)
    assert_alike(name, worker, requests, *await cold(name))
    assert acceptance_of(requests) == acceptance_of((await cold(name))[1])
    assert prefill.scheduler.totals.reused_tokens
    assert prefill.scheduler.totals.computed_tokens > 100


@pytest.mark.parametrize("name", ["deepseek-mtp", "kimi-eagle3", "llama4-eagle3"])
async def test_a_heads_kv_has_the_same_bits_on_every_path(name, loaded):
    """Alone and with no drafts, against split, chunked, batched, cached and with drafts."""
    expected = []
    for job in JOBS:
        async with Worker(loaded(name), draft_tokens=0) as alone:
            expected.append(alone.cached_bytes(await alone.serve(*job)))
    sender = loaded(name, max_batch_tokens=13, block_tokens=8)
    async with Worker(sender) as prefill, Worker(loaded(name), overlap=True) as worker:
        requests = await worker.all_at_once(JOBS, prefill)
    assert min(map(len, expected)) >= 2
    assert [worker.cached_bytes(request) for request in requests] == expected


async def test_a_head_whose_kv_is_lost_in_the_hand_off_fails_those_checks(loaded, cold):
    name = "kimi-eagle3"
    async with Worker(loaded(name, "prefill")) as prefill, Worker(loaded(name)) as worker:
        compute = prefill.compute_for

        async def losing(decode, request):
            await compute(decode, request)
            layout = decode.ranks.leader.sizing.layout.ranks[0]
            blocks = decode.ranks.pools[0].reshape(-1, layout.block_bytes[0])
            blocks[:, layout.caches[-1].offset :] = 0

        prefill.compute_for = losing
        requests = await worker.one_by_one(JOBS, prefill)
    assert tokens_of(requests) == tokens_of((await cold(name))[1])
    with pytest.raises(AssertionError):
        assert_alike(name, worker, requests, *await cold(name))


@every_pair
@pytest.mark.parametrize("overlap", [False, True])
async def test_batched_chunked_and_preempted(name, overlap, loaded, cold):
    ranks = loaded(name, max_batch_tokens=13, block_tokens=8)
    tight = {"block_counts": (26,) * len(ranks.leader.sizing.block_counts), "max_seq_len": 128}
    async with Worker(ranks, chunking="equalShare", overlap=overlap, **tight) as worker:
        requests = await worker.all_at_once(JOBS)
    assert worker.scheduler.totals.preemptions
    assert_alike(name, worker, requests, *await cold(name))


@every_pair
async def test_migrated(name, loaded, cold):
    _, before = await cold(name)
    replayed = [
        (request.tokens[: len(prompt) + 7], replace(wanted, generated_tokens=7))
        for request, (prompt, wanted) in zip(before, JOBS, strict=True)
    ]
    async with Worker(loaded(name, "prefill")) as prefill, Worker(loaded(name)) as worker:
        requests = await worker.one_by_one(replayed, prefill)
    assert_alike(name, worker, requests, *await cold(name))


@every_pair
async def test_stop_tokens_and_lengths_end_a_request_inside_a_run_of_drafts(
    name, zoo, loaded, cold
):
    stopping = []
    for request, (prompt, wanted) in zip((await cold(name))[1], JOBS, strict=True):
        for offset in (9, 30):
            end = len(prompt) + offset
            stops = replace(wanted, stop_tokens=(request.tokens[end],))
            stopping += [(prompt, stops), (prompt, replace(stops, min_length=end + 1))]
            stopping.append((prompt, replace(wanted, max_length=end)))
    async with (
        Worker(Ranks(zoo[name].target)) as plain,
        Worker(loaded(name), overlap=True) as worker,
    ):
        expected = tokens_of(await plain.all_at_once(stopping))
        assert tokens_of(await worker.all_at_once(stopping)) == expected


@pytest.mark.parametrize(
    ("name", "sender", "receiver"),
    [
        ("deepseek-mtp", Topology(pipeline=3), Topology(2, expert=2, attention_data=True)),
        ("kimi-eagle3", Topology(2, attention_data=True), Topology(pipeline=2)),
        ("small-model", Topology(tensor=2), Topology(pipeline=2)),
    ],
)
async def test_between_unlike_groups_of_ranks(name, sender, receiver, loaded, cold):
    """Sums are in another order there, but on these prompts no choice is close enough to turn."""
    async with (
        Worker(loaded(name, topology=sender)) as prefill,
        Worker(loaded(name, topology=receiver), overlap=True) as worker,
    ):
        requests = await worker.all_at_once(JOBS, prefill)
    assert_alike(name, worker, requests, *await cold(name))
