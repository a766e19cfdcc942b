"""The cost of one launch, from its arguments. Each operand counts as read or written once."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from benchmarks.gpu_cost.cards import Launch
from disagg_api.sizes import ceil_div
from disagg_worker.ops.triton.split_kv import ITEM_FIELDS

aten = torch.ops.aten
# A kernel reads only a few of their rows.
_TABLES = {"cache", "table", "block_tables", "cosines", "sines", "query_scales", "by_token"}
# The side of a library's tiles on the diagonal, which are computed whole.
_DIAGONAL_TILE = 128


@dataclass(frozen=True)
class Traffic:
    """What a launch's arguments do not show. A step's sequences are all alike."""

    start: int
    tokens_each: int
    top_k: int
    # Of all ranks. Tokens are taken to choose among them at random.
    experts: int
    # Gives the values of a tensor that was uploaded.
    uploaded: Callable[[Tensor], Tensor]


def size_of(*values: object) -> int:
    """In bytes. A broadcast dimension counts once."""
    tensors = (each for each in tree_leaves(values) if isinstance(each, Tensor))
    return sum(
        t.element_size() * math.prod(n for n, s in zip(t.shape, t.stride(), strict=True) if s)
        for t in tensors
    )


def precision_of(tensor: Tensor) -> str:
    return {1: "fp8", 2: "16-bit"}.get(tensor.element_size(), "fp32")


def of_torch(op: Any, args: tuple[Any, ...], named: Mapping[str, Any], result: object) -> Launch:
    name, kind = op.overloadpacket.__name__, op.overloadpacket
    if kind in (aten.index, aten.gather, aten.index_select):
        return Launch(name, 2 * size_of(result))
    if kind in (aten.index_put_, aten.index_copy_, aten.scatter_, aten.scatter_add_):
        return Launch(name, 2 * size_of(args[1:]))
    overwrites = kind is aten.copy_ or named.get("beta") == 0
    launch = Launch(name, size_of(args[overwrites:], result))
    if "mm" in name:
        a, b = args[1:3] if name.startswith("addmm") else args[:2]
        return replace(launch, flop=2 * a.numel() * b.shape[-1], precision=precision_of(a))
    if "attention" in name:
        queries, keys, values = args[:3]
        is_causal = any(each is True for each in args[6:7])
        seen = (keys.shape[2] + _DIAGONAL_TILE) / 2 if is_causal else keys.shape[2]
        pairs = queries.shape[1] * queries.shape[2] * seen
        return replace(launch, flop=2 * pairs * (keys.shape[3] + values.shape[3]))
    return launch


def of_triton(
    kernel: str, grid: tuple[int, ...], given: Mapping[str, Any], traffic: Traffic
) -> Launch:
    operands = [value for name, value in given.items() if name not in _TABLES]
    launch = Launch(kernel, size_of(operands), programs=math.prod(grid))
    return _MODELS.get(kernel, _plain)(launch, grid, given, traffic)


def _plain(launch: Launch, *_: object) -> Launch:
    return launch


def _items(given: Mapping[str, Any], traffic: Traffic) -> list[list[int]]:
    items = traffic.uploaded(given["work_items"]).view(-1, ITEM_FIELDS).tolist()
    return [item for item in items if item[1]]


def _attention(launch: Launch, grid: Any, given: Mapping[str, Any], traffic: Traffic) -> Launch:
    heads, width, cache = given["HEADS"], given["HEAD_DIM"], given["cache"]
    token_bytes = size_of(cache[0]) / given["BLOCK_TOKENS"]
    pairs = kv_bytes = partial_bytes = programs = 0.0
    for first, rows, _, splits in _items(given, traffic):
        keys = (traffic.start + first % traffic.tokens_each + rows) / splits
        pairs += rows * heads * keys
        kv_bytes += keys * token_bytes
        partial_bytes += (splits > 1) * rows * heads * width * 4
        programs += given["KV_HEADS"] * ceil_div(rows * heads // given["KV_HEADS"], given["LINES"])
    rows_bytes = size_of(given["queries"], given["out"]) if programs else 0
    return replace(
        launch,
        memory_bytes=kv_bytes + partial_bytes + rows_bytes,
        flop=2 * pairs * (2 * width + given["TAIL"]),
        precision=precision_of(given["queries"]),
        programs=programs,
        kv_bytes=kv_bytes,
        partial_bytes=partial_bytes,
    )


def _merge(launch: Launch, grid: Any, given: Mapping[str, Any], traffic: Traffic) -> Launch:
    split = [item for item in _items(given, traffic) if item[3] > 1]
    lines = sum(rows for _, rows, _, _ in split) * given["HEADS"]
    # A tile's programs are the same share of the grid's first side as its rows are of a full tile.
    full = sum(rows for _, rows, index, _ in split if index == 0) / given["TILE_TOKENS"]
    return replace(launch, memory_bytes=lines * given["HEAD_DIM"] * 4, programs=full * grid[0])


def _seen(first: int, rows: int, traffic: Traffic) -> np.ndarray:
    """The tokens that each of those rows sees."""
    return traffic.start + np.arange(first, first + rows) % traffic.tokens_each + 1


def _index_score(launch: Launch, grid: Any, given: Mapping[str, Any], traffic: Traffic) -> Launch:
    seen = _seen(given["first_row"], grid[0], traffic) // given["RATIO"]
    scored, seqs = seen[seen > given["COUNT"]], ceil_div(grid[0], traffic.tokens_each)
    kv_bytes = seqs * int(scored.max(initial=0)) * given["WIDTH"] * given["keys"].element_size()
    pairs, queries = int(scored.sum()), given["queries"]
    return replace(
        launch,
        memory_bytes=kv_bytes + 4 * pairs + len(scored) * size_of(queries[0]),
        flop=2 * pairs * given["HEADS"] * given["WIDTH"],
        precision=precision_of(queries),
        kv_bytes=kv_bytes,
    )


def _index_pick(launch: Launch, grid: Any, given: Mapping[str, Any], traffic: Traffic) -> Launch:
    seen, count = _seen(given["first_row"], grid[0], traffic) // given["RATIO"], given["COUNT"]
    return replace(launch, memory_bytes=4 * (int(seen[seen > count].sum()) + grid[0] * count))


def _sparse_mla(launch: Launch, grid: Any, given: Mapping[str, Any], traffic: Traffic) -> Launch:
    """Tokens' picks are taken not to overlap, until they cover their sequence."""
    queries, heads, width = given["queries"], given["HEADS"], given["HEAD_DIM"]
    seen, seqs = _seen(0, len(queries), traffic), ceil_div(len(queries), traffic.tokens_each)
    picks = int(seen.clip(max=given["COUNT"]).sum())
    token_bytes = size_of(given["cache"][0]) / given["BLOCK_TOKENS"]
    kv_bytes = min(picks, seqs * int(seen.max())) * token_bytes
    partial_bytes = size_of(given["partials"]) if grid[1] > 1 else 0
    return replace(
        launch,
        memory_bytes=kv_bytes + partial_bytes + size_of(queries, given["picks"], given["out"]),
        flop=2 * picks * heads * (2 * width + given["TAIL"]),
        precision=precision_of(queries),
        kv_bytes=kv_bytes,
        partial_bytes=partial_bytes,
    )


