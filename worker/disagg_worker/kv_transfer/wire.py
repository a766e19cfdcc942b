"""Layouts and block tables as the Prefill stream carries them."""

from collections.abc import Iterable
from dataclasses import replace

from disagg_api.v1 import worker_pb2 as pb
from disagg_worker.core.kv_layout import KvLayout
from disagg_worker.core.topology import Topology
from disagg_worker.kv_cache.copy_plan import Tables

MAX_RANKS = 1024
MAX_BLOCK_TOKENS = 256


def layout_to_wire(layout: KvLayout) -> pb.Layout:
    return pb.Layout(
        block_tokens=layout.block_tokens,
        tensor=layout.topology.tensor,
        pipeline=layout.topology.pipeline,
        attention_data=layout.topology.attention_data,
    )


def peer_layout(ours: KvLayout, theirs: pb.Layout) -> KvLayout:
    """Equal fingerprints mean equal caches, so only their places differ. Raises ValueError."""
    topology = Topology(theirs.tensor, theirs.pipeline, attention_data=theirs.attention_data)
    if not 1 <= topology.ranks <= MAX_RANKS:
        raise ValueError(f"a worker cannot have {topology.ranks} ranks")
    if not 1 <= theirs.block_tokens <= MAX_BLOCK_TOKENS:
        raise ValueError(f"a block cannot have {theirs.block_tokens} tokens")
    return replace(ours, block_tokens=theirs.block_tokens, topology=topology)


def tables_to_wire(tables: Tables) -> list[pb.BlockTable]:
    return [pb.BlockTable(blocks=table) for table in tables]


def tables_from_wire(tables: Iterable[pb.BlockTable]) -> list[list[int]]:
    return [list(table.blocks) for table in tables]
