"""Prefill attention through a library's unpaged kernel, with MLA in its expanded form.

A chunk attends to itself causally, and to its cached prefix in pieces with no mask. Each piece is
gathered from its blocks, and the results are merged by their log-sum-exp. cuDNN builds a plan for
each shape, which can take half a second, so sizes are rounded to a few that start-up runs.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from typing import TYPE_CHECKING, NamedTuple, TypeAlias, cast

import torch
from torch import Tensor
from torch.nn.functional import pad

from disagg_api.sizes import ceil_div
from disagg_worker.batch.input_batch import InputBatch, LongPrompt
from disagg_worker.batch.planning import LONG_PROMPT_TOKENS
from disagg_worker.ops import checks
from disagg_worker.ops.interface import KVCache, PackedWeight, Weight

if TYPE_CHECKING:
    from disagg_worker.ops.table import Ops

# The sizes of a prefix's pieces. The first bounds the memory, and keeps merging a small cost.
PIECE_TOKENS = (8192, 1024)
_LEAST_ROWS = 256
# Our paged GQA kernel's time over cuDNN's, for equal work. An H200 gave 1.44 to 1.87.
PAGED_SLOWDOWN = 1.5
# A library gives each program a tile of one head's queries, and does not split the keys.
_TILE_ROWS = 128
_PROGRAMS_THAT_FILL = 128

# Turns what `gather_kv` gives into keys and values.
Expand: TypeAlias = Callable[[Tensor], tuple[Tensor, Tensor]]


class Call(NamedTuple):
    """One call of the kernel, with padded sizes. The chunk's queries begin at `first_row`."""

    positions: range
    queries: int
    keys: int
    causal: bool
    first_row: int = 0

    @property
    def shape(self) -> tuple[int, int, bool]:
        return self.queries, self.keys, self.causal

    def cost(self, heads: int) -> float:
        """In query-key pairs, with those that the padding and the idle SMs could have done."""
        fill = min(1, heads * self.queries / _TILE_ROWS / _PROGRAMS_THAT_FILL)
        return self.queries * self.keys / (2 if self.causal else 1) / fill


def calls(start: int, tokens: int) -> Iterator[Call]:
    """What the pieces leave of the prefix joins the causal call, as keys with blank queries."""
    position = 0
    for size in PIECE_TOKENS:
        while position + size <= start:
            yield Call(range(position, position + size), _rounded(tokens), size, causal=False)
            position += size
    rows = _rounded_finely(start + tokens - position)
    yield Call(range(position, start + tokens), rows, rows, causal=True, first_row=start - position)


def warm_up_chunks(max_tokens: int, max_seq_len: int) -> Iterator[tuple[int, int]]:
    """Yields the (start, tokens) of a few chunks that have every shape that any chunk can have.

    The first takes the most memory."""
    seen: set[tuple[int, int, bool]] = set()
    most, (large, small) = min(max_tokens, max_seq_len), PIECE_TOKENS
    sizes = [LONG_PROMPT_TOKENS]
    while sizes[-1] < most + small:
        sizes.append(_rounded_finely(sizes[-1]) + 1)
    for rows in (most + small - 1, most, *sizes):
        tokens = min(rows, most)
        for prefix in (large + small, large, small, 0):
            start = prefix + rows - tokens
            shapes = {call.shape for call in calls(start, tokens)}
            if tokens >= LONG_PROMPT_TOKENS and start + tokens <= max_seq_len and shapes - seen:
                seen |= shapes
                yield start, tokens


def _rounded(rows: int) -> int:
    """The next power of two, or one and a half times one."""
    step = 1 << max(rows - 1, _LEAST_ROWS - 1).bit_length() - 2
    return max(_LEAST_ROWS, ceil_div(rows, step) * step)


