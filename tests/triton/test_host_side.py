"""What the Triton back end decides or refuses on the host."""

import math
import random
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from triton.runtime import JITFunction

from benchmarks.gpu_shapes import Unchecked
from disagg_api.errors import ConfigError
from disagg_worker.batch.input_batch import InputBatch
from disagg_worker.batch.step import Columns, StepShape
from disagg_worker.config import default_graph_sizes
from disagg_worker.core.sequence import SamplingParams, ScheduledSeq
from disagg_worker.core.topology import Shard, Topology
from disagg_worker.executor.cuda_graphs import CudaGraphs
from disagg_worker.ops.interface import ExpertWeights, KVCache
from disagg_worker.ops.noise import Noise
from disagg_worker.ops.quantized import QuantScheme
from disagg_worker.ops.table import Ops
from disagg_worker.ops.triton.attention import HeadShape
from disagg_worker.ops.triton.kernels import TritonKernels
from disagg_worker.ops.triton.multiply import multiply_kernel
from disagg_worker.ops.triton.split_kv import ITEM_FIELDS, SplitKVPlanner
from disagg_worker.ops.vendor.cublas import Cublas
from tests.gpu.harness import SETTINGS
from tests.support.paged import FP8

HOST = TritonKernels(torch.device("cpu"))
ONE_TOKEN = Ops(HOST).upload(InputBatch.from_seqs([ScheduledSeq([0], 0, [[0]])]))
NVFP4 = QuantScheme("e2m1", 16, FP8)
BLOCK_FP8 = QuantScheme("e4m3", 128, torch.float32, "fp8_group")


def planned(planner, query_lens, seq_lens, before=0):
    plan = torch.full((planner.words,), before, dtype=torch.int32)
    planner.write(plan.numpy(), np.array(query_lens, np.int64), np.array(seq_lens, np.int64))
    return planner.view(plan)


def test_every_token_is_in_one_tile_and_splits_fit_their_scratch_space():
    rng = random.Random(0)
    for _ in range(300):
        lengths = rng.choices([1, 1, 2, 5, 127, 128, 129, 400], k=rng.randint(1, 9))
        ends = [length + int(2 ** rng.uniform(0, 17)) for length in lengths]
        splits = rng.randint(2, 60), rng.randint(2, 9)
        planner = SplitKVPlanner(sum(lengths), len(lengths), rng.choice([1, 4]), *splits)
        plan, covered = planned(planner, lengths, ends), Counter()
        for kind, (work, merges) in (
            (plan.decode, plan.decode_work),
            (plan.prefill, plan.prefill_work),
        ):
            items = work.view(-1, ITEM_FIELDS).tolist()
            for index, (first, tokens, split, count) in enumerate(items):
                if tokens and split == 0:
                    covered.update(range(first, first + tokens))
                    tile = [[first, tokens, i, count] for i in range(count)]
                    assert items[index : index + count] == tile
                    assert (index in merges) == (count > 1)
                    assert count == 1 or index + count <= kind.split_items
        assert covered == Counter(range(sum(lengths)))


def test_a_long_request_among_short_ones_takes_nearly_all_the_splits():
    plan = planned(SplitKVPlanner(9, 9, 1, 49, 0), [1] * 9, [101] * 8 + [100_001])
    assert Counter(plan.decode_work[0][::ITEM_FIELDS].tolist())[8] == 48


def test_a_plan_leaves_nothing_of_the_last():
    used, fresh = (planned(SplitKVPlanner(600, 9, 1, 49, 8), [1], [3], old) for old in (7, 0))
    torch.testing.assert_close(used[2:], fresh[2:])


def test_a_prompt_does_not_fit_a_shape_for_decode():
    with pytest.raises(ValueError, match="more tokens than this shape allows"):
        planned(SplitKVPlanner(600, 9, 1, 49, 0), [2], [2])


