"""What a model asks of the kernels, which the back end notes so that just that is checked."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from disagg_worker.ops.quantized import QuantScheme


class Heads(NamedTuple):
    """One rank's share of an attention layer."""

    queries: int
    cached: int
    width: int
    block_tokens: int
    kv_dtype: torch.dtype
    # Of a row's width, in latent attention.
    latent: int | None = None


@dataclass(slots=True)
class Variants:
    attention: set[Heads] = field(default_factory=set)
    multiplies: set[QuantScheme] = field(default_factory=set)
    experts: set[QuantScheme] = field(default_factory=set)