def _window_row(launch: Launch, grid: Any, given: Mapping[str, Any], traffic: Traffic) -> Launch:
    return replace(launch, memory_bytes=2 * size_of(given["x"]))


def _gather(launch: Launch, grid: Any, given: Mapping[str, Any], traffic: Traffic) -> Launch:
    read_bytes = given["count"] * size_of(given["cache"][0]) / given["BLOCK_TOKENS"]
    return replace(launch, memory_bytes=launch.memory_bytes + read_bytes)


def _select(launch: Launch, grid: Any, given: Mapping[str, Any], traffic: Traffic) -> Launch:
    return replace(launch, memory_bytes=2 * size_of(given["out"]))


def _multiply(launch: Launch, grid: Any, given: Mapping[str, Any], traffic: Traffic) -> Launch:
    flop = 2 * given["row_count"] * given["heads"] * given["width"] * given["depth"]
    # It writes split-K's partial sums instead of `out`, and reads `out` to add to it.
    out_bytes = size_of(given["partials"]) or size_of(given["out"]) * (1 + given["add"])
    memory_bytes = size_of(given["x"], given["x_scales"], given["weight"]) + out_bytes
    return replace(launch, memory_bytes=memory_bytes, flop=flop, precision=precision_of(given["x"]))


def _experts(launch: Launch, grid: Any, given: Mapping[str, Any], traffic: Traffic) -> Launch:
    own, all_pairs = given["EXPERTS"], len(given["order"])
    share, tokens = own / traffic.experts, all_pairs / traffic.top_k
    active = own * (1 - (1 - traffic.top_k / traffic.experts) ** tokens)
    columns = given["width"] * (2 if given["GATED"] else 1)
    row_tiles = active * math.ceil(all_pairs * share / active / given["ROWS"])
    rows_bytes = size_of(given["x"], given["x_scales"]) * min(1, share * given["PAIRS_PER_INPUT"])
    rows_bytes += (size_of(given["partials"]) or size_of(given["out"])) * share
    return replace(
        launch,
        memory_bytes=size_of(given["weight"]) * active / own + rows_bytes,
        flop=2 * all_pairs * share * columns * given["depth"],
        precision=precision_of(given["x"]),
        programs=row_tiles * ceil_div(columns, given["COLUMNS"]) * math.prod(grid[1:]),
    )


