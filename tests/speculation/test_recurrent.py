"""With recurrent state, a request gets the same tokens on whichever path it takes."""

import functools
import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file

from disagg_api.errors import ConfigError
from disagg_api.spec.speculation import Speculation
from disagg_worker.core.sequence import LogitsParams
from disagg_worker.core.topology import Topology
from disagg_worker.loader.model_config import ModelConfig
from disagg_worker.loader.weight_counter import Inventory
from tests.model.harness import (
    logits_at,
    logits_in_random_batches,
    random_tokens,
    runner_for,
    transformers_logits,
    transformers_model,
)
from tests.speculation.workers import Ranks, Worker, jobs, tokens_of
from tests.support.models import SMALL_VOCABULARY, random_weights, tiny_model

JOBS = jobs(length=24)
# No width is a multiple of a vector's.
ODD = {"linear_key_head_dim": 10, "linear_value_head_dim": 70, "linear_num_value_heads": 12}


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    folder = tmp_path_factory.mktemp("target")
    tiny_model(folder, "qwen3_5", small_vocabulary=True, mtp_num_hidden_layers=1)
    inventory = Inventory(stored=())
    ModelConfig.read(Speculation(method="mtp"), folder).build([inventory])
    save_file(random_weights(inventory, seed=0), folder / "model.safetensors")
    return folder


@pytest.fixture(scope="module")
def loaded(target, tmp_path_factory):
    """The draft model is recurrent too. It is the target, made a little worse."""
    drafter = tiny_model(tmp_path_factory.mktemp("drafter"), "qwen3_5", small_vocabulary=True)
    tensors = load_file(target / "model.safetensors")
    tensors["model.language_model.layers.2.linear_attn.out_proj.weight"] *= 0.5
    save_file(tensors, drafter / "model.safetensors")
    methods = {
        None: None,
        "mtp": {"method": "mtp"},
        "draft": {"method": "draft", "model": str(drafter)},
    }

    @functools.cache
    def load(method=None, role="decode", **changes):
        return Ranks(target, methods[method], **changes)

    return load


@pytest.fixture(scope="module")
def cold(loaded):
    found = []

    async def run():
        if not found:
            async with Worker(loaded(), prefix_reuse=False) as plain:
                found.extend(tokens_of(await plain.one_by_one(JOBS)))
        return found

    return run


@pytest.mark.parametrize("family", ["qwen3_next", "qwen3_5"])
def test_logits_have_the_same_bits_in_any_batch_and_chunks(tmp_path, family):
    runner = runner_for(tiny_model(tmp_path, family, small_vocabulary=True, **ODD), threads=2)
    sequences = [random_tokens(length, SMALL_VOCABULARY, length) for length in (3, 16, 49, 70)]
    alone = np.concatenate([logits_at(runner, tokens, [len(tokens)]) for tokens in sequences])
    for seed in range(5):
        assert np.array_equal(logits_in_random_batches(runner, sequences, seed), alone)
    assert runner.model.ops.kernel_names()["gated_delta_rule"].startswith("cpu")


def test_another_block_size_is_refused(target):
    with pytest.raises(ConfigError, match="blockSize: a model with recurrent state needs 16"):
        runner_for(target, block_tokens=32)


@pytest.mark.parametrize("method", [None, "mtp", "draft"])
async def test_split_chunked_and_overlapped_both_cold_and_cached(loaded, cold, method):
    expected = await cold()
    async with (
        Worker(loaded(method, "prefill"), max_batch_tokens=37) as prefill,
        Worker(loaded(method), overlap=True) as decode,
    ):
        assert tokens_of(await decode.all_at_once(JOBS, prefill)) == expected
        computed = prefill.scheduler.totals.computed_tokens
        assert tokens_of(await decode.all_at_once(JOBS, prefill)) == expected
    # Of each prompt, only what follows its last full block is computed again.
    assert prefill.scheduler.totals.computed_tokens - computed < 16 * len(JOBS) < computed
    counts = decode.scheduler.totals.acceptance
    if method == "draft":
        assert [0 < counts.accepted[i] < counts.drafted[i] for i in range(3)] == [True] * 3
    assert bool(counts.drafted) == bool(method)


async def test_a_second_turn_starts_from_the_first_one_s_answer(loaded, cold):
    prompt, wanted = [*(await cold())[0], 5, 6, 7], JOBS[0][1]
    second = (prompt, replace(wanted, max_length=len(prompt) + 8))
    async with Worker(loaded(), prefix_reuse=False) as plain:
        expected = await plain.serve(*second)
    async with Worker(loaded()) as worker:
        first, found = await worker.one_by_one([JOBS[0], second])
    assert found.tokens == expected.tokens
    assert found.cached == first.computed // 16 * 16 > first.initial_length


