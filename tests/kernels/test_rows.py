"""Moving rows between kinds, passes and ranks."""

import pytest
import torch

from disagg_worker.batch.input_batch import InputBatch
from disagg_worker.core.sequence import SamplingParams, ScheduledSeq
from disagg_worker.ops.interface import TokenSet
from tests.kernels.harness import on_rows
from tests.kernels.probes import SparseProbe

X = torch.arange(1.0, 31).view(6, 5)
SEQS = [
    ScheduledSeq([0], 0, [[0]], dp_rank=0),
    ScheduledSeq([1, 2, 3], 0, [[0]], SamplingParams(), dp_rank=2, drafts=1),
    ScheduledSeq([4, 5], 0, [[0]], dp_rank=3),
]
LOCAL = {0: [0], 1: [], 2: [1, 2, 3], 3: [4, 5]}


def test_an_embedding_has_zeros_for_the_tokens_of_other_ranks(kernels):
    table = kernels.pack(X[:3].bfloat16()[:, :4])
    actual = on_rows(kernels, X, lambda _, batch: kernels.embed(table, batch, first=2))
    assert torch.equal(actual, torch.cat([torch.zeros(2, 4), X[:3, :4], torch.zeros(1, 4)]))


@pytest.mark.parametrize("dp_rank", LOCAL)
def test_own_rows_go_back_to_their_places_among_zeros(kernels, dp_rank):
    batch = InputBatch.from_seqs(SEQS, dp_rank)
    assert torch.equal(on_rows(kernels, X, kernels.local_tokens, batch), X[LOCAL[dp_rank]])
    expected = torch.zeros_like(X)
    expected[LOCAL[dp_rank]] = X[LOCAL[dp_rank]]
    actual = on_rows(
        kernels, X, lambda x, b: kernels.all_tokens(kernels.local_tokens(x, b), b), batch
    )
    assert torch.equal(actual, expected)


@pytest.mark.parametrize("dp_rank", [1, 2])
def test_a_rank_attends_for_its_own_rows_alone_even_if_it_has_none(kernels, dp_rank):
    probe = SparseProbe(torch.float32, torch.float32, layers=1)
    pool = probe.empty_pool()
    logits = probe.compile(kernels, pool)(InputBatch.from_seqs(SEQS, dp_rank))
    assert logits.isfinite().all()
    assert pool.isfinite().sum() == len(LOCAL[dp_rank]) * probe.head_dim


def test_kept_rows_are_recalled_by_another_program(kernels):
    features = torch.zeros(6, 7)

    def keep(x, _):
        kernels.store_hidden(
            kernels.concat([kernels.columns(x, 3, 5), kernels.add(x, x)]), features
        )
        return x

    on_rows(kernels, X, keep)
    batch = InputBatch.from_seqs([ScheduledSeq([0] * 2, 0, [], hidden_from=row) for row in (4, 1)])
    actual = on_rows(kernels, X, lambda _, batch: kernels.load_hidden(features, batch), batch)
    assert torch.equal(actual, torch.cat([X[:, 3:], 2 * X], 1)[[4, 5, 1, 2]])


def test_a_call_gets_the_rows_of_each_kind_even_if_there_are_none(kernels):
    seen = []

    def look(*tensors):
        seen.append([tuple(tensor.shape) for tensor in tensors])

    def forward(x, batch):
        kernels.call(look, [kernels.local_tokens(x, batch), x], batch, width=0)
        kernels.call(look, [], batch, width=3, rows=TokenSet.OUTPUTS)
        negated = kernels.call(lambda x, out: torch.neg(x, out=out), [x], batch, width=5)
        return kernels.select_outputs(negated, batch)

    assert torch.equal(on_rows(kernels, X, forward, InputBatch.from_seqs(SEQS, 1)), -X[2:4])
    assert seen == [[(0, 5), (6, 5), (0, 0)], [(2, 3)]]


@pytest.mark.parametrize("error", [ConnectionError("a rank is gone"), KeyboardInterrupt()])
def test_what_a_call_raises_ends_the_pass_and_the_next_one_runs(kernels, error):
    table, errors, finished = kernels.pack(X), [error], []

    def exchange(x, out):
        if errors:
            raise errors.pop()
        out.copy_(x)

    def forward(batch):
        x = kernels.call(exchange, [kernels.embed(table, batch)], batch, width=5)
        kernels.call(lambda *_: finished.append(True), [x], batch, width=0)
        return x

    run, batch = kernels.compile(forward, max_tokens=6, max_outputs=2), InputBatch.from_seqs(SEQS)
    with pytest.raises(type(error)) as raised:
        run(batch)
    assert raised.value is error
    assert not finished
    assert torch.equal(run(batch), X)
