"""Adds an operation that has only a torch implementation, and has every model use it."""

import torch

from disagg_worker.layers.embedding import Embedding
from disagg_worker.ops.table import Op, Ops


def add_waves(x, batch, *, gain):
    features = torch.arange(x.shape[1], device=x.device)
    return x + gain * torch.sin(batch.positions[:, None] * features).to(x.dtype)


def use_new_op(monkeypatch):
    embed = Embedding.__call__
    monkeypatch.setattr(Ops, "add_waves", Op(add_waves), raising=False)
    monkeypatch.setattr(
        Embedding,
        "__call__",
        lambda self, ctx: ctx.ops.add_waves(embed(self, ctx), ctx.batch, gain=2),
    )
