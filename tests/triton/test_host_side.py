"""What the Triton back end decides or refuses on the host."""

import random
from collections import Counter
from dataclasses import replace

import pytest
import torch

from disagg_api.errors import ConfigError
from disagg_worker.core.sequence import SamplingParams, ScheduledSeq
from disagg_worker.executor.cuda_graphs import Shapes
from disagg_worker.executor.interface import ForwardMode
from disagg_worker.ops.interface import ExpertWeights, KVCache
from disagg_worker.ops.quantized import QuantScheme, round_to_int8
from disagg_worker.ops.torch import ReferenceKernels
from disagg_worker.ops.triton import TritonKernels
from disagg_worker.ops.triton.batch import BatchCapacity, BatchWriter, DeviceBatch
from disagg_worker.ops.triton.self_check import errors
from disagg_worker.ops.triton.trials import Trials
from disagg_worker.ops.triton.variants import Heads, Variants
from tests.support.paged import FP8

HOST = TritonKernels(torch.device("cpu"))
ROOMY = BatchCapacity(
    rows=600,
    own_rows=600,
    outputs=20,
    sequences=9,
    groups=1,
    list_entries=20,
    decode_rows=1,
    decode_shares=49,
    prefill_shares=8,
)
NVFP4 = QuantScheme("e2m1", 16, FP8)


def random_step(rng):
    seqs = [
        ScheduledSeq(
            [0] * rng.choice([1, 1, 2, 5, 127, 128, 129, 400]), int(2 ** rng.uniform(0, 17)), [[0]]
        )
        for _ in range(rng.randint(1, 9))
    ]
    shares = {"decode_shares": rng.randint(2, 60), "prefill_shares": rng.randint(2, 9)}
    return seqs, replace(HOST.fitted(seqs), decode_rows=rng.choice([1, 4]), **shares)


def test_every_row_is_in_one_run_and_split_pieces_fit_their_scratch_space():
    rng = random.Random(0)
    for _ in range(300):
        seqs, capacity = random_step(rng)
        batch, allocated_tokens = HOST.upload(capacity, seqs), Counter()
        for division, pieces, merges in (
            (capacity.decode, batch.decode_pieces.tolist(), batch.decode_merges.tolist()),
            (capacity.prefill, batch.prefill_pieces.tolist(), batch.prefill_merges.tolist()),
        ):
            for index, (first_row, rows, piece, count) in enumerate(pieces):
                if rows and piece == 0:
                    allocated_tokens.update(range(first_row, first_row + rows))
                    run = [[first_row, rows, i, count] for i in range(count)]
                    assert pieces[index : index + count] == run
                    assert (index in merges) == (count > 1)
                    assert count == 1 or index + count <= division.split_pieces
        assert allocated_tokens == Counter(range(capacity.rows))


def test_a_long_request_among_short_ones_takes_nearly_all_the_pieces():
    seqs = [ScheduledSeq([0], 100, [[0]])] * 8 + [ScheduledSeq([0], 100_000, [[0]])]
    pieces = HOST.upload(ROOMY, seqs).decode_pieces
    assert Counter(pieces[:, 0].tolist())[8] == ROOMY.decode_shares


def test_a_step_leaves_nothing_of_the_last_in_the_bytes_that_are_copied():
    used, fresh = (torch.zeros(ROOMY.buffer_bytes, dtype=torch.uint8) for _ in range(2))
    writer, small = BatchWriter(ROOMY, used), [ScheduledSeq([4], 2, [[7]])]
    writer.write(
        [ScheduledSeq([1] * 300, 9000, [[1, 2]], banned_tokens=[3]), ScheduledSeq([2], 9000, [[5]])]
    )
    size = writer.write(small)
    assert size == BatchWriter(ROOMY, fresh).write(small) == ROOMY.buffer_bytes - 19 * 4
    assert torch.equal(used[:size], fresh[:size])


@pytest.mark.parametrize(
    ("seqs", "capacity", "problem"),
    [
        ([ScheduledSeq([0], 0, [[0]])] * 10, ROOMY, "10 sequences"),
        ([ScheduledSeq([0] * 601, 0, [[0]])], ROOMY, "601 rows"),
        ([ScheduledSeq([0] * 21, 0, [[0]], scored=True)], ROOMY, "21 outputs"),
        (
            [ScheduledSeq([0] * 3, 0, [[0]])],
            replace(ROOMY, own_rows=2),
            "3 rows of this rank's own",
        ),
        (
            [ScheduledSeq([0, 0], 0, [[0]])],
            replace(ROOMY, prefill_shares=0),
            "2 rows in one sequence",
        ),
        ([ScheduledSeq([0], 0, [[0]], banned_tokens=range(20))], ROOMY, "21 block table entries"),
    ],
)
def test_a_step_that_does_not_fit_is_refused(seqs, capacity, problem):
    with pytest.raises(ValueError, match=problem):
        HOST.upload(capacity, seqs)


def test_buffers_that_are_too_small_are_refused():
    buffer = torch.empty(ROOMY.buffer_bytes, dtype=torch.uint8)
    with pytest.raises(ValueError, match="buffer"):
        BatchWriter(ROOMY, buffer[:-1])
    with pytest.raises(ValueError, match="sampled"):
        DeviceBatch.over(ROOMY, buffer, torch.empty(8, dtype=torch.int32))