def _rounded_finely(rows: int) -> int:
    """For a causal call, whose padding wastes work along both sides."""
    octave = 1 << max(rows - 1, 1).bit_length() - 1
    step = max(_TILE_ROWS, min(octave // 4, 512), octave // 16)
    return max(_LEAST_ROWS, ceil_div(rows, step) * step)


@lru_cache(1)
def _beats_paged(prompts: tuple[LongPrompt, ...], heads: int) -> bool:
    unpaged = sum(call.cost(heads) for each in prompts for call in calls(each.start, each.tokens))
    pairs = sum(each.tokens * (each.start + each.tokens / 2) for each in prompts)
    return prompts[0].is_warm_up or unpaged < PAGED_SLOWDOWN * pairs


class LongPrompts:
    """Attention for a batch with long prompts. Its other sequences stay on the paged kernels."""

    def __init__(self, ops: Ops) -> None:
        self._ops = ops

    def takes(self, batch: InputBatch, cache: KVCache, heads: tuple[int, int, int, int]) -> bool:
        """`heads` are the counts of query and KV heads, and the sizes of keys and values.

        MLA always gains, since its paged kernel does three times the arithmetic."""
        is_mla = cache.data.shape[1] == 1
        return (
            cache.attention_window.window is None
            and self._ops.has_kernel("unpaged_attention", partial(checks.unpaged_heads, *heads))
            and bool(batch.long_prompts)
            and (is_mla or _beats_paged(batch.long_prompts, heads[0]))
        )

    def gqa(self, queries: Tensor, cache: KVCache, batch: InputBatch, *, scale: float) -> Tensor:
        by_head = queries.view(len(queries), -1, cache.data.shape[-1])

        def paged(short: InputBatch) -> Tensor:
            return self._ops.attention(queries[: len(short.positions)], cache, short, scale=scale)

        return self._attend(by_head, cache, batch, scale, lambda kv: (kv[0], kv[1]), paged)

    def mla(
        self,
        queries: Tensor,
        w_uk: PackedWeight,
        w_uv: PackedWeight,
        cache: KVCache,
        batch: InputBatch,
        *,
        scale: float,
    ) -> Tensor:
        """`queries` are not absorbed, and the result is in the heads' own values."""
        ops, heads, rank, nope = self._ops, w_uk.count, w_uk.rows, w_uk.columns
        by_head = queries.view(len(queries), heads, -1)
        to_keys = _dense(w_uk, queries.dtype).view(heads, rank, nope)
        to_values = _dense(w_uv, queries.dtype).T

        def expand(entries: Tensor) -> tuple[Tensor, Tensor]:
            latents, rope_keys = entries[0, :, 0, :rank], entries[0, :, :, rank:]
            keys = entries.new_empty((len(latents), *by_head.shape[1:]))
            torch.bmm(latents.expand(heads, -1, -1), to_keys, out=keys[..., :nope].transpose(0, 1))
            keys[..., nope:].copy_(rope_keys)
            return keys, (latents @ to_values).view(len(latents), heads, -1)

        def paged(short: InputBatch) -> Tensor:
            own = by_head[: len(short.positions)]
            absorbed = ops.head_linear(own[..., :nope].flatten(1), w_uk).view(len(own), heads, rank)
            own = torch.cat([absorbed, own[..., nope:]], dim=2).flatten(1)
            latents = ops.mla_attention(own, cache, short, scale=scale, kv_lora_rank=rank)
            return ops.head_linear(latents, w_uv)

        return self._attend(by_head, cache, batch, scale, expand, paged)

    def _attend(
        self,
        queries: Tensor,
        cache: KVCache,
        batch: InputBatch,
        scale: float,
        expand: Expand,
        paged: Callable[[InputBatch], Tensor],
    ) -> Tensor:
        parts = [paged(batch.before_long_prompts)] if batch.long_prompts[0].first else []
        for prompt in batch.long_prompts:
            table = batch.block_tables[cache.group, prompt.slot]
            out = self._one_prompt(queries, prompt, cache, table, scale, expand)
            parts.append(out.to(queries.dtype).flatten(1))
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def _one_prompt(
        self,
        queries: Tensor,
        prompt: LongPrompt,
        cache: KVCache,
        table: Tensor,
        scale: float,
        expand: Expand,
    ) -> Tensor:
        ops, own = self._ops, queries[prompt.first :][: prompt.tokens]
        padded = {(0, len(own)): own}
        merged: tuple[Tensor, Tensor] | None = None
        for call in calls(prompt.start, prompt.tokens):
            if (place := (call.first_row, call.queries)) not in padded:
                after = call.queries - call.first_row - len(own)
                padded[place] = pad(own, (0, 0, 0, 0, call.first_row, after))
            keys, values = expand(ops.gather_kv(cache, table, call.positions, call.keys, own.dtype))
            out, lse = ops.unpaged_attention(
                padded[place], keys, values, scale=scale, causal=call.causal
            )
            rows = slice(call.first_row, call.first_row + len(own))
            piece = out[rows], lse[rows]
            merged = ops.merge_attention(*merged, *piece) if merged else piece
        assert merged is not None
        return merged[0]


def _dense(heads: PackedWeight, dtype: torch.dtype) -> Tensor:
    weight = cast("Weight", heads.data)
    return (weight if isinstance(weight, Tensor) else weight.dequantize()).to(dtype)