@pytest.mark.parametrize("gpu", [False, True])
async def test_a_cached_prompt_is_scored_from_its_first_token(target, loaded, cold, gpu):
    prompt, wanted = JOBS[0]
    scoring = replace(wanted, logits_params=LogitsParams(prompt_logprobs=0))
    async with Worker(loaded("mtp", gpu=gpu), max_batch_tokens=21, overlap=True) as worker:
        first, scored, again = await worker.one_by_one([JOBS[0], (prompt, scoring), JOBS[0]])
    assert first.tokens == scored.tokens == again.tokens == (await cold())[0]
    assert (scored.cached, again.cached) == (0, len(prompt) // 16 * 16)
    logits = transformers_logits(transformers_model(target), prompt, list(range(1, len(prompt))))
    expected = torch.from_numpy(logits).log_softmax(1)[range(len(logits)), prompt[1:]]
    found = [each.logprob for each in scored.prompt_logprobs]
    np.testing.assert_allclose(found, expected, atol=3e-4)


async def test_preempted_and_retried_after_steps_that_ran_and_were_thrown_away(loaded, cold):
    expected, numbers = await cold(), itertools.count()
    worker = Worker(loaded("draft"), overlap=True, block_counts=(9, 12), max_seq_len=128)
    run_step = worker.engine._run_step

    async def failing(seqs, on_layers):
        fails = next(numbers) % 9 == 1 and sum(len(seq.tokens) for seq in seqs) > 4
        outputs = await run_step(seqs, on_layers)
        if fails:
            raise MemoryError
        return outputs

    worker.engine._run_step = failing
    async with worker:
        assert tokens_of(await worker.all_at_once(JOBS)) == expected
    assert worker.scheduler.totals.preemptions
    assert worker.engine.progress > worker.scheduler.totals.steps


async def test_a_snapshot_comes_back_from_the_host_tier(loaded, cold):
    expected, ranks = await cold(), loaded(kv_host_tokens=32768)
    async with Worker(ranks, block_counts=(ranks.leader.sizing.block_counts[0], 3)) as worker:
        first, *_, again = await worker.one_by_one([*JOBS[:3], JOBS[0]])
    assert first.tokens == again.tokens == expected[0]
    assert again.cached >= 64
    assert worker.scheduler.swaps.restored_blocks


async def test_mtp_drafts_what_a_layer_of_transformers_would(target, loaded):
    """transformers has no MTP, so the model's own full layer is given the MTP layer's weights."""
    async with Worker(loaded("mtp")) as worker:
        await worker.serve(*JOBS[0])
    text, head = (model := transformers_model(target)).model.language_model, model.lm_head
    stored = {k: torch.from_numpy(v) for k, v in load_file(target / "model.safetensors").items()}
    layer = type(text.layers[1])(text.config, 1)
    layer.load_state_dict({name: stored[f"mtp.layers.0.{name}"] for name in layer.state_dict()})

    def norm(name, x):
        return torch.rms_norm(x, x.shape[-1:], 1 + stored[f"mtp.{name}.weight"], 1e-5)

    @torch.inference_mode()
    def draft(history):
        tokens, positions = torch.tensor([history]), torch.arange(len(history) - 1)
        hidden = text(tokens[:, :-1], use_cache=False).last_hidden_state
        embedded = norm("pre_fc_norm_embedding", text.embed_tokens(tokens[:, 1:]))
        x = torch.cat([embedded, norm("pre_fc_norm_hidden", hidden)], -1)
        rotation = text.rotary_emb(x, positions.expand(3, 1, -1))
        x = layer(x @ stored["mtp.fc.weight"].T, position_embeddings=rotation)
        return int(head(norm("norm", x))[0, -1].argmax())

    assert len(worker.proposed) >= 6
    for (_, history), drafts in worker.proposed.items():
        assert drafts[0] == draft(history)


@pytest.mark.parametrize("family", ["qwen3_next", "qwen3_5", "qwen3_5_moe"])
async def test_the_gpu_runner_gives_transformers_logprobs_from_two_ranks_to_one(tmp_path, family):
    folder = tiny_model(tmp_path, family, small_vocabulary=True)
    prompt, wanted = JOBS[3]
    wanted = replace(wanted, max_length=len(prompt) + 17, logits_params=LogitsParams(logprobs=5))
    async with (
        Worker(Ranks(folder, None, Topology(2), gpu=True), max_batch_tokens=21) as prefill,
        Worker(Ranks(folder, gpu=True), overlap=True) as decode,
    ):
        request = await decode.serve(prompt, wanted, prefill)
    ends = list(range(len(prompt), len(request.tokens)))
    logits = transformers_logits(transformers_model(folder), request.tokens, ends)
    expected = torch.from_numpy(logits).log_softmax(1)
    for found, row in zip(request.logprobs, expected, strict=True):
        np.testing.assert_allclose(found.top_logprobs, row[list(found.top_tokens)], atol=3e-4)


async def test_the_gpu_runner_carries_drafts_across_blocks(loaded, cold):
    expected = await cold()
    async with Worker(loaded("draft", gpu=True), overlap=True) as worker:
        assert tokens_of(await worker.all_at_once(JOBS[3:5])) == expected[3:5]
    counts = worker.scheduler.totals.acceptance
    assert 0 < sum(counts.accepted) < sum(counts.drafted)