@pytest.mark.parametrize(
    ("dtype", "head_dim", "problem"),
    [
        (torch.bfloat16, 16, r"engine.kvCache.dtype: .* wrong results in bfloat16"),
        (torch.float32, 258, "head_dim of at most 256"),
    ],
)
def test_a_cache_that_the_kernels_cannot_serve_is_refused(dtype, head_dim, problem):
    cache, batch = torch.empty(1, 2, 1, 16, head_dim, dtype=dtype), HOST.upload(ROOMY, [])
    with pytest.raises(ConfigError, match=problem):
        HOST.attention(torch.empty(ROOMY.rows, head_dim), KVCache(cache), batch, scale=1.0)


def test_a_latent_that_is_too_wide_is_refused():
    cache, batch = KVCache(torch.empty(1, 1, 1, 16, 1088)), HOST.upload(ROOMY, [])
    with pytest.raises(ConfigError, match="kv_lora_rank of at most 512"):
        HOST.mla_attention(torch.empty(ROOMY.rows, 1088), cache, batch, scale=1.0, latent=1024)


def test_a_card_without_fp8_refuses_nvfp4_and_takes_int4():
    old, weight = TritonKernels(torch.device("cpu")), Trials(HOST, torch.float32).weight
    old.card = replace(old.card, has_fp8=False)
    with pytest.raises(ConfigError, match=r"compute capability 8\.9"):
        old.pack(weight(NVFP4, 4, 32))
    assert old.pack(weight(QuantScheme("int4", 32, torch.bfloat16), 4, 32)).columns == 32


def test_int8_is_refused_and_never_read_as_int4():
    with pytest.raises(ValueError, match="no int8"):
        HOST.pack(round_to_int8(torch.ones(4, 32), range(32)))


def test_experts_stay_packed_and_must_be_alike():
    weight = Trials(HOST, torch.float32).weight
    packed = HOST.pack_experts(range(3), lambda _: ExpertWeights(*[weight(NVFP4, 32, 32)] * 3))
    assert packed.gate_up.data.codes.nbytes == 3 * 2 * 32 * 32 // 2
    forms = [NVFP4, QuantScheme()]
    with pytest.raises(ValueError, match="one shape and format"):
        HOST.pack_experts(range(2), lambda e: ExpertWeights(*[weight(forms[e], 32, 32)] * 3))


def test_every_rank_picks_the_same_graph_and_sizes_and_can_write_its_batch():
    rng, replayed = random.Random(0), Counter()
    largest = replace(ROOMY, rows=54, own_rows=54, outputs=27, decode_rows=4)
    ranks = [Shapes(largest, 2, (2, 8), dp_rank) for dp_rank in range(3)]
    for _ in range(100):
        program, longest = rng.choice(list(ForwardMode)), rng.choice([1, 3, 4, 6])
        seqs = []
        for dp_rank in sorted(rng.choices(range(3), k=rng.randint(1, 9))):
            rows = rng.randint(1, longest)
            drafts = rng.randrange(min(rows, 3)) if program is ForwardMode.TARGET else 0
            seqs.append(
                ScheduledSeq([0] * rows, 9, [[0]], SamplingParams(), dp_rank=dp_rank, drafts=drafts)
            )
        (graph,) = {rank.graph_for(program, seqs) for rank in ranks}
        assert graph is None or graph in ranks[0].graphs(program)
        capacities = [graph or rank.exactly(seqs) for rank in ranks]
        assert len({(each.rows, each.outputs) for each in capacities}) == 1
        for dp_rank, capacity in enumerate(capacities):
            assert capacity.buffer_bytes <= largest.buffer_bytes
            HOST.upload(capacity, seqs, dp_rank=dp_rank)
        replayed[graph and graph.rows // graph.sequences] += 1
    assert set(replayed) == {None, 1, 3, 4}


def test_the_interpreter_is_not_trusted_with_bfloat16_weights():
    with pytest.raises(ConfigError, match=r"model.dtype: .* wrong results in bfloat16"):
        HOST.pack(torch.empty(2, 2, dtype=torch.bfloat16))


def test_triton_without_a_gpu_says_what_to_do(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(ConfigError, match="needs an NVIDIA GPU"):
        TritonKernels()


class Rounding:
    """The reference, with every activation rounded to bfloat16 as on a GPU."""

    def __getattr__(self, name):
        member = getattr(ReferenceKernels(), name)

        def rounded(*args, **options):
            result = member(*args, **options)
            return result.bfloat16().float() if isinstance(result, torch.Tensor) else result

        return rounded if callable(member) else member


@pytest.mark.parametrize("kv_dtype", [torch.bfloat16, FP8])
def test_honest_rounding_stays_well_inside_the_self_check(kv_dtype):
    shapes = [(32, 8, 128, None), (9, 3, 64, None), (8, 4, 256, None), (16, 1, 576, 512)]
    heads = {Heads(*sizes, 16, kv_dtype, latent) for *sizes, latent in shapes}
    forms = {QuantScheme(), NVFP4, QuantScheme("e4m3")}
    for name, error, limit in errors(Rounding(), torch.bfloat16, Variants(heads, forms, forms)):
        assert 0 < error < limit / 2, name
