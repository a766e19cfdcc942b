"""A random model on the GPU, or under the interpreter, against the reference kernels."""

import asyncio
import contextlib
from importlib.util import find_spec

import pytest
import torch

from disagg_worker.core.request import Finish, GenerationParams, Request
from disagg_worker.core.sequence import ScheduledSeq
from disagg_worker.executor import gpu_startup
from disagg_worker.executor.interface import ForwardMode
from disagg_worker.executor.kv_pool import view_caches
from disagg_worker.ops.triton import self_check
from disagg_worker.ops.triton.batch import BatchWriter
from disagg_worker.ops.triton.variants import Heads, Variants
from tests.gpu.harness import (
    DEVICE,
    GREEDY,
    SEEDED,
    continuation,
    handed_off,
    prompt,
    reference_for,
    run,
    runner_for,
    serving,
    tables,
)
from tests.gpu.scenarios import MODELS, decoded, drafted, drafting, small_model, small_v4

ON_GPU = DEVICE == "cuda"
MODES = [(True, True), (False, False), *([(True, False), (False, True)] if ON_GPU else [])]
PRECISIONS = [("bfloat16", "auto"), ("bfloat16", "fp8")] if ON_GPU else [("float32", "fp8")]


@pytest.fixture(scope="module")
def graphed(model):
    return runner_for(model)


@pytest.mark.parametrize(("graphs", "overlap"), MODES)
def test_two_workers_and_a_hand_off_give_the_tokens_of_the_reference(
    model, graphed, jobs, expected, graphs, overlap
):
    decode = graphed if graphs else runner_for(model, graph_sizes=())
    decode.pool_bytes.fill_(255)
    decode.model.device.settle()
    prefill = runner_for(model, graph_sizes=())
    assert handed_off(prefill, decode, jobs, overlap=overlap) == expected


@pytest.mark.parametrize("overlap", [True, False])
def test_stops_cancels_and_preemption_change_no_token(model, reference, overlap):
    """The two newer requests take the last free blocks just before the oldest needs one."""
    runner = runner_for(model, kv_max_tokens=5 * 16)
    prompts = [prompt(14), prompt(16), prompt(16, seed=1)]
    answers = [continuation(reference, tokens, 21 - len(tokens), SEEDED) for tokens in prompts]
    stop = answers[1][3]
    stopped = answers[1][: answers[1].index(stop) + 1]

    async def serve():
        async with serving("decode", runner, overlap=overlap) as worker:
            engine = worker.site.engine
            requests = [
                Request(list(tokens), GenerationParams(21, stop_tokens=stops, sampling=SEEDED))
                for tokens, stops in zip(prompts, [(), (stop,), ()], strict=True)
            ]
            for request in requests:
                worker.generate(request, lambda _: None)
            cancelled = Request(prompt(3), GenerationParams(19))
            worker.generate(cancelled, lambda r: len(r.tokens) > 3 and worker.cancel(r))
            while engine.requests or engine.in_step:
                await asyncio.sleep(0.01)
            assert cancelled.outcome is Finish.CANCELLED
            assert engine.scheduler.totals.preemptions > 0
            assert engine.scheduler.usage.held == 0
            return [r.tokens[len(tokens) :] for r, tokens in zip(requests, prompts, strict=True)]

    assert asyncio.run(serve()) == [answers[0], stopped, answers[2]]


@pytest.mark.parametrize(("dtype", "kv_dtype"), PRECISIONS)
def test_in_low_precision_each_token_is_nearly_the_best_of_the_reference(
    model, jobs, dtype, kv_dtype
):
    prefill, decode = (runner_for(model, dtype=dtype, kv_dtype=kv_dtype) for _ in range(2))
    reference = reference_for(model, dtype=dtype, kv_dtype=kv_dtype)
    assert decode.identity.fingerprint == reference.identity.fingerprint
    tokens, count, _ = jobs[0]
    (answer,) = handed_off(prefill, decode, jobs[:1], overlap=True)
    shortfall = 0
    for index, token in enumerate(answer):
        seq = ScheduledSeq(tokens + answer[:index], 0, tables(reference, range(8)), GREEDY)
        (logits,) = reference.launch(ForwardMode.TARGET, [seq]).logits()
        shortfall += (logits.max() - logits[token]) / logits.std()
    # A token drawn at random falls short by nearly 3.
    assert shortfall / count < 0.3


