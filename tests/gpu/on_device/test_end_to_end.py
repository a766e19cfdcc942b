"""A random model on the GPU, or under the interpreter, against the reference kernels."""

import asyncio
import contextlib
from dataclasses import replace
from importlib.util import find_spec

import pytest
import torch

from disagg_worker.batch import step
from disagg_worker.core.request import Finish, GenerationParams, Request
from disagg_worker.core.sequence import ForwardMode, LogitsParams, ScheduledSeq
from disagg_worker.executor.kv_pool import view_caches
from disagg_worker.ops import table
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
    scheduled,
    serving,
    tables,
)
from tests.gpu.scenarios import (
    MODELS,
    drafting,
    generated,
    schedule,
    small_glm,
    small_hybrid,
    small_model,
    small_v4,
)
from tests.support.models import tiny_model

ON_GPU = DEVICE == "cuda"
FEATURES = (
    LogitsParams(min_p=0.05, logit_bias={9: 2}),
    LogitsParams(repetition_penalty=1.3, frequency_penalty=0.5),
    LogitsParams(logprobs=3),
)
MODES = [(True, True), (False, False), *([(True, False), (False, True)] if ON_GPU else [])]
# Their caches are not plain KV.
OTHER_MODELS = {"deepseek_v4": small_v4, "glm_5": small_glm, "qwen3_5": small_hybrid}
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
    decode.device.settle()
    prefill = runner_for(model, graph_sizes=())
    assert handed_off(prefill, decode, jobs, overlap=overlap) == expected


@pytest.mark.parametrize("overlap", [True, False])
def test_stops_cancels_and_preemption_change_no_token(tmp_path, overlap):
    """Admission leaves a block for each older request, but two need a third, of four in all."""
    # A window would reserve its blocks, and so keep the requests apart.
    model = tiny_model(tmp_path, small_vocabulary=True)
    runner, reference = runner_for(model, block_tokens=8, kv_max_tokens=4 * 8), reference_for(model)
    prompts = [prompt(7), prompt(7, seed=2), prompt(7, seed=1)]
    answers = [continuation(reference, tokens, 18 - len(tokens), SEEDED) for tokens in prompts]
    stop = answers[1][3]
    stopped = answers[1][: answers[1].index(stop) + 1]

    async def serve():
        async with serving("decode", runner, overlap=overlap) as worker:
            engine = worker.context.engine
            requests = [
                Request(list(tokens), GenerationParams(18, stop_tokens=stops, sampling=SEEDED))
                for tokens, stops in zip(prompts, [(), (stop,), ()], strict=True)
            ]
            for request in requests[::2]:
                worker.generate(request, lambda _: None)
            while len(requests[2].tokens) == len(prompts[2]):
                await asyncio.sleep(0.001)
            worker.generate(requests[1], lambda _: None)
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
    assert decode.model.identity.fingerprint == reference.model.identity.fingerprint
    tokens, count, _ = jobs[0]
    (answer,) = handed_off(prefill, decode, jobs[:1], overlap=True)
    shortfall = 0
    for index, token in enumerate(answer):
        seq = ScheduledSeq(tokens + answer[:index], 0, tables(reference, range(8)), GREEDY)
        (logits,) = reference.forward(ForwardMode.TARGET, [seq])
        shortfall += (logits.max() - logits[token]) / logits.std()
    # A token drawn at random falls short by nearly 3.
    assert shortfall / count < 0.3


def test_the_kernels_are_checked_at_the_shape_of_the_model(model, monkeypatch):
    asked = {}
    monkeypatch.setattr(table, "passes", lambda _, __, name, check: asked.setdefault(name, check))
    runner = runner_for(model, graph_sizes=())
    assert asked["attention"].sizes[:3] == ((2, 2, 16, 16), 4 * 16, 0)
    assert set(runner.model.ops.kernel_names().values()) == {"triton"}


def test_without_an_attention_kernel_torch_s_runs_outside_graphs(model, reference, monkeypatch):
    monkeypatch.setattr(table, "passes", lambda _, __, name, check: name != "attention")
    runner = runner_for(model)
    assert runner.model.ops.kernel_names()["attention"] == "torch"
    assert generated(runner) == generated(reference)


