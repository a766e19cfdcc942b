"""Runs single operations on given rows."""

from disagg_worker.batch.input_batch import InputBatch
from disagg_worker.core.sequence import ScheduledSeq
from disagg_worker.ops.table import Ops


def compile_on(kernels, forward, max_tokens):
    """`kernels` is a back end, whose kernels then run unchecked, or an `Ops`."""
    return (kernels if isinstance(kernels, Ops) else Ops(kernels)).compile(forward, max_tokens)


def on_rows(kernels, rows, operation, batch=None):
    """Feeds `rows` to `operation(x, batch)` through an embedding table."""
    table = kernels.pack(rows)
    batch = batch or InputBatch.from_seqs([ScheduledSeq(range(len(rows)), 0, [[0]])])
    run = compile_on(
        kernels,
        lambda batch: operation(kernels.embed(table, batch), batch),
        max_tokens=len(batch.input_ids),
    )
    return run(batch).clone()


def product(kernels, x, weight):
    packed = kernels.pack(weight)
    return on_rows(kernels, x, lambda x, _: kernels.linear(x, packed))
