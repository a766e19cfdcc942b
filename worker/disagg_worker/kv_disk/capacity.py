"""What a disk tier holds, for `disagg check`."""

from disagg_api.errors import ConfigError
from disagg_api.sizes import format_bytes
from disagg_api.spec.disk import Disk
from disagg_worker.core.kv_layout import KvLayout
from disagg_worker.kv_disk.file_format import HEADER_BYTES


def describe_disk(disk: Disk, layout: KvLayout) -> str:
    """Raises ConfigError if it cannot hold one block of each cache group."""
    # Ranks with equal shares have one file between them.
    shares = {
        (group, tuple(cache for cache in rank.caches if cache.group == group)): HEADER_BYTES + size
        for rank in layout.ranks
        for group, size in enumerate(rank.block_bytes)
        if size
    }
    if (least := sum(shares.values())) > disk.max_bytes:
        raise ConfigError(
            f"engine.kvCache.disk.maxSize: one block takes {format_bytes(least)}; raise it"
        )
    state = sum(size for (group, _), size in shares.items() if layout.groups[group].recurrent)
    tokens = disk.max_bytes // (least - state or least) * layout.block_tokens
    snapshots = f", less {format_bytes(state)} for each recurrent state" if state else ""
    return (
        f"the disk tier at {disk.folder} holds {tokens} tokens in "
        f"{format_bytes(disk.max_bytes)}{snapshots}"
    )