def changed_blocks(runner):
    """Three requests decode in a graph of four rows, after a step that filled all four."""
    run(runner, [scheduled([5], 0, tables(runner, [block]), GREEDY) for block in (1, 2, 3, 4)])
    runner.pool_bytes.fill_(0)
    runner.device.settle()
    run(runner, [scheduled([5], 0, [[block], [block - 4]], GREEDY) for block in (7, 8, 9)])
    caches = view_caches(
        runner.pool_bytes, runner.sizing.layout.ranks[0], runner.sizing.block_counts
    )
    return [each.data.flatten(1).any(1).nonzero().flatten().tolist() for each in caches.values()]


def test_padded_rows_touch_no_block(graphed):
    assert changed_blocks(graphed) == [[7, 8, 9], [3, 4, 5]]


def test_padding_that_belongs_to_a_sequence_would_be_noticed(graphed, monkeypatch):
    real = step.StepBuffers.write

    def write(self, shape, columns, seqs, upload):
        if len(seqs) == 3:  # The last slot's request has ended, and its row is padding.
            seqs = [*seqs, replace(seqs[0], slot=3)]
        return real(self, shape, step.Columns.of(seqs), seqs, upload)

    monkeypatch.setattr(step.StepBuffers, "write", write)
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
        assert generated(runner_for(folder)) == generated(reference_for(folder))

    @pytest.mark.parametrize("family", ["deepseek_v4", "qwen3_5"])
    def test_so_do_those_with_other_caches(tmp_path, family):
        folder = OTHER_MODELS[family](tmp_path)
        assert generated(runner_for(folder)) == generated(reference_for(folder))

    def test_so_does_glm_5_with_drafts(tmp_path):
        folder, mtp = small_glm(tmp_path), drafting("mtp")
        expected = generated(reference_for(folder, speculation=mtp))
        assert generated(runner_for(folder, speculation=mtp)) == expected

    @pytest.mark.parametrize("acceptance", ["exact", "rejection"])
    def test_a_mixed_batch_with_mtp_gives_the_reference_s_tokens(tmp_path, acceptance):
        folder = small_model(tmp_path, "deepseek_v3")
        mtp = replace(drafting("mtp", drafts=3), acceptance=acceptance)
        expected = generated(reference_for(folder, speculation=mtp), (0, 0, 0), FEATURES)
        assert generated(runner_for(folder, speculation=mtp), (0, 0, 0), FEATURES) == expected

    @pytest.mark.parametrize("family", [*MODELS, *OTHER_MODELS])
    def test_its_kernels_pass_their_checks_in_bfloat16(
        tmp_path, check_kernels, monkeypatch, family
    ):
        check_kernels(monkeypatch)
        folder = (
            small_model(tmp_path, family) if family in MODELS else OTHER_MODELS[family](tmp_path)
        )
        runner = runner_for(folder, dtype="bfloat16")
        untuned = {op for op, used in runner.model.ops.kernel_names().items() if "torch" in used}
        assert untuned <= {"add", "concat", "columns"}
        assert all(tokens for tokens, _ in generated(runner)[-1])

    @pytest.mark.parametrize("graph_sizes", [(), (4,)])
    def test_launching_makes_no_host_synchronization(tmp_path, graph_sizes):
        folder = small_model(tmp_path, "deepseek_v3")
        runner = runner_for(folder, graph_sizes=graph_sizes, speculation=drafting("mtp", drafts=3))
        with synchronizing_is_an_error():
            steps = [runner.execute(seqs) for seqs in schedule(runner, (0, 0, 0), FEATURES)]
            with pytest.raises(RuntimeError, match="synchroniz"):
                runner.pool_bytes[0].item()
        assert all(output.tokens for each in steps for output in each.outputs())

    if find_spec("ucxx"):

        def test_ucx_hands_off_from_gpu_memory(model, graphed, jobs, expected):
            prefill = runner_for(model, graph_sizes=())
            assert handed_off(prefill, graphed, jobs, overlap=True, transport="ucx") == expected

    def test_the_default_pool_fills_its_share_of_the_card(model):
        runner = runner_for(model, kv_max_tokens=None, kv_memory_fraction=0.5)
        share = runner.pool_bytes.nbytes / torch.cuda.mem_get_info()[1]
        assert 0.35 < share < 0.5
