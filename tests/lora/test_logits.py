"""A batch of several adapters gives peft's logits, on each back end and layout."""

import random

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from disagg_worker.core.adapters import LoraLimits
from disagg_worker.core.sequence import NONE, ScheduledSeq
from disagg_worker.core.topology import Topology
from tests.lora.saved import peft_model, save_adapter
from tests.model.harness import (
    BACK_ENDS,
    GREEDY,
    block_tables,
    logits_of,
    random_tokens,
    runner_for,
    transformers_logits,
)
from tests.support.adapters import load_adapters
from tests.support.models import SMALL_VOCABULARY, tiny_model
from tests.support.quantize import plain_twin, quantize
from tests.support.ranks import on_ranks

SMALL = {"kv_max_tokens": 1024, "max_seq_len": 64, "max_batch_size": 8, "max_batch_tokens": 256}
ROOM = LoraLimits(slots=4, max_rank=16)
PROMPT = random_tokens(21, SMALL_VOCABULARY)
ENDS = [20, 21]


def ours(model, folders, topology=Topology(), **settings):  # noqa: B008
    """[adapter, end, vocabulary] of one batch, with the base last."""

    def run(shard, peers):
        runner = runner_for(model, peers, shard=shard, lora=ROOM, **SMALL, **settings)
        load_adapters(runner, folders)
        slots = [*range(len(folders)), NONE]
        tables = block_tables(runner, [len(PROMPT)] * len(slots))
        ranks = [index * topology.dp_size // len(slots) for index in range(len(slots))]
        return [
            logits_of(
                runner,
                [
                    ScheduledSeq(PROMPT[start:end], start, table, GREEDY, dp_rank=at, adapter=slot)
                    for slot, table, at in zip(slots, tables, ranks, strict=True)
                ],
            )
            for start, end in zip([0, *ENDS], ENDS, strict=False)
        ]

    return np.stack(on_ranks(topology, run)[0], axis=1)


def pefts(model, folders):
    each = [transformers_logits(peft_model(model, f), PROMPT, ENDS) for f in (*folders, None)]
    assert all(np.abs(logits - each[-1]).max() > 0.05 for logits in each[:-1])
    return np.stack(each)


@pytest.fixture(scope="module")
def expected(base, adapters):
    return pefts(base, adapters.values())


@pytest.mark.parametrize("kernels", BACK_ENDS)
@pytest.mark.parametrize(
    "topology",
    [Topology(), Topology(tensor=4), Topology(2, pipeline=2), Topology(2, attention_data=True)],
    ids=["one rank", "shared KV heads", "stages", "data-parallel attention"],
)
def test_four_adapters_and_the_base_in_one_batch(base, adapters, expected, kernels, topology):
    actual = ours(base, adapters.values(), topology, kernels=kernels)
    np.testing.assert_allclose(actual, expected, atol=2e-4)


@pytest.mark.parametrize(
    ("family", "modules"),
    [
        ("qwen2", "all-linear"),
        ("qwen3_5", "all-linear"),
        ("qwen3_next", r".*attn\.(in_proj_\w+|[qkvo]_proj|out_proj)"),
        ("deepseek_v3", r".*attn\.(q_[ab]_proj|kv_a_proj_with_mqa|o_proj)"),
        ("llama4_scout", r".*(attn|shared_expert)\.\w+_proj"),
        ("gpt_oss", r".*attn\.\w+_proj"),
    ],
)
def test_layers_whose_rows_are_reordered_split_or_biased(tmp_path, family, modules):
    model = tiny_model(tmp_path / "model", family, small_vocabulary=True)
    folders = [save_adapter(model, tmp_path / "adapter", target_modules=modules, task_type=None)]
    actual = ours(model, folders, Topology(2), kernels="cpu")
    np.testing.assert_allclose(actual, pefts(model, folders), atol=5e-4)


def test_starts_that_leave_the_base_alone_in_16_bits_with_a_config_from_windows(base, tmp_path):
    folders = []
    for start in ("mica", "nora", "orthogonal"):
        folders.append(folder := save_adapter(base, tmp_path / start, init_lora_weights=start))
        weights = folder / "adapter_model.safetensors"
        trained = {k: (v + torch.randn_like(v) / 8).half() for k, v in load_file(weights).items()}
        save_file(trained, weights)
    wanted, config = pefts(base, folders), folders[0] / "adapter_config.json"
    config.write_text(config.read_text(), "utf-8-sig", newline="\r\n")
    np.testing.assert_allclose(ours(base, folders, kernels="cpu"), wanted, atol=2e-4)


@pytest.mark.parametrize("kind", ["int4", "fp8-channel"])
def test_over_a_quantized_base(base, adapters, tmp_path, kind):
    packed = quantize(base, tmp_path / "packed", kind)
    expected = pefts(plain_twin(packed, tmp_path / "twin"), adapters.values())
    actual = ours(packed, adapters.values(), kernels="cpu", dtype="float32")
    np.testing.assert_allclose(actual, expected, atol=5e-4)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_logit_has_the_same_bits_in_any_batch_and_slot(base, adapters, dtype):
    def alone(runner, slot):
        (tables,) = block_tables(runner, [len(PROMPT)])
        return logits_of(runner, [ScheduledSeq(PROMPT, 0, tables, GREEDY, adapter=slot)])[0]

    settings, folders = SMALL | {"kernels": "cpu", "dtype": dtype}, list(adapters.values())
    first = load_adapters(runner_for(base, lora=ROOM, **settings), folders)
    # The base's own do not depend on whether the worker serves adapters.
    wanted = [*(alone(first, slot) for slot in range(4)), alone(runner_for(base, **settings), NONE)]
    runner = runner_for(base, lora=ROOM._replace(max_rank=30), threads=2, **settings)
    load_adapters(load_adapters(runner, folders), folders[::-1])
    rng, slots = random.Random(0), [3, 2, 1, 0, NONE] * 2
    tables, done = block_tables(runner, [len(PROMPT)] * len(slots)), [0] * len(slots)
    while left := [i for i, count in enumerate(done) if count < len(PROMPT)]:
        seqs = {}
        for i in rng.sample(left, rng.randint(1, len(left))):
            start, done[i] = done[i], done[i] + rng.choice([1, 1, 2, 7])
            chunk = PROMPT[start : done[i]]
            seqs[i] = ScheduledSeq(chunk, start, tables[i], GREEDY, adapter=slots[i])
        for i, logits in zip(seqs, logits_of(runner, list(seqs.values())), strict=True):
            assert done[i] < len(PROMPT) or np.array_equal(logits, wanted[i % 5])


def test_the_slots_are_in_the_memory_budget_and_otherwise_the_step_is_unchanged(base):
    plain, adapted = (runner_for(base, kernels="cpu", lora=room, **SMALL) for room in (None, ROOM))
    held = sum(each.a.nbytes + each.b.nbytes for _, each in adapted.model.adapters._layers)
    assert adapted.sizing.weight_bytes - plain.sizing.weight_bytes == held > 0
    without, used = (runner.model.ops.kernel_names() for runner in (plain, adapted))
    assert set(used) ^ set(without) == {"add_lora", "silu_and_mul", "gated_linear"}
    assert "torch" not in used.values()
    with pytest.raises(ValueError, match="adapter is in no slot"):
        logits_of(adapted, [ScheduledSeq([3], 0, [[0]], GREEDY, adapter=ROOM.slots)])