@pytest.mark.parametrize(
    ("dtype", "head_dim", "error", "problem"),
    [
        (torch.bfloat16, 16, ConfigError, r"engine.kvCache.dtype: .* wrong results in bfloat16"),
        (torch.float32, 258, NotImplementedError, "head_dim of at most 256"),
    ],
)
def test_a_cache_that_the_kernels_cannot_serve_is_refused(dtype, head_dim, error, problem):
    cache = KVCache(torch.empty(1, 2, 1, 16, head_dim, dtype=dtype))
    with pytest.raises(error, match=problem):
        HOST.attention(torch.empty(1, head_dim), cache, ONE_TOKEN, scale=1.0)


def test_a_latent_that_is_too_wide_is_left_to_torch(caplog):
    ops, cache = Ops(HOST), KVCache(torch.ones(1, 1, 1, 16, 1088))
    out = ops.mla_attention(torch.ones(1, 1088), cache, ONE_TOKEN, scale=1.0, kv_lora_rank=1024)
    assert torch.equal(out, torch.ones(1, 1024))
    assert ops.kernel_names() == {"mla_attention": "torch"}
    assert "kv_lora_rank of at most 512" in caplog.text


def test_a_card_without_fp8_refuses_nvfp4_and_takes_int4():
    old, weight = TritonKernels(torch.device("cpu")), Noise(torch.float32).stored
    old.card = replace(old.card, has_fp8=False)
    with pytest.raises(ConfigError, match=r"compute capability 8\.9"):
        old.pack(weight(NVFP4, 4, 32))
    assert old.pack(weight(QuantScheme("int4", 32, torch.bfloat16), 4, 32)).columns == 32


@pytest.mark.parametrize(
    ("scheme", "shape", "major", "kernel"),
    [
        (QuantScheme(), (16, 128), 9, "triton"),
        (NVFP4, (5, 32), 10, "cublas"),
        (QuantScheme("e4m3", activations="fp8_token"), (16, 48), 10, "cublas"),
        (QuantScheme("e4m3", activations="fp8_token"), (24, 48), 10, "triton"),
        (QuantScheme("int8", activations="int8_token"), (16, 128), 9, "triton"),
        (BLOCK_FP8, (16, 128), 9, "cublas"),
        (BLOCK_FP8, (16, 192), 9, "triton"),
        (BLOCK_FP8, (16, 128), 10, "triton"),
    ],
)
def test_cublas_leaves_us_the_weights_that_it_cannot_take(scheme, shape, major, kernel):
    own = TritonKernels(torch.device("cpu"))
    own.card = replace(own.card, major=major)
    packed = Unchecked(own, Cublas(own)).pack(Noise(torch.float32).stored(scheme, *shape))
    assert packed.kernel.name == kernel


@pytest.mark.parametrize("scheme", [NVFP4, BLOCK_FP8], ids=str)
@pytest.mark.parametrize(
    ("width", "depth"), [(2560, 8192), (8192, 2048), (14336, 8192), (7168, 4096), (1024, 7168)]
)
def test_no_row_count_leaves_half_the_card_idle(scheme, width, depth, monkeypatch):
    """These are one rank's layers of Llama 3 70B and DeepSeek-V3, at TP 4."""
    programs = []

    def launch(kernel, *args, grid, **options):
        if kernel is multiply_kernel:
            programs.append(math.prod(grid))

    monkeypatch.setattr(JITFunction, "run", launch)
    own = TritonKernels(torch.device("meta"))
    own.card = replace(own.card, multiprocessors=148)
    few = Noise(own.dtype).stored(scheme, 1, depth)
    weight, counts = (
        own.pack(few[torch.zeros(width, dtype=torch.int64)]),
        (1, 17, 65, 129, 257, 513),
    )
    for rows in counts:
        own.linear(torch.empty(rows, depth, dtype=own.dtype, device="meta"), weight)
    assert len(programs) == len(counts)
    assert min(programs) >= 148 / 2


def test_a_gate_and_an_up_with_two_orders_of_columns_are_refused():
    noise, scheme = Noise(torch.float32), QuantScheme("int4", 16, torch.float16, reordered=True)
    with pytest.raises(ValueError, match="one order of columns"):
        HOST.pack_gated(noise.stored(scheme, 4, 32), noise.stored(scheme, 4, 32))


