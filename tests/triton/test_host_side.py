"""What the Triton back end decides or refuses on the host."""

import random
from collections import Counter
from dataclasses import replace

import pytest
import torch

from disagg_api.errors import ConfigError
from disagg_worker.core.plan import Chunk
from disagg_worker.kernels import select_kernels
from disagg_worker.kernels.interface import Batch, KvScales
from disagg_worker.kernels.reference import ReferenceKernels
from disagg_worker.kernels.self_check import Probe
from disagg_worker.kernels.triton import TritonKernels
from disagg_worker.kernels.triton.batch import BatchWriter, Capacity, DeviceBatch
from disagg_worker.kernels.triton.self_check import lengthened
from tests.support.paged import FP8

HOST = TritonKernels(torch.device("cpu"))
ROOMY = Capacity(
    rows=600, sequences=9, list_entries=20, decode_rows=1, decode_shares=49, prefill_shares=8
)


def random_step(rng):
    chunks = [
        Chunk([0] * rng.choice([1, 1, 2, 5, 127, 128, 129, 400]), int(2 ** rng.uniform(0, 17)), [0])
        for _ in range(rng.randint(1, 9))
    ]
    shares = {"decode_shares": rng.randint(2, 60), "prefill_shares": rng.randint(2, 9)}
    return chunks, replace(HOST.fitted(chunks), decode_rows=rng.choice([1, 4]), **shares)


def test_every_row_is_in_one_run_and_split_pieces_fit_their_scratch_space():
    rng = random.Random(0)
    for _ in range(300):
        chunks, capacity = random_step(rng)
        batch, covered = HOST.upload(capacity, chunks), Counter()
        for division, pieces, merges in (
            (capacity.decode, batch.decode_pieces.tolist(), batch.decode_merges.tolist()),
            (capacity.prefill, batch.prefill_pieces.tolist(), batch.prefill_merges.tolist()),
        ):
            for index, (first_row, rows, table, piece, count) in enumerate(pieces):
                if rows and piece == 0:
                    covered.update(range(first_row, first_row + rows))
                    run = [[first_row, rows, table, i, count] for i in range(count)]
                    assert pieces[index : index + count] == run
                    assert (index in merges) == (count > 1)
                    assert count == 1 or index + count <= division.split_pieces
        assert covered == Counter(range(capacity.rows))


def test_a_long_request_among_short_ones_takes_nearly_all_the_pieces():
    chunks = [Chunk([0], 100, [0])] * 8 + [Chunk([0], 100_000, [0])]
    pieces = HOST.upload(ROOMY, chunks).decode_pieces
    assert Counter(pieces[:, 0].tolist())[8] == ROOMY.decode_shares


def test_a_step_leaves_nothing_of_the_last_in_the_bytes_that_are_copied():
    used, fresh = (torch.zeros(ROOMY.buffer_bytes, dtype=torch.uint8) for _ in range(2))
    writer, small = BatchWriter(ROOMY, used), [Chunk([4], 2, [7])]
    writer.write([Chunk([1] * 300, 9000, [1, 2], banned_tokens=[3]), Chunk([2], 9000, [5])])
    size = writer.write(small)
    assert size == BatchWriter(ROOMY, fresh).write(small) == ROOMY.buffer_bytes - 19 * 4
    assert torch.equal(used[:size], fresh[:size])


@pytest.mark.parametrize(
    ("chunks", "capacity", "problem"),
    [
        ([Chunk([0], 0, [0])] * 10, ROOMY, "10 sequences"),
        ([Chunk([0] * 601, 0, [0])], ROOMY, "601 rows"),
        ([Chunk([0, 0], 0, [0])], replace(ROOMY, prefill_shares=0), "2 rows in one sequence"),
        ([Chunk([0], 0, [0], banned_tokens=range(20))], ROOMY, "21 block table entries"),
    ],
)
def test_a_step_that_does_not_fit_is_refused(chunks, capacity, problem):
    with pytest.raises(ValueError, match=problem):
        HOST.upload(capacity, chunks)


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
        HOST.attention(torch.empty(ROOMY.rows, head_dim), cache, batch, scale=1.0)


def test_the_interpreter_is_not_trusted_with_bfloat16_weights():
    with pytest.raises(ConfigError, match=r"model.dtype: .* wrong results in bfloat16"):
        HOST.pack(torch.empty(2, 2, dtype=torch.bfloat16))


def test_triton_without_a_gpu_says_what_to_do(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(ConfigError, match="needs an NVIDIA GPU"):
        TritonKernels()


def test_the_cpu_kernels_refuse_by_name_what_they_lack():
    cpu = select_kernels("cpu", 1)
    with pytest.raises(ConfigError, match="sliding-window"):
        Probe(torch.float32, torch.float32, window=8).error(cpu)
    with pytest.raises(ConfigError, match="FP8"):
        Probe(torch.float32, FP8).error(cpu)
    with pytest.raises(ConfigError, match="scales"):
        cpu.attention(None, None, None, scale=1.0, scales=KvScales(2, 2))


def test_the_reference_window_holds_that_many_tokens_and_its_scales_multiply():
    """With equal keys, a row's result is the mean of the values that it sees."""
    cache = torch.zeros(1, 2, 1, 8, 2)
    cache[0, 1, 0] = torch.arange(8.0)[:, None]
    batch, scales = Batch.from_chunks([Chunk([0] * 5, 1, [0])]), KvScales(value=2)
    out = ReferenceKernels().attention(
        torch.ones(5, 2), cache, batch, scale=1, window=3, scales=scales
    )
    assert out[:, 0].tolist() == [1, 2, 4, 6, 8]


class Rounding:
    """The reference, with every activation rounded to bfloat16 as on a GPU."""

    def __getattr__(self, name):
        member = getattr(ReferenceKernels(), name)

        def rounded(*args, **options):
            result = member(*args, **options)
            return result.bfloat16().float() if isinstance(result, torch.Tensor) else result

        return rounded if callable(member) else member


@pytest.mark.parametrize("kv_dtype", [torch.bfloat16, FP8])
@pytest.mark.parametrize("shape", [(6, 2, 44), (32, 8, 128), (64, 8, 128), (9, 3, 64), (8, 4, 256)])
def test_honest_rounding_stays_well_inside_the_self_check(kv_dtype, shape):
    sizes = dict(zip(("heads", "kv_heads", "head_dim"), shape, strict=True))
    probe = lengthened(Probe(torch.bfloat16, kv_dtype, **sizes))
    assert 0 < probe.error(Rounding()) < probe.tolerance / 2
