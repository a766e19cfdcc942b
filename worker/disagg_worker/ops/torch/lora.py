"""The term that LoRA adds to a linear layer, and the activation of a gated MLP that has one."""

import torch
from torch import Tensor

from disagg_worker.batch.input_batch import InputBatch
from disagg_worker.core.sequence import NONE
from disagg_worker.ops.interface import TokenSet
from disagg_worker.ops.lora import LoraWeights
from disagg_worker.ops.torch.linear import swiglu


def add_lora(
    x: Tensor, out: Tensor, weights: LoraWeights, batch: InputBatch, rows: TokenSet
) -> Tensor:
    """Adds `scale * x @ a.T @ b.T` of each row's adapter to `out`, which it may overwrite."""
    if (slots := adapters_of(batch, rows)) is None:
        return out
    for slot in set(slots.tolist()) - {NONE}:
        own, terms = slots == slot, []
        for part, rank in enumerate(weights.ranks[slot].tolist()):
            a, b = weights.part(slot, part, rank)
            terms.append(x[own].double() @ a.double().T * weights.scales[slot, part] @ b.double())
        out[own] = (out[own] + torch.cat(terms, dim=1)).to(out.dtype)
    return out


def silu_and_mul(gate_up: Tensor, limit: float | None) -> Tensor:
    """SwiGLU of rows of [gate | up], as in `gated_linear`."""
    gate, up = gate_up.double().chunk(2, dim=1)
    return swiglu(gate, up, limit).to(gate_up.dtype)


def adapters_of(batch: InputBatch, rows: TokenSet) -> Tensor | None:
    """Each row's adapter slot, or NONE."""
    if rows == TokenSet.ALL or batch.adapters is None:
        return batch.adapters
    return batch.local_adapters if rows == TokenSet.LOCAL else batch.output_adapters
