"""The torch versions, and what they derive from a batch, are right on a GPU's padded batches."""

import pytest
import torch
from torch import float32
from torch.nn.functional import pad

from disagg_worker.batch.input_batch import InputBatch
from disagg_worker.core.sequence import NONE, SamplingParams, ScheduledSeq
from disagg_worker.ops.backend import Backend
from disagg_worker.ops.quantized import QuantScheme
from disagg_worker.ops.table import Op, Ops
from disagg_worker.ops.torch import sampling
from disagg_worker.sampling import gumbel
from tests.kernels.probes import SparseProbe
from tests.support.kernel_checks import cache_checks, other_checks, weight_checks
from tests.support.paged import only_padding, padded, sampling_tensors

SEQS = [
    ScheduledSeq([1, 2], 0, [[9], [8]], dp_rank=0),
    ScheduledSeq([3, 4, 5], 3, [[5, 2], [7, 1]], SamplingParams(), dp_rank=2),
    ScheduledSeq([6], 1, [[4], [3]], SamplingParams(), dp_rank=2),
    ScheduledSeq([7], 0, [[6], [6]], dp_rank=3),
]


class Padding(Backend):
    """Pads each batch, and gives the padded tokens' activations NaN."""

    def compile(self, forward, **_):
        def run(batch):
            out = forward(padded(batch))
            by_token = len(out) == len(batch.input_ids) + 3
            return out[: len(batch.input_ids if by_token else batch.logits_indices)]

        return run

    def call(self, function, inputs, batch, **options):
        out = super().call(lambda *each: each[-1].fill_(torch.nan), inputs, batch, **options)
        function(*(x[:-3] for x in (*inputs, out)))
        return out


def test_every_operation_gives_the_same_rows_and_caches_on_a_padded_batch():
    ops = Ops(Padding())
    for name, check in (
        *weight_checks(float32, QuantScheme()),
        *cache_checks(float32),
        *other_checks(),
    ):
        assert check.compare(ops, Ops(Backend())) is None, name
    assert set(ops.kernel_names()) == {k for k, v in vars(Ops).items() if isinstance(v, Op)}


@pytest.mark.parametrize("dp_rank", range(4))
def test_padding_changes_no_logit_and_no_block_under_data_parallel_attention(dp_rank):
    probe = SparseProbe(float32, float32, layers=1, block_tokens=4, max_tokens=40)
    batch, pools = InputBatch.from_seqs(SEQS, dp_rank), [probe.empty_pool().fill_(1) for _ in "ab"]
    expected = probe.compile(Ops(Backend()), pools[0])(batch)
    actual = probe.compile(Ops(Backend()), pools[1])(padded(batch))
    torch.testing.assert_close(actual[:-1], expected)
    torch.testing.assert_close(*pools)


def test_a_batch_of_padding_writes_nothing():
    probe = SparseProbe(float32, float32, layers=1)
    pool = probe.empty_pool()
    probe.compile(Ops(Backend()), pool)(only_padding(4))
    assert pool.isnan().all()


@pytest.mark.parametrize("padding", [0, 3])
@pytest.mark.parametrize(
    ("dp_rank", "tokens", "seq_lens", "slots"),
    [
        (0, [0, 1], [2], ([36, 37], [32, 33])),
        (1, [], [], ([], [])),
        (2, [2, 3, 4, 5], [6, 2], ([23, 8, 9, 17], [31, 4, 5, 13])),
    ],
)
def test_what_a_batch_derives(padding, dp_rank, tokens, seq_lens, slots):
    batch, nothing = InputBatch.from_seqs(SEQS, dp_rank), [NONE] * padding
    batch = padded(batch, padding) if padding else batch
    assert batch.seq_lens.tolist() == seq_lens + [0] * bool(padding)
    assert batch.local_to_token.tolist() == tokens + nothing
    local = [tokens.index(token) if token in tokens else NONE for token in range(7)]
    assert batch.token_to_local.tolist() == local + nothing
    for group, expected in enumerate(slots):
        assert batch.slot_mapping(group, 4).tolist() == expected + nothing
        offsets = batch.table_offsets[group]
        firsts = [s.tables[group][0] for s in SEQS if s.dp_rank == dp_rank for _ in s.tokens]
        assert batch.block_tables.flatten()[offsets[: len(tokens)]].tolist() == firsts
        assert (offsets.dtype, offsets[len(tokens) :].tolist()) == (torch.int32, nothing)


@pytest.mark.parametrize("vocab", [1, 255, 257, 3000])
@pytest.mark.parametrize("temperature", [0, 0.3, 1, 2])
def test_torch_samples_the_tokens_of_the_host(vocab, temperature):
    samplings = [
        SamplingParams(temperature, top_p, top_k, seed, choice=top_k % 3)
        for top_p in (1, 0.9, 0.3, 1e-9)
        for top_k in (0, 1, 20, 2**40)
        for seed in (0, 7, -1, 2**63)
    ]
    logits = 2 * torch.randn(len(samplings), vocab, generator=torch.Generator().manual_seed(0))
    logits[::2] = logits[::2].round()  # Ties.
    logits[::3, 1::2] = -torch.inf
    params = sampling_tensors(samplings, range(len(samplings)))
    expected = [gumbel.pick(logits[i].numpy(), each, i) for i, each in enumerate(samplings)]
    assert sampling.sample(logits, params).tolist() == expected


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_row_that_is_broken_all_masked_or_padding_gets_no_token(temperature):
    logits = pad(torch.zeros(5, 1), (2, 0), value=-torch.inf)
    logits[0, 0], logits[1, 1], logits[2, 2] = torch.nan, torch.inf, -torch.inf
    params = sampling_tensors([SamplingParams(temperature)] * 5, [1, 1, 1, NONE, 1])
    assert sampling.sample(logits, params).tolist() == [NONE] * 4 + [2]