def test_experts_stay_packed_and_must_be_alike():
    weight = Noise(torch.float32).stored
    packed = HOST.pack_experts(range(3), lambda _: ExpertWeights(*[weight(NVFP4, 32, 32)] * 3))
    assert packed.gate_up.data.codes.nbytes == 3 * 2 * 32 * 32 // 2
    forms = [NVFP4, QuantScheme()]
    with pytest.raises(ValueError, match="one shape and format"):
        HOST.pack_experts(range(2), lambda e: ExpertWeights(*[weight(forms[e], 32, 32)] * 3))


def graphs_of_each_rank(ranks, largest, **changes):
    topology = Topology(ranks, expert=ranks, attention_data=True)
    shards = (Shard(topology, rank) for rank in range(ranks))
    return [CudaGraphs(largest, replace(SETTINGS, shard=shard, **changes)) for shard in shards]


def test_every_rank_picks_the_same_graph_and_sizes_and_can_plan_its_attention():
    rng, replayed = random.Random(0), set()
    largest = StepShape(54, 9, 27, 54, 9, decode_query_len=4, prefill=True)
    ranks = graphs_of_each_rank(3, largest, graph_sizes=(2, 8), prefill_graph_tokens=(16,))
    for _ in range(200):
        longest, seqs = rng.choice([1, 3, 4, 6]), []
        for dp_rank in sorted(rng.choices(range(3), k=rng.randint(1, 9))):
            tokens = [0] * rng.randint(1, longest)
            drafts = rng.randrange(min(len(tokens), 3))
            seqs.append(
                ScheduledSeq(tokens, 9, [[0]], SamplingParams(), dp_rank=dp_rank, drafts=drafts)
            )
        shapes = [rank.shape_for(Columns.of(seqs)) for rank in ranks]
        assert len({(shape.tokens, shape.outputs, shape.captured) for shape in shapes}) == 1
        for dp_rank, shape in enumerate(shapes):
            assert not shape.captured or shape == shapes[0] in ranks[0].shapes(is_draft=False)
            lengths = [len(seq.tokens) for seq in seqs if seq.dp_rank == dp_rank]
            assert sum(lengths) <= shape.local_tokens
            assert len(lengths) <= shape.local_seqs
            planned(HOST.attention_planner(shape.attention), lengths, [9 + n for n in lengths])
        replayed.add((shape.decode_query_len, shape.prefill) if shape.captured else None)
    assert replayed == {None, (1, False), (4, False), (4, True)}


def test_a_graph_under_data_parallel_attention_is_sized_by_the_busiest_rank():
    largest = StepShape(2048, 256, 256, 2048, 256, prefill=True)
    graphs, *_ = graphs_of_each_rank(8, largest, graph_sizes=default_graph_sizes(256))

    def sizes(dp_ranks):
        seqs = [ScheduledSeq([0], 9, [[0]], SamplingParams(), dp_rank=n) for n in sorted(dp_ranks)]
        shape = graphs.shape_for(Columns.of(seqs))
        return shape.captured and (shape.tokens, shape.local_tokens)

    assert sizes([*range(8)] * 32) == (256, 32)
    assert sizes([*range(8)] * 8) == (64, 8)
    assert sizes([3] * 200) == (256, 256)


@pytest.mark.parametrize(("tokens", "splits"), [(4, 37), (1, 148)])
def test_a_long_mla_context_is_split_into_one_wave_of_programs(tokens, splits):
    deepseek_at_tp_4 = HeadShape(32, 1, 512, is_latent=True, element_bytes=2, cached_bytes=1)
    b200 = replace(HOST.card, multiprocessors=148)
    assert deepseek_at_tp_4.splits(tokens, b200, decode=True) == splits


def test_the_interpreter_is_not_trusted_with_bfloat16_weights():
    with pytest.raises(ConfigError, match=r"model.dtype: .* wrong results in bfloat16"):
        HOST.pack(torch.empty(2, 2, dtype=torch.bfloat16))


def test_triton_without_a_gpu_says_what_to_do(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(ConfigError, match="needs an NVIDIA GPU"):
        TritonKernels()
