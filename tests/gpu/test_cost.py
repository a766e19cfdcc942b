"""What `make gpu-cost` counts meets its targets, and does not grow."""

import json
from dataclasses import replace

import pytest
import torch

from benchmarks.gpu_cost import report
from benchmarks.gpu_cost.cases import CASES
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


def test_a_dense_model_s_counts_follow_from_its_size(counts):
    own, weights_a_rank = counts["llama-70b-fp8"], 68.45e9 / 4
    multiplies = sum(own["prefill_flop"].values()) - own["prefill_attention_flop"]
    assert multiplies == pytest.approx(2 * weights_a_rank * 8192, rel=0.02)
    assert own["decode_1_bytes"] == pytest.approx(weights_a_rank, rel=0.06)
    assert own["decode_1_collectives"] == pytest.approx(2 * 80, abs=4)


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
