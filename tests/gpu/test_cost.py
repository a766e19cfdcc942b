"""What `make gpu-cost` counts meets its targets, and does not grow."""

import json
from dataclasses import replace

import pytest
import torch

from benchmarks.gpu_cost import report
from benchmarks.gpu_cost.cases import CASES, Decode, run
from benchmarks.gpu_cost.record import RECORD, grown, guarded
from disagg_worker.spec_decode.device_drafter import DeviceDrafter


@pytest.fixture(scope="module")
def counts():
    return {case.name: report.measure(case) for case in CASES}


def test_the_reference_case_meets_its_targets(counts):
    own = counts["deepseek-v3-100k"]
    # A causal 100,000 tokens, at 32 heads of 192 and 128 in 61 layers.
    least = 100_000**2 * 32 * (192 + 128) * 61
    assert least < own["prefill_attention_flop"] <= 7.2e15
    assert own["decode_kv_bytes"] >= 100_000 * 576 * 61
    assert 0 < own["decode_split_kv_partial_bytes"] < own["decode_kv_bytes"] / 4
    assert own["decode_host_waits"] == own["prefill_host_waits"] == 0
    for phase in ("prefill", "decode"):
        assert min(own[f"{phase}_programs_per_sm"].values()) >= 0.5


def test_only_the_indexer_s_part_of_sparse_attention_grows_with_the_square(counts):
    own, tokens = counts["glm-5-100k"], 100_000
    # With the MTP layer, 22 indexers have 32 heads of 128, and 79 layers 8 heads of 576 and 512.
    indexers = tokens**2 * 32 * 128 * 22
    picked = tokens * 2048 * 2 * 8 * (576 + 512) * 79
    assert own["prefill_attention_flop"] == pytest.approx(indexers + picked, rel=0.02)
    # A step reads the indexers' keys, for 3 drafts too, and the picks of 4 tokens.
    assert tokens * 128 * 21 < own["decode_kv_bytes"] <= tokens * 128 * 24 + 4 * 2048 * 576 * 81
    assert own["decode_host_waits"] == own["prefill_host_waits"] == 0
    assert own["decode_host_launches"] <= counts["deepseek-v3-100k"]["decode_host_launches"]


def test_a_high_limit_on_length_costs_a_short_prompt_no_launch():
    (case,) = (replace(each, drafts=0, prompt_tokens=1000) for each in CASES if "glm" in each.name)
    low, high = (
        next(run(replace(case, decodes={"decode": Decode(1, context)})))[1].launches.total()
        for context in (1000, 130_000)
    )
    assert low == high


def test_a_dense_model_s_counts_follow_from_its_size(counts):
    own, weights_a_rank = counts["llama-70b-fp8"], 68.45e9 / 4
    multiplies = sum(own["prefill_flop"].values()) - own["prefill_attention_flop"]
    assert multiplies == pytest.approx(2 * weights_a_rank * 8192, rel=0.02)
    assert own["decode_1_bytes"] == pytest.approx(weights_a_rank, rel=0.06)
    assert own["decode_1_collectives"] == pytest.approx(2 * 80, abs=4)


def test_only_a_hybrid_model_s_full_layers_cost_more_than_its_prompt_s_length(counts):
    (case,) = (each for each in CASES if each.name == "qwen3.5-397b-100k")
    own, tokens = counts[case.name], 8192
    short = report.measure(replace(case, prompt_tokens=tokens, decodes={"decode": Decode(1, 7)}))

    def other_flop(found):
        return sum(found["prefill_flop"].values()) - found["prefill_attention_flop"]

    assert other_flop(own) / 100_000 == pytest.approx(other_flop(short) / tokens, rel=0.01)
    # A causal 100,000 tokens, at 8 heads of 256 in 15 layers.
    least = 100_000**2 * 8 * (256 + 256) * 15
    assert least < own["prefill_attention_flop"] < 1.02 * least
    growth = own["decode_1_bytes"] - short["decode_bytes"]
    assert growth < 1.15 * own["decode_1_kv_bytes"] < 1.16 * 100_000 * 2 * 256 * 15
    assert own["decode_64_host_waits"] == own["prefill_host_waits"] == 0


def test_no_count_has_grown(counts):
    changes = grown(json.loads(RECORD.read_text())["counts"], guarded(counts))
    assert not changes, "if this is meant, run `make gpu-cost ARGS=--record`"


def test_growth_is_noticed(counts):
    case = CASES[0]
    in_small_chunks = guarded({case.name: report.measure(case, max_batch_tokens=4096)})
    found = "\n".join(grown(guarded(counts), in_small_chunks))
    assert "prefill_attention_flop" in found
    assert "prefill_launches" in found
    assert "decode_kv_bytes" not in found


def test_a_download_or_a_blocking_upload_counts_as_a_host_wait(monkeypatch):
    real = DeviceDrafter.first_pass

    def waiting(self, step):
        slots = step.inputs.slots
        slots[0].item()
        torch.tensor([1], device=slots.device)
        torch.ones(1).to(slots.device)
        torch.empty_like(slots).copy_(torch.ones(1))
        slots[torch.zeros(1, dtype=torch.long)]
        real(self, step)

    monkeypatch.setattr(DeviceDrafter, "first_pass", waiting)
    short = replace(CASES[0], prompt_tokens=0)
    assert report.measure(short)["decode_host_waits"] == 5
