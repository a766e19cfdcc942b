"""MoE, MLA, drafts and ranks, on a device that runs late and replays graphs."""

import asyncio
import functools
import math
from dataclasses import replace

import pytest
import torch

from disagg_api.model_files.tokenizer_files import pack
from disagg_worker.batch import planning
from disagg_worker.core.sequence import ForwardMode, Grammar, LogitsParams
from disagg_worker.core.topology import Topology
from disagg_worker.executor import startup
from disagg_worker.loader import load_model, sizing
from disagg_worker.ops import long_prompts
from disagg_worker.sampling.grammar_matcher import GrammarMatcher
from disagg_worker.sampling.grammars import Grammars
from tests.gpu import scenarios
from tests.gpu.harness import (
    finished,
    prompt,
    reference_for,
    runner_for,
    scheduled,
    steps_of,
    tables,
)
from tests.gpu.scenarios import (
    MODELS,
    STEPS,
    decoded,
    drafting,
    generated,
    schedule,
    small_glm,
    small_hybrid,
    small_model,
    small_v4,
    tokens_and_drafts,
    with_eagle3,
)
from tests.gpu.strict_device import LateCollectives
from tests.support.new_op import use_new_op
from tests.support.quantize import quantize
from tests.support.ranks import on_ranks

UPLOAD_AND_DOWNLOAD = {"aten.empty.memory_format", "aten.copy_.default", "aten.index_copy_.default"}


@pytest.fixture(autouse=True)
def _cold(monkeypatch):
    """Warming up would add a third to the interpreter's work."""
    monkeypatch.setattr(startup, "_warm_up", lambda *_: None)


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return functools.cache(lambda family: small_model(tmp_path_factory.mktemp(family), family))


def graphed(runner, *arguments):
    """Also checks that no step after the prompts' launches a kernel from Python."""
    trace, real = runner.stream.trace, runner.execute

    def execute(seqs, *more):
        before = len(trace)
        step = real(seqs, *more)
        launched = {name for name, _ in trace[before:]}
        assert not seqs[0].carried or launched <= UPLOAD_AND_DOWNLOAD
        return step

    runner.execute = execute
    return decoded(runner, *arguments)


def assert_like_the_reference(model, **settings):
    actual = tokens_and_drafts(graphed(runner_for(model, **settings)))
    assert actual == generated(reference_for(model, **settings))
    return actual


@pytest.mark.parametrize("family", MODELS)
def test_graphs_and_overlap_give_the_tokens_of_the_reference(folder_of, family):
    assert_like_the_reference(folder_of(family))


def test_an_operation_with_only_a_torch_implementation_runs_in_graphs(model, monkeypatch):
    without = generated(reference_for(model))
    use_new_op(monkeypatch)
    assert assert_like_the_reference(model) != without


def test_fp8_activations_in_graphs_after_the_warm_up(folder_of, tmp_path, monkeypatch):
    plain = folder_of("llama4_maverick").with_name("plain")
    model = quantize(plain, tmp_path, "fp8-tensor")
    loader = functools.partial(load_model.WeightLoader, quantize_activations=True)
    monkeypatch.setattr(load_model, "WeightLoader", loader)
    runner = runner_for(model)
    runner.stream.trace.clear()
    runner.run_row_counts([5, 17])
    assert "quantize_kernel" in {name for name, _ in runner.stream.trace}
    assert tokens_and_drafts(graphed(runner)) == generated(reference_for(model))


def test_a_float16_model_runs_in_float16(folder_of, monkeypatch):
    """The interpreter would otherwise be given float32, where a GPU keeps float16."""
    model = folder_of("deepseek_v3")
    expected = generated(reference_for(model))
    monkeypatch.setattr(sizing, "_weight_dtype", lambda *_: "float16")
    runner = runner_for(model)
    assert (runner.model.ops.backend.dtype, runner.sizing.kv_dtype) == (torch.float16, "float16")
    assert tokens_and_drafts(graphed(runner)) == expected


