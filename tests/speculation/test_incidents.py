"""The conditions of two failures that were reported against other servers.

A: DeepSeek-V3 in NVFP4 on four ranks a side, with MTP, block reuse and chunked prefill, lost its
prefill group after some fifty requests that came one at a time.
C: Kimi K2.6 in NVFP4 with an EAGLE3 head crashed on an index out of range, and did not say why.
test_heads.py has the heads that must be refused.
"""

import os
import random

import pytest

from disagg_worker.core.request import GenerationParams
from disagg_worker.core.sequence import SamplingParams
from disagg_worker.core.topology import Topology
from tests.speculation.workers import Ranks, Worker, accepted_share, jobs, tokens_of
from tests.support import traffic
from tests.support.deployment import deploy
from tests.support.models import SMALL_VOCABULARY

# `make incident-a` sends 500.
REQUESTS = int(os.environ.get("INCIDENT_A_REQUESTS", "60"))
# Enough to verify three drafts at once, and to draft again.
ANSWER_TOKENS = 6
FOUR_RANKS = Topology(tensor=4)


def conversations(count):
    """Prompts that start as earlier ones do, and that need from one chunk to three."""
    rng, prompts = random.Random(0), [[]]
    for _ in range(count):
        earlier = rng.choice(prompts)[: rng.choice([0, 16, 31, 32, 33, 48])]
        prompts.append(earlier + rng.choices(range(SMALL_VOCABULARY), k=rng.randint(1, 70)))
    return prompts[1:]


async def test_incident_a(zoo):
    """The pools are small, so that cached blocks are evicted all the time."""
    (model, speculation), prompts = zoo["deepseek-mtp"], conversations(REQUESTS)
    settings = {
        "prefill.parallel.tensor": 4,
        "decode.parallel.tensor": 4,
        "engine.device": "cpu",
        "engine.speculation": speculation | {"draftTokens": 3},
        "engine.chunking": "equalShare",
        "engine.maxBatchTokens": 32,
        "engine.maxSeqLen": 192,
        "engine.kvCache.prefixReuse": True,
        "prefill.engine.kvCache.maxTokens": 1024,
        "decode.engine.kvCache.maxTokens": 256,
        "router.fallback": "never",
    }
    greedy = [
        (p, GenerationParams(len(p) + ANSWER_TOKENS, sampling=SamplingParams())) for p in prompts
    ]
    with deploy(model, settings=settings, wait=False) as deployment:
        async with Worker(Ranks(model, topology=FOUR_RANKS)) as plain:
            expected = [
                tokens[-ANSWER_TOKENS:] for tokens in tokens_of(await plain.all_at_once(greedy))
            ]
        deployment.wait_until_ready()
        processes = deployment.processes()
        requests = [traffic.arguments(model, prompt, ANSWER_TOKENS) for prompt in prompts]
        assert await traffic.one_by_one(deployment, requests) == expected
        traffic.wait_until_no_block_is_held(deployment)
        assert set(deployment.processes()) == set(processes)
        assert all(worker["handoffs"] > 0.9 * REQUESTS for worker in deployment.workers())
        assert traffic.total(deployment, "prefill", "reused_tokens") > 0
        assert traffic.total(deployment, "prefill", "steps") > 1.2 * REQUESTS, "few were chunked"
        assert "NVFP4" in deployment.log
        assert traffic.total(deployment, "decode", "accepted_tokens") > REQUESTS / 2


async def replay_incident_c(pair, topology):
    """Greedy answers must be those without drafts. Rejection draws sampled ones in another way."""
    work = jobs(4, length=24)
    # The ends of the vocabulary, of which the last lies in the padded share of the last rank.
    work += [([0, SMALL_VOCABULARY - 1, *prompt], wanted) for prompt, wanted in work[:2]]
    rejecting = pair.speculation | {"acceptance": "rejection"}
    sender, receiver = (Ranks(pair.target, rejecting, topology) for _ in range(2))
    async with Worker(Ranks(pair.target, topology=topology)) as plain:
        expected = tokens_of(await plain.all_at_once(work))
    async with Worker(sender) as prefill, Worker(receiver, overlap=True) as decode:
        requests = await decode.all_at_once(work, prefill)
    assert tokens_of(requests)[::2] == expected[::2]
    assert tokens_of(requests)[1::2] != expected[1::2]
    assert accepted_share(requests[::2]) > 0.3
    assert accepted_share(requests[1::2]) > 0.3


@pytest.mark.parametrize("sharded", [True, False], ids=["sharded embedding", "whole embedding"])
async def test_incident_c_kimi(sharded, zoo):
    pair = zoo["kimi-eagle3"]
    assert (pair.target / "hf_quant_config.json").exists()
    assert "quantization_config" in (pair.target / "config.json").read_text()
    await replay_incident_c(pair, Topology(tensor=4, sharded_embedding=sharded))


async def test_incident_c_llama4_with_expert_parallelism(zoo):
    await replay_incident_c(zoo["llama4-eagle3"], Topology(tensor=4, expert=4))
