"""DeepSeek-V3.2 and GLM-5, beyond what test_families.py checks of every family."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, GlmMoeDsaConfig

from disagg_api.errors import ConfigError
from disagg_worker.checkpoint.config import Config
from disagg_worker.core.sequence import LogitsParams
from disagg_worker.core.topology import Topology
from disagg_worker.models.registry import describe
from tests.model.harness import (
    edit_config,
    logits_at,
    logits_in_random_batches,
    random_tokens,
    runner_for,
    transformers_logits,
    transformers_model,
)
from tests.model.split import split_logits
from tests.speculation.workers import Ranks, Worker, jobs
from tests.speculation.zoo import add_mtp, mtp_head
from tests.support.families import tiny_config
from tests.support.models import SMALL_VOCABULARY, tiny_model
from tests.support.quantize import plain_twin, quantize

GLM = "glm_moe_dsa"
# The tiny models pick 20 tokens, so steps end before, on and after that boundary.
TOKENS, ENDS, HANDED_OFF = random_tokens(60, SMALL_VOCABULARY), [7, 20, 21, 57, 58, 59, 60], 57
BLOCK = (48, 96)


def written(folder, family=GLM, **config):
    return tiny_model(folder, family, small_vocabulary=True, **config)


def assert_like_transformers(folder, plain, *topologies):
    expected = transformers_logits(transformers_model(plain), TOKENS, ENDS)
    (found,) = split_logits(folder, [TOKENS], ENDS, HANDED_OFF, *topologies, kernels="cpu")
    np.testing.assert_allclose(found, expected, atol=3e-4, rtol=0)


def described(tmp_path, **changes):
    return describe(Config(tmp_path, tiny_config(GLM, vocab_size=512, **changes)))


@pytest.mark.parametrize("family", ["deepseek_v32", GLM])
def test_block_fp8_from_two_ranks_to_one(tmp_path, family):
    folder = quantize(
        written(tmp_path / "plain", family), tmp_path / "fp8", "fp8-block", block=BLOCK
    )
    assert_like_transformers(
        folder, plain_twin(folder, tmp_path / "twin", block=BLOCK), Topology(2)
    )


def test_picks_pass_through_a_stage_that_has_no_indexer(tmp_path):
    folder = written(tmp_path, indexer_types=["full", "shared", "shared"])
    # One rank of the second worker has no local token.
    spread = Topology(2, pipeline=2, expert=2, attention_data=True)
    assert_like_transformers(folder, folder, Topology(pipeline=3), spread)


def test_layers_may_reuse_picks_though_the_checkpoint_has_their_indexers(tmp_path):
    folder = written(tmp_path, indexer_types=["full"] * 3)
    edit_config(folder, indexer_types=["full", "shared", "full"])
    expected = transformers_logits(AutoModelForCausalLM.from_pretrained(folder), TOKENS, ENDS)
    np.testing.assert_allclose(logits_at(runner_for(folder), TOKENS, ENDS), expected, atol=3e-4)


def test_logits_have_the_same_bits_in_any_batch_and_depend_on_the_picks(tmp_path):
    runner = runner_for(written(tmp_path / "sparse"), kernels="cpu")
    sequences = [TOKENS, TOKENS[:19], TOKENS[5:46]]
    alone = np.concatenate([logits_at(runner, each, [len(each)]) for each in sequences])
    for seed in range(3):
        np.testing.assert_array_equal(logits_in_random_batches(runner, sequences, seed), alone)
    assert set(runner.model.ops.kernel_names().values()) == {runner.model.ops.backend.name}

    dense = runner_for(written(tmp_path / "dense", index_topk=64), kernels="cpu")
    errors = np.abs(logits_at(runner, TOKENS, [20, 60]) - logits_at(dense, TOKENS, [20, 60]))
    assert errors[0].max() == 0
    assert errors[1].max() > 0.1


async def test_the_gpu_runner_gives_transformers_logprobs_from_two_ranks_to_one(tmp_path):
    """With chunks, a hand-off, overlap and MTP drafts, over torch's own operations."""
    folder = written(tmp_path, num_nextn_predict_layers=1)
    add_mtp(folder, head := mtp_head(folder, folder))
    mtp = {"method": "mtp"}
    sender = Ranks(folder, mtp, Topology(2), gpu=True, max_batch_tokens=24)
    ((prompt, wanted),) = jobs(count=1, length=4)
    wanted = replace(wanted, logits_params=LogitsParams(logprobs=1))
    async with (
        Worker(sender) as prefill,
        Worker(Ranks(folder, mtp, gpu=True), overlap=True) as decode,
    ):
        request = await decode.serve(prompt, wanted, prefill)
    assert prefill.scheduler.totals.computed_tokens == len(prompt) - 1
    logits, _ = head.target.run(torch.tensor([request.tokens[:-1]]))
    best = logits[0, len(prompt) - 1 :].log_softmax(-1).max(-1)
    assert request.tokens[len(prompt) :] == best.indices.tolist()
    found = [each.logprob for each in request.logprobs]
    assert found == pytest.approx(best.values.tolist(), abs=3e-4)


@pytest.mark.parametrize(
    "schedule",
    [
        {},
        {"index_topk_freq": 4, "index_skip_topk_offset": 3},
        {"index_topk_freq": 2},
        {"index_topk_freq": 2, "index_topk_pattern": "FSSFFSFSS"},
    ],
    ids=str,
)
def test_the_layers_with_an_indexer_and_its_cache_are_those_of_transformers(tmp_path, schedule):
    kinds = GlmMoeDsaConfig(num_hidden_layers=9, **schedule).indexer_types
    model = described(tmp_path, num_hidden_layers=9, indexer_types=None, **schedule)
    keys = [cache.layer for cache in model.caches(64) if cache.name == "index"]
    assert keys == [index for index, kind in enumerate(kinds) if kind == "full"]


@pytest.mark.parametrize(
    ("field", "value", "fix"),
    [
        ("indexer_types", ["shared", "full", "full"], "first layer must have an indexer"),
        ("indexer_types", ["full"], "for 3 layers"),
        ("indexer_types", ["full", "none", "full"], "for 3 layers"),
        ("mlp_layer_types", ["sparse", "dense", "sparse"], "dense and then sparse"),
        ("layer_types", ["full_attention"] * 3, "sparse attention in every layer"),
        ("index_topk", 8193, "from 1 to 8192"),
        ("index_head_dim", 8, "from 16 to 512"),
        ("q_lora_rank", None, "whole number"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(tmp_path, field, value, fix):
    with pytest.raises(ConfigError, match=f"{field} is .*{fix}"):
        described(tmp_path, **{field: value})