def test_recurrent_state_is_written_and_read_in_graphs(tmp_path, monkeypatch):
    """The second step fills a block, and the third starts from its state."""
    monkeypatch.setattr(scenarios, "PROMPTS", (prompt(2), prompt(15)))
    monkeypatch.setattr(scenarios, "SAMPLINGS", scenarios.SAMPLINGS[:2])
    assert_like_the_reference(small_hybrid(tmp_path))


def test_deepseek_v4_runs_in_graphs_too(tmp_path):
    assert_like_the_reference(small_v4(tmp_path))


def test_sparse_mla_drafts_in_graphs(tmp_path):
    model = quantize(small_glm(tmp_path / "plain"), tmp_path / "fp8", "fp8-block")
    assert_like_the_reference(model, speculation=drafting("mtp"))


@pytest.mark.parametrize(
    ("family", "topology", "dp_ranks"),
    [
        ("deepseek_v3", Topology(2, expert=2, attention_data=True), (0, 1, 1)),
        ("qwen3_moe", Topology(2, expert=2), (0, 0, 0)),
        ("llama4_maverick", Topology(pipeline=2), (0, 0, 0)),
        ("glm", Topology(pipeline=2), (0, 0, 0)),
    ],
    ids=["a rank that falls idle", "tensor and expert", "pipeline", "picks across stages"],
)
def test_two_ranks_give_them_too(folder_of, tmp_path, family, topology, dp_ranks):
    """In a stage, both ranks call the same collectives."""
    model = small_glm(tmp_path) if family == "glm" else folder_of(family)

    def as_rank(shard, peers):
        late = replace(peers, collectives=LateCollectives(peers.collectives))
        runner, outputs = runner_for(model, late, shard=shard), None
        if shard.rank:
            for seqs in schedule(runner, dp_ranks):
                runner.follow(ForwardMode.TARGET, seqs)()
        else:
            outputs = tokens_and_drafts(graphed(runner, dp_ranks))
        return outputs, [call for call in runner.stream.trace if "collective" in call[0]]

    (outputs, calls), (_, followers_calls) = on_ranks(topology, as_rank)
    assert outputs == generated(reference_for(model))
    assert calls
    assert topology.pipeline > 1 or calls == followers_calls


def test_an_eagle3_head_with_a_reduced_vocabulary_drafts_in_graphs(tmp_path):
    target, eagle3 = with_eagle3(tmp_path)
    steps = assert_like_the_reference(target, speculation=eagle3)
    assert {draft % 2 for step in steps for _, drafts in step for draft in drafts} == {0}


def test_a_model_that_drafts_for_itself_has_every_draft_accepted_in_graphs(model):
    steps = assert_like_the_reference(model, speculation=drafting("draft", model))
    assert {len(tokens) for step in steps[1:] for tokens, _ in step} == {3}


@pytest.mark.parametrize("family", ["deepseek_v3", "llama4_maverick", "v4"])
def test_short_prompts_run_in_graphs_too(folder_of, tmp_path, family):
    model = small_v4(tmp_path) if family == "v4" else folder_of(family)
    settings = {"speculation": drafting("mtp")} if family == "deepseek_v3" else {}
    runner = runner_for(model, prefill_graph_tokens=(16,), **settings)
    runner.stream.trace.clear()
    actual = runner.execute(prompts := next(schedule(runner))).outputs()
    assert {name for name, _ in runner.stream.trace} <= UPLOAD_AND_DOWNLOAD
    expected = finished(steps_of(reference_for(model, **settings)).start(prompts))
    assert tokens_and_drafts([actual]) == tokens_and_drafts([expected])


