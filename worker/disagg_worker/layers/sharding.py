"""A rank's part of what a model has several of. What does not divide is refused by its field."""

from disagg_api.errors import ConfigError
from disagg_worker.core.topology import Shard


class LayoutError(ConfigError):
    """The model cannot be spread over the ranks in this way."""


def own_heads(shard: Shard, count: int, field: str = "num_attention_heads") -> range:
    if not shard.topology.attention_data:
        _require_multiple(count, field, shard.topology.tensor, "tensor-parallel ranks")
    return shard.heads(count)


def own_kv_heads(shard: Shard, count: int, field: str = "num_key_value_heads") -> range:
    """Returns this rank's KV heads, which are replicated if there are fewer than ranks."""
    return own_heads(shard, count, field) if shard.topology.tensor % count else shard.heads(count)


def own_share(shard: Shard, count: int, field: str) -> range:
    _require_multiple(count, field, shard.topology.tensor, "tensor-parallel ranks")
    return shard.share(count)


def own_experts(shard: Shard, count: int, field: str = "the number of experts") -> range:
    _require_multiple(count, field, shard.topology.expert, "expert-parallel ranks")
    return shard.experts(count)


def own_expert_share(shard: Shard, width: int, field: str = "an expert's width") -> range:
    topology = shard.topology
    _require_multiple(width, field, topology.tensor // topology.expert, "ranks that share one")
    return shard.expert_share(width)


def scaled(units: range, size: int) -> range:
    """Converts a range of units, such as heads, to the range of their elements."""
    return range(units.start * size, units.stop * size)


def _require_multiple(count: int, field: str, parts: int, kind: str) -> None:
    if count % parts:
        raise LayoutError(f"{field} ({count}) does not divide among {parts} {kind}")