def test_the_kernels_are_checked_at_the_shape_of_the_model(model, check_kernels, monkeypatch):
    asked = []
    monkeypatch.setattr(gpu_startup, "check_kernels", check_kernels)
    monkeypatch.setattr(self_check, "check", lambda kernels, variants: asked.append(variants))
    runner_for(model, graph_sizes=())
    assert asked == [Variants(attention={Heads(4, 2, 16, 16, torch.float32)})]


def changed_blocks(runner):
    """Three requests decode in a graph of four rows, after a step that filled all four."""
    run(runner, [ScheduledSeq([5], 0, tables(runner, [block]), GREEDY) for block in (1, 2, 3, 4)])
    runner.pool_bytes.fill_(0)
    runner.model.device.settle()
    run(runner, [ScheduledSeq([5], 0, [[block], [block - 4]], GREEDY) for block in (7, 8, 9)])
    caches = view_caches(runner.pool_bytes, runner.layout.ranks[0], runner.block_counts)
    return [each.data.flatten(1).any(1).nonzero().flatten().tolist() for each in caches.values()]


def test_padded_rows_touch_no_block(graphed):
    assert changed_blocks(graphed) == [[7, 8, 9], [3, 4, 5]]


def test_padding_that_points_at_a_block_would_be_noticed(graphed, monkeypatch):
    real = BatchWriter._put

    def put(self, name, values, padding):
        real(self, name, values, 3 if name == "row_tables_0" else padding)

    monkeypatch.setattr(BatchWriter, "_put", put)
    assert changed_blocks(graphed) != [[7, 8, 9], [3, 4, 5]]


@contextlib.contextmanager
def synchronizing_is_an_error():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


# Without a GPU, interpreted/ shows the same.
if ON_GPU:

    @pytest.mark.parametrize("family", MODELS)
    def test_each_family_gives_the_tokens_of_the_reference(tmp_path, family):
        folder = small_model(tmp_path, family)
        assert decoded(runner_for(folder)) == decoded(reference_for(folder))

    def test_so_does_deepseek_v4(tmp_path):
        folder = small_v4(tmp_path)
        assert decoded(runner_for(folder)) == decoded(reference_for(folder))

    def test_an_mtp_layer_drafts_what_it_does_on_the_reference(tmp_path):
        folder, mtp = small_model(tmp_path, "deepseek_v3"), drafting("mtp")
        expected = drafted(reference_for(folder, speculation=mtp), mtp)
        assert drafted(runner_for(folder, speculation=mtp), mtp) == expected

    @pytest.mark.parametrize("family", MODELS)
    def test_its_kernels_pass_the_self_check_in_bfloat16(
        tmp_path, check_kernels, monkeypatch, family
    ):
        monkeypatch.setattr(gpu_startup, "check_kernels", check_kernels)
        runner = runner_for(small_model(tmp_path, family), dtype="bfloat16")
        assert None not in decoded(runner)[-1]

    @pytest.mark.parametrize("graph_sizes", [(), (2,)])
    def test_launching_makes_no_host_synchronization(model, graph_sizes):
        runner = runner_for(model, graph_sizes=graph_sizes)
        with synchronizing_is_an_error():
            first = runner.launch(
                ForwardMode.TARGET, [ScheduledSeq(prompt(9), 0, [[1], [1]], GREEDY)]
            )
            second = runner.launch(
                ForwardMode.TARGET, [ScheduledSeq([0], 9, [[1], [1]], GREEDY, carried_from=0)]
            )
            with pytest.raises(RuntimeError, match="synchroniz"):
                runner.pool_bytes[0].item()
        assert None not in first.tokens() + second.tokens()

    if find_spec("ucxx"):

        def test_ucx_hands_off_from_gpu_memory(model, graphed, jobs, expected):
            prefill = runner_for(model, graph_sizes=())
            assert handed_off(prefill, graphed, jobs, overlap=True, transport="ucx") == expected

    def test_the_default_pool_fills_its_share_of_the_card(model):
        runner = runner_for(model, kv_max_tokens=None, kv_memory_fraction=0.5)
        share = runner.pool_bytes.nbytes / torch.cuda.mem_get_info()[1]
        assert 0.35 < share < 0.5
