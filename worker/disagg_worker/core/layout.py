"""Where a token's KV lies in a worker's pool.

The pool is one array of [block, layer, key or value, head, token in block, head dimension]. Blocks
are outermost, so a block is one message and neighbouring blocks merge into one.
"""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class KvLayout:
    layers: int
    kv_heads: int
    head_dim: int
    element_bytes: int
    block_tokens: int

    @property
    def layer_planes(self) -> int:
        """A block has a [token, head dimension] plane for each layer, key or value, and head."""
        return 2 * self.kv_heads

    @property
    def planes(self) -> int:
        return self.layers * self.layer_planes

    @property
    def row_bytes(self) -> int:
        """One token's share of one plane."""
        return self.head_dim * self.element_bytes

    @property
    def token_bytes(self) -> int:
        return self.planes * self.row_bytes

    @property
    def block_bytes(self) -> int:
        return self.block_tokens * self.token_bytes


def blocks_for(tokens: int, block_tokens: int) -> int:
    return -(-tokens // block_tokens)
