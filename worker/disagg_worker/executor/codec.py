"""A step, or a batch of swaps, as the int32 array that the leader sends to its followers.

A follower never samples, so it learns only whether a sequence does. Block tables are sent when they
have changed for the slot, so a message does not grow with the context.
"""

from array import array
from collections.abc import Iterator, Sequence
from dataclasses import fields
from itertools import islice
from operator import attrgetter
from typing import NamedTuple

from disagg_worker.core.sequence import ForwardMode, SamplingParams, ScheduledSeq
from disagg_worker.kv_cache.offload import SwapOp

_SWAPS = -1
_SAMPLES = SamplingParams()
# Any field that is added to a sequence is sent too, unless it is named here.
_NOT_SCALARS = ("tokens", "tables", "sampling", "context", "accepted")
_NAMES = [field.name for field in fields(ScheduledSeq) if field.name not in _NOT_SCALARS]
_SCALARS = attrgetter(*_NAMES)


class Message(NamedTuple):
    mode: ForwardMode = ForwardMode.TARGET
    seqs: Sequence[ScheduledSeq] = ()
    swaps: Sequence[SwapOp] = ()


class StepCodec:
    """Each end has one, which must see every message in order."""

    def __init__(self) -> None:
        self._tables: dict[int, Sequence[Sequence[int]]] = {}

    def encode(self, message: Message) -> bytes:
        if message.swaps:
            words = [_SWAPS]
            for swap in message.swaps:
                words += (swap.dp_rank, swap.group, swap.to_host, len(swap.blocks))
                words += (*swap.blocks, *swap.slots)
            return array("i", words).tobytes()
        words, blocks = [message.mode, len(message.seqs)], array("i")
        for seq in message.seqs:
            is_known = self._tables.get(seq.slot) is seq.tables
            words += _SCALARS(seq)
            words += (seq.sampling is not None, is_known, len(seq.tokens), *seq.tokens)
            if not is_known:
                self._tables[seq.slot] = seq.tables
                words += (len(seq.tables), *map(len, seq.tables))
                for table in seq.tables:
                    blocks.extend(table)
        return array("i", [len(words), *words]).tobytes() + blocks.tobytes()

    def decode(self, data: bytes) -> Message:
        values = array("i", data)
        if values[0] == _SWAPS:
            return Message(swaps=list(_swaps(iter(values[1:]))))
        start = 1 + values[0]
        words, seqs = iter(values[1:start]), []
        mode, count = islice(words, 2)
        for _ in range(count):
            seq = ScheduledSeq((), 0, ())
            for name in _NAMES:
                setattr(seq, name, next(words))
            samples, is_known, length = islice(words, 3)
            seq.sampling, seq.tokens = _SAMPLES if samples else None, list(islice(words, length))
            if not is_known:
                self._tables[seq.slot] = tables = []
                for length in list(islice(words, next(words))):
                    tables.append(values[start : start + length])
                    start += length
            seq.tables = self._tables[seq.slot]
            seqs.append(seq)
        return Message(ForwardMode(mode), seqs)


def _swaps(words: Iterator[int]) -> Iterator[SwapOp]:
    for dp_rank in words:
        group, to_host, count = islice(words, 3)
        blocks, slots = list(islice(words, count)), list(islice(words, count))
        yield SwapOp(dp_rank, group, blocks, slots, bool(to_host))
