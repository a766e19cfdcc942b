"""Groups of real processes, of unequal layouts, give the tokens of a single rank in float32.

Starting a worker costs far more than any hand-off, so each serves in several pairs. The test
speaks to them as a router would, since that lets it choose the pair.
"""

import contextlib
import functools

import pytest

from disagg_api import rpc
from disagg_api.v1 import worker_pb2 as pb
from disagg_worker.core.sequence import SamplingParams
from tests.gpu.harness import GREEDY, continuation, prompt, reference_for
from tests.support.frames import outputs_of
from tests.support.models import tiny_model
from tests.support.traffic import metric
from tests.support.workers import TOKEN, worker_process

NEW_TOKENS = 10
ENGINE = {"device": "cpu", "maxSeqLen": 256, "maxBatchTokens": 48, "transport": "tcp"}
ENGINE["kvCache"] = {"maxTokens": 256, "hostTokens": 2048}
WORKERS = {
    "prefill": {
        "tp1": {},
        "tp2-ep2": {"parallel": {"tensor": 2, "expert": 2}},
        "tp4": {"parallel": {"tensor": 4}},
        "adp2-pp2-other-blocks": {
            "parallel": {"tensor": 2, "pipeline": 2, "attentionData": True},
            "engine": {"kvCache": {"blockSize": 32}},
        },
    },
    "decode": {
        "tp1": {},
        "tp2": {"parallel": {"tensor": 2, "shardedEmbedding": False}},
        "tp4-ep2": {"parallel": {"tensor": 4, "expert": 2}},
        "adp4-ep4": {"parallel": {"tensor": 4, "expert": 4, "attentionData": True}},
    },
}
PAIRS = [
    ("tp1", "tp2"),
    ("tp2-ep2", "tp1"),
    ("tp4", "tp2"),
    ("tp4", "tp4-ep2"),
    ("tp4", "adp4-ep4"),
    ("adp2-pp2-other-blocks", "adp4-ep4"),
]
# Of several chunks and windows. The last two find a part of theirs in the cache.
PROMPTS = [prompt(length) for length in (130, 2, 17, 49, 75)]
PROMPTS += [PROMPTS[0][:100] + PROMPTS[2], PROMPTS[0] + PROMPTS[1]]
SAMPLINGS = [SamplingParams(0.9, seed=n) if n % 2 else GREEDY for n in range(len(PROMPTS))]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """It has experts, fewer KV heads than four ranks, and two groups of caches."""
    return tiny_model(tmp_path_factory.mktemp("model"), "llama4_maverick", small_vocabulary=True)


@pytest.fixture(scope="module")
def expected(model):
    alone = reference_for(model, max_batch_tokens=256)
    jobs = zip(PROMPTS, SAMPLINGS, strict=True)
    answers = [continuation(alone, tokens, NEW_TOKENS, sampling) for tokens, sampling in jobs]
    assert len({tuple(each) for each in answers}) == len(answers)
    return answers


@pytest.fixture(scope="module")
def worker_of(model, tmp_path_factory):
    @functools.cache
    def start(role, name):
        spec = {"model": {"name": str(model)}, "engine": ENGINE, role: WORKERS[role][name]}
        folder = tmp_path_factory.mktemp(name)
        return stack.enter_context(worker_process(folder, spec, flags=[f"--role={role}"]))

    with contextlib.ExitStack() as stack:
        yield start


async def frame_that(session, is_wanted):
    while not is_wanted(frame := await session.read()):
        pass
    return frame


async def answers_to(session, numbers, **fields):
    submits = [
        pb.Submit(
            id=n,
            token_ids=PROMPTS[n],
            max_new_tokens=NEW_TOKENS,
            sampling=pb.Sampling(
                temperature=SAMPLINGS[n].temperature, top_p=1, seed=SAMPLINGS[n].seed
            ),
            **fields,
        )
        for n in numbers
    ]
    await session.write(pb.RouterFrame(submits=submits))
    answers = {n: [] for n in numbers}
    while any(len(tokens) < NEW_TOKENS for tokens in answers.values()):
        for output in outputs_of(await session.read()):
            assert not output.HasField("error"), output.error
            answers[output.id] += output.token_ids
    return list(answers.values())


def counters_of(worker):
    names = ("handoffs", "handoff_failures", "computed_tokens")
    address = f"127.0.0.1:{worker.http_port}"
    return [metric(address, f"disagg_worker_{name}_total") for name in names]


def session_with(worker):
    return contextlib.closing(rpc.GrpcDialer(TOKEN).session(worker.address))


@pytest.mark.parametrize("pair", PAIRS, ids=" to ".join)
async def test_a_hand_off_between_groups_gives_the_tokens_of_one_rank(worker_of, expected, pair):
    prefill, decode = workers = list(map(worker_of, WORKERS, pair))
    for worker in workers:
        worker.wait_until_it_says("ready: ")
    before = counters_of(decode)
    with session_with(prefill) as to_prefill, session_with(decode) as to_decode:
        sender, receiver = (await to_prefill.read()).info, (await to_decode.read()).info
        # The salt hides what earlier pairs have left in the caches.
        peer = pb.Peer(address=prefill.address, incarnation=sender.incarnation)
        fields = {"prefill": peer, "cache_salt": str(pair).encode()}
        # Alone, it leaves all ranks but one idle under attention data parallelism.
        answers = await answers_to(to_decode, [0], **fields)
        answers += await answers_to(to_decode, range(1, len(PROMPTS)), **fields)
    assert answers == expected
    added = [now - then for now, then in zip(counters_of(decode), before, strict=True)]
    assert added == [len(PROMPTS), 0, len(PROMPTS) * NEW_TOKENS]
    for role, name, worker, info in zip(WORKERS, pair, workers, (sender, receiver), strict=True):
        parallel = WORKERS[role][name].get("parallel", {})
        assert len(set(info.rank_pids)) == parallel.get("tensor", 1) * parallel.get("pipeline", 1)
        assert info.operations.get("all_reduce") == ("gloo" if "tensor" in parallel else None)
        with session_with(worker) as session:
            await frame_that(session, lambda frame: frame.load.kv_held == frame.load.requests == 0)


async def test_every_rank_saves_its_share_of_a_block_and_restores_it(worker_of, expected):
    """A pool holds fewer than two of these prompts."""
    prefill = worker_of("prefill", "tp4")
    decodes = [worker_of("decode", name) for name in ("tp2", "tp4-ep2")]

    def restored():
        addresses = [f"127.0.0.1:{worker.http_port}" for worker in (prefill, decodes[0])]
        return [metric(each, "disagg_worker_restored_blocks_total") for each in addresses]

    for worker in (prefill, *decodes):
        worker.wait_until_it_says("ready: ")
    before = restored()
    with session_with(prefill) as session:
        peer = pb.Peer(address=prefill.address, incarnation=(await session.read()).info.incarnation)
    for decode, salts in zip(decodes, ([b"a", b"b", b"c", b"a"], [b"a"]), strict=True):
        for salt in salts:
            with session_with(decode) as session:
                assert await answers_to(session, [0], prefill=peer, cache_salt=salt) == expected[:1]
    assert all(now - then >= 8 for now, then in zip(restored(), before, strict=True))
