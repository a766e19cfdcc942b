"""Runs single operations on given rows."""

from disagg_worker.core.sequence import ScheduledSeq
from disagg_worker.ops.batch import InputBatch


def on_rows(kernels, rows, operation, batch=None):
    """Feeds `rows` to `operation(x, batch)` through an embedding table."""
    table = kernels.pack(rows)
    batch = batch or InputBatch.from_seqs([ScheduledSeq(range(len(rows)), 0, [[0]])])
    run = kernels.compile(
        lambda batch: operation(kernels.embed(table, batch), batch),
        max_rows=len(batch.tokens),
        max_outputs=len(batch.tokens),
    )
    return run(batch).clone()


def product(kernels, x, weight):
    packed = kernels.pack(weight)
    return on_rows(kernels, x, lambda x, _: kernels.linear(x, packed))
