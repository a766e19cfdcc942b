"""A real `disagg serve` on the triton kernels, under the interpreter."""

from pathlib import Path

import pytest

from disagg_worker.core.sequence import SamplingParams
from tests.gpu.harness import GREEDY, continuation, prompt, reference_for
from tests.support.deployment import deploy
from tests.support.injection import Injector
from tests.support.models import tiny_model
from tests.support.traffic import (
    all_at_once,
    arguments,
    client,
    total,
    wait_until_no_block_is_held,
)

TRITON = {"engine.kernels": "triton", "engine.maxSeqLen": 256, "engine.maxBatchTokens": 32}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"), small_vocabulary=True)


@pytest.fixture(scope="module")
def faults(tmp_path_factory):
    injector = Injector(tmp_path_factory.mktemp("orders"))
    injector.env["PYTHONPATH"] = str(Path(__file__).with_name("faults"))
    return injector


@pytest.fixture(scope="module")
def fleet(model, faults):
    """With overlap, graphs and UCX, as by default."""
    with deploy(model, settings=TRITON, env=faults.env) as deployment:
        yield deployment


async def test_a_hand_off_by_layer_groups_gives_the_tokens_of_the_reference(fleet, model):
    jobs = [(prompt(40), None), (prompt(17), 5), (prompt(6), 6)]
    answers = await all_at_once(fleet, [arguments(model, p, 4, seed) for p, seed in jobs])
    reference = reference_for(model)
    assert answers == [
        continuation(reference, p, 4, GREEDY if seed is None else SamplingParams(0.9, seed=seed))
        for p, seed in jobs
    ]
    assert {worker["kernels"] for worker in fleet.workers()} == {"triton"}
    assert {worker["operations"]["attention"] for worker in fleet.workers()} == {"triton"}
    assert total(fleet, "decode", "handoffs") == len(jobs)
    assert "first_layer=1, end_layer=2" in fleet.log
    wait_until_no_block_is_held(fleet)
    assert "UCX moves KV to 127.0.0.1 (host memory) over " in fleet.log
    assert "over TCP" not in fleet.log


async def test_a_sticky_cuda_error_ends_the_worker_and_its_request_moves(fleet, model, faults):
    (broken,) = fleet.workers("decode")
    tokens, answer = prompt(9), []
    async with client(fleet) as api:
        stream = await api.completions.create(**arguments(model, tokens, 12), stream=True)
        answer += (await anext(stream)).choices[0].token_ids
        with faults.order("cuda_error", pid=broken["pid"]):
            async for part in stream:
                answer += part.choices[0].token_ids or []
    assert answer == continuation(reference_for(model), tokens, 12)
    assert "the GPU failed (CUDA error: uncorrectable ECC error)" in fleet.log
    assert "exited with code 1" in fleet.log
    assert "Traceback" not in fleet.log
    assert fleet.workers("decode")[0]["pid"] != broken["pid"]