def _sum(launch: Launch, grid: Any, given: Mapping[str, Any], traffic: Traffic) -> Launch:
    if given["ids"] is None:
        return launch
    elsewhere = 1 - (given["end_id"] - given["first_id"]) / traffic.experts
    return replace(launch, memory_bytes=launch.memory_bytes - elsewhere * size_of(given["terms"]))


def _own_pairs(launch: Launch, grid: Any, given: Mapping[str, Any], traffic: Traffic) -> Launch:
    """A kernel that skips the pairs whose experts are on other ranks."""
    if given["ids"] is None:
        return launch
    share = (given["end_id"] - given["first_id"]) / traffic.experts
    programs = math.prod(grid) * share
    return replace(launch, memory_bytes=launch.memory_bytes * share, programs=programs)


def _delta_blocks(given: Mapping[str, Any], traffic: Traffic) -> tuple[int, int]:
    """Returns a step's sequences, and the blocks that each computes."""
    seqs = int(traffic.uploaded(given["query_start_loc"]).diff().count_nonzero())
    return seqs, ceil_div(traffic.start % given["CHUNK"] + traffic.tokens_each, given["CHUNK"])


def _delta_scratch_bytes(given: Mapping[str, Any], blocks: int) -> float:
    return size_of(given["keys"], given["values"], given["mixers"]) * blocks / len(given["keys"])


def _delta_chunks(launch: Launch, grid: Any, given: Mapping[str, Any], traffic: Traffic) -> Launch:
    (seqs, each), size, cache = _delta_blocks(given, traffic), given["CHUNK"], given["cache"]
    # It reads what it replays, and keeps the inputs of no more than a chunk's last two blocks.
    cached = traffic.start % size + given["TAPS"] - 1 + min(traffic.tokens_each, 2 * size)
    memory_bytes = size_of(given["qkv"], given["gates"]) + seqs * cached * size_of(cache[0]) / size
    programs = seqs * each * given["KEY_HEADS"]
    return replace(
        launch,
        memory_bytes=memory_bytes + _delta_scratch_bytes(given, seqs * each),
        flop=programs * 2 * size**2 * (2 * given["KEY_DIM"] + 6 * size * given["GROUP"]),
        precision="fp32",
        programs=programs,
    )


def _delta_scan(launch: Launch, grid: Any, given: Mapping[str, Any], traffic: Traffic) -> Launch:
    (seqs, each), size = _delta_blocks(given, traffic), given["CHUNK"]
    # It reads one state, and writes those of the blocks that it fills and that are kept.
    state_bytes = seqs * size_of(given["cache"][0]) * (1 + min(traffic.tokens_each / size, 2))
    columns = given["KEY_HEADS"] * given["GROUP"] * given["VALUE_DIM"]
    return replace(
        launch,
        memory_bytes=state_bytes + size_of(given["out"]) + _delta_scratch_bytes(given, seqs * each),
        flop=seqs * each * 2 * size * columns * (3 * given["KEY_DIM"] + 2 * size),
        precision="fp32",
        programs=seqs * math.prod(grid[1:]),
    )


_MODELS = {
    "delta_chunks": _delta_chunks,
    "delta_scan": _delta_scan,
    "attention": _attention,
    "merge": _merge,
    "index_score": _index_score,
    "index_pick": _index_pick,
    "sparse_mla": _sparse_mla,
    "window_row": _window_row,
    "gather": _gather,
    "select": _select,
    "multiply": _multiply,
    "experts": _experts,
    "sum": _sum,
    "quantize": _own_pairs,
    "gate_splits": _own_pairs,
}
