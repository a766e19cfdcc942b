"""The arguments of the operations on recurrent state. Like `interface.py`, it imports no torch."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from disagg_worker.core.kv_layout import STATE_TOKENS
from disagg_worker.ops.interface import KVCache, require

if TYPE_CHECKING:
    from torch import Tensor

# Under the root, where queries and keys are scaled to unit length.
L2_EPSILON = 1e-6
# A GPU keeps a tile of the state, as tall as a key, in registers.
MAX_DELTA_HEAD_DIM = 256
# A convolution may reach back into the block before, and no further.
MAX_TAPS = STATE_TOKENS


class DeltaShape(NamedTuple):
    key_heads: int
    # Value heads for each key head.
    group: int
    key_dim: int
    value_dim: int
    taps: int

    @property
    def heads(self) -> int:
        return self.key_heads * self.group

    @property
    def widths(self) -> tuple[int, int, int]:
        """Of a token's queries, keys and values."""
        keys = self.key_heads * self.key_dim
        return keys, keys, self.heads * self.value_dim

    @property
    def input_width(self) -> int:
        """Of a key head's cached input: [query | key | values | strengths | time steps]."""
        return 2 * self.key_dim + self.group * (self.value_dim + 2)


@dataclass(frozen=True, slots=True, kw_only=True)
class DeltaRule:
    """Gated DeltaNet. Each value head has a [key, value] state S, which starts at zero.

    Queries, keys and values pass a causal depthwise convolution and SiLU. Then q and k get unit
    length, and q is divided by the root of its size. For each token:

        S *= exp(-exp(log_rate) * softplus(time step + step_bias))
        S += outer(k, sigmoid(strength) * (v - k @ S))
        output = q @ S

    Both caches are float32, so a replay has the same inputs as the first pass. Nothing is written
    for a block that is NO_BLOCK."""

    shape: DeltaShape
    # Float32 [channel, 1, tap], for the queries, keys and values. The last tap is the token's own.
    filters: tuple[Tensor, ...]
    log_rates: Tensor
    step_biases: Tensor
    inputs: KVCache
    states: KVCache

    def check(self, qkv_width: int, gates_width: int) -> None:
        """Raises ValueError unless it is for inputs of those widths."""
        shape, inputs, states = self.shape, self.inputs.data, self.states.data
        require(
            (qkv_width, gates_width) == (sum(shape.widths), 2 * shape.heads)
            and [f.shape for f in self.filters] == [(w, 1, shape.taps) for w in shape.widths]
            and self.log_rates.shape == self.step_biases.shape == (shape.heads,)
            and shape.taps <= MAX_TAPS,
            f"the inputs or weights are not those of {shape}",
        )
        require(
            inputs.shape[1:] == (1, shape.key_heads, STATE_TOKENS, shape.input_width)
            and states.shape == (len(inputs), 1, shape.heads, 1, shape.key_dim * shape.value_dim)
            and all(c.element_size() == 4 and c[:1].is_contiguous() for c in (inputs, states))
            and self.inputs.group == self.states.group,
            f"the caches are not float32 slots of one group, for {shape}",
        )
