"""RMSNorm, and the operations that only add or move activations."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from disagg_worker.batch.input_batch import InputBatch
from disagg_worker.ops.interface import Norm


def rms_norm(x: Tensor, norm: Norm) -> Tensor:
    return normalize(x.double(), norm).to(x.dtype)


def add_rms_norm(residual: Tensor, x: Tensor, norm: Norm) -> Tensor:
    """Adds `x` to the residual in place, and returns the normalized sum."""
    return rms_norm(residual.add_(x), norm)


def qk_squares(qkv: Tensor, query_width: int, key_width: int) -> Tensor:
    """The float32 [token, 2] mean squares of the queries and keys in [queries | keys | values]."""
    parts = qkv.double().tensor_split([query_width, query_width + key_width], dim=1)
    return torch.stack([part.square().mean(1) for part in parts[:2]], dim=1).float()


def qk_norm(qkv: Tensor, squares: Tensor, query_norm: Norm, key_norm: Norm, ranks: int) -> Tensor:
    """RMSNorm over all ranks' queries, and another over their keys. Values pass through.

    `squares` is the sum of those ranks' `qk_squares`, and the norms' weights are this rank's."""
    widths = len(query_norm.weight), len(key_norm.weight)
    *parts, values = qkv.double().tensor_split([widths[0], sum(widths)], dim=1)
    normed = (
        x * torch.rsqrt(total[:, None] / ranks + norm.epsilon) * norm.weight
        for x, total, norm in zip(parts, squares.double().T, (query_norm, key_norm), strict=True)
    )
    return torch.cat([*normed, values], dim=1).to(qkv.dtype)


def add(x: Tensor, y: Tensor) -> Tensor:
    return x + y


def concat(parts: Sequence[Tensor]) -> Tensor:
    """Copies them side by side, even a single part."""
    return torch.cat(list(parts), dim=1)


def columns(x: Tensor, start: int, end: int) -> Tensor:
    """A kernel may return a view, so neither may be overwritten while the other is needed."""
    return x[:, start:end].clone(memory_format=torch.contiguous_format)


def select_outputs(x: Tensor, batch: InputBatch) -> Tensor:
    return _take(x, batch.logits_indices)


def local_tokens(x: Tensor, batch: InputBatch) -> Tensor:
    return _take(x, batch.local_to_token)


def all_tokens(x: Tensor, batch: InputBatch) -> Tensor:
    """Puts the local tokens back among all, with zeros for the others."""
    return _take(x, batch.token_to_local)


def store_hidden(x: Tensor, states: Tensor) -> None:
    """Keeps all tokens' hidden states for a draft head's next pass."""
    states[: len(x)].copy_(x)


def load_hidden(states: Tensor, batch: InputBatch) -> Tensor:
    return _take(states, batch.hidden_indices)


def normalize(x: Tensor, norm: Norm | None) -> Tensor:
    if norm is None:
        return x
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + norm.epsilon) * norm.weight


def _take(x: Tensor, rows: Tensor) -> Tensor:
    """NONE gives a row of zeros."""
    return pad(x, (0, 0, 0, 1))[rows]