@pytest.mark.parametrize("family", ["deepseek_v3", "llama4_maverick", "gpt_oss"])
def test_long_prompts_go_through_a_library_beside_a_decode(folder_of, monkeypatch, family):
    """With MLA expanded, and its MTP layer too. Llama 4's chunked layer stays paged."""
    for module in (planning, long_prompts):
        monkeypatch.setattr(module, "LONG_PROMPT_TOKENS", 6)
    monkeypatch.setattr(planning, "LONG_PROMPT_PAIRS", 0)
    monkeypatch.setattr(long_prompts, "PIECE_TOKENS", (8, 4))
    monkeypatch.setattr(long_prompts, "_LEAST_ROWS", 16)
    monkeypatch.setattr(long_prompts, "_TILE_ROWS", 8)
    monkeypatch.setattr(long_prompts, "PAGED_SLOWDOWN", math.inf)
    settings = {"speculation": drafting("mtp", drafts=1)} if family == "deepseek_v3" else {}
    settings |= {"max_seq_len": 24, "max_batch_tokens": 14}
    text, model = prompt(21), folder_of(family)

    def two_steps(runner):
        own, other = (tables(runner, blocks) for blocks in ([3, 1], [2]))
        propose, steps = runner.settings.speculation.most_drafts, steps_of(runner)
        first = scheduled(text[:13], 0, own, None, next_token=text[13])
        short = scheduled(text[:2], 0, other, slot=1, propose=propose)
        last = scheduled(text[13:], 13, own, propose=propose)
        return tokens_and_drafts([finished(steps.start(seqs)) for seqs in ([first], [short, last])])

    runner = runner_for(model, **settings)
    runner.run_long_prompts(lambda line: None)
    assert two_steps(runner) == two_steps(reference_for(model, **settings))
    assert runner.model.ops.kernel_names()["unpaged_attention"] == "flash-attention"
    assert runner.model.ops.kernel_names()["merge_attention"] == "triton"


# ---- A mixed batch with three MTP drafts ----

MTP = drafting("mtp", drafts=3)
PENALTIES = LogitsParams(repetition_penalty=1.3, frequency_penalty=0.5, presence_penalty=0.5)
MIXED = (None, PENALTIES, LogitsParams(logprobs=3))


@pytest.fixture(scope="module")
def mtp_runners(folder_of):
    folder = folder_of("deepseek_v3")
    return runner_for(folder, speculation=MTP), reference_for(folder, speculation=MTP)


def test_a_mixed_batch_overlaps_in_graphs_with_one_copy_each_way_and_no_wait(mtp_runners):
    runner, reference = mtp_runners
    stream, steps = runner.stream, []
    done = stream.done
    for seqs in schedule(runner, (0, 0, 0), MIXED):
        stream.trace.clear()
        stream.uploads = stream.downloads = 0
        steps.append(runner.execute(seqs))
        assert (stream.uploads, stream.downloads, stream.done) == (1, 1, done)
        assert not seqs[0].carried or {name for name, _ in stream.trace} <= UPLOAD_AND_DOWNLOAD
    actual, expected = [step.outputs() for step in steps], decoded(reference, (0, 0, 0), MIXED)
    assert tokens_and_drafts(actual) == tokens_and_drafts(expected)
    for step, wanted in zip(actual, expected, strict=True):
        assert step[-1].logprobs[0].top_tokens == wanted[-1].logprobs[0].top_tokens
        assert step[-1].logprobs[0].logprob == pytest.approx(wanted[-1].logprobs[0][0], abs=1e-3)


def test_a_grammar_adds_one_upload_and_its_mask_is_made_once_the_forward_pass_is_launched(
    mtp_runners, folder_of, monkeypatch
):
    runner, reference = mtp_runners
    digits = LogitsParams(grammar=Grammar("start: /[0-9]+/"))
    grammars, real_masks = Grammars(pack(folder_of("deepseek_v3"))), GrammarMatcher.masks
    real_schedule, stream, forward_is_pending = scenarios.schedule, runner.stream, []

    def prepared(*arguments):
        for seqs in real_schedule(*arguments):
            if not seqs[-1].carried:
                asyncio.run(grammars.prepare(seqs[-1].context, digits.grammar))
            yield seqs

    def masks(*arguments):
        forward_is_pending.append(len(stream.waiting) > 20)
        return real_masks(*arguments)

    monkeypatch.setattr(scenarios, "schedule", prepared)
    monkeypatch.setattr(GrammarMatcher, "masks", masks)
    stream.uploads = stream.downloads = 0
    features = ((0, 0, 0), (None, PENALTIES, digits))
    assert generated(runner, *features) == generated(reference, *features)
    assert (stream.uploads, stream.downloads) == (2 * STEPS, STEPS)
    assert forward_is_pending == [True] * STEPS
