"""Passes and host-tier moves as the leader sends them.

On a GPU followers sample too, to carry tokens between passes.

A request's tables change once in a block's tokens, and its sampling never. Otherwise a chunk only
points to the one that had them in the target's last pass, so it does not grow with its context.
Most differ from that one only in their token, and are sent as two numbers.
"""

from collections.abc import Sequence
from dataclasses import fields
from operator import attrgetter

from disagg_api.v1 import ranks_pb2 as pb
from disagg_api.v1 import worker_pb2
from disagg_worker.core.kv_layout import table_of
from disagg_worker.core.sequence import PLACEHOLDER_TOKEN, SamplingParams, ScheduledSeq
from disagg_worker.executor.interface import ForwardMode
from disagg_worker.kv_cache.offload import SwapOp

_NONE = -1
_UNCHANGING = attrgetter(
    *{field.name for field in fields(ScheduledSeq)} - {"tokens", "start", "carried_from", "context"}
)


def encode_swaps(swaps: Sequence[SwapOp]) -> bytes:
    return pb.Pass(swaps=[pb.PassMove(**swap._asdict()) for swap in swaps]).SerializeToString()


def decode_swaps(message: pb.Pass) -> list[SwapOp]:
    return [SwapOp(m.dp_rank, m.group, m.blocks[:], m.slots[:], m.to_host) for m in message.swaps]


class StepEncoder:
    def __init__(self) -> None:
        # Held, so that no other object can get one of those ids.
        self._last: Sequence[ScheduledSeq] = ()
        self._index_by_id: dict[int, int] = {}

    def encode(self, mode: ForwardMode, seqs: Sequence[ScheduledSeq]) -> bytes:
        message, follows, tokens = pb.Pass(mode=mode), [], []
        for seq in seqs:
            index = self._index_by_id.get(id(seq.tables))
            if index is not None and _follows(seq, self._last[index], index):
                follows.append(index)
                tokens.append(seq.tokens[0] if seq.carried_from is None else _NONE)
            else:
                follows.append(_NONE)
                self._add(message, seq, tables_of=index)
        message.follows.extend(follows)
        message.following_tokens.extend(tokens)
        if mode is ForwardMode.TARGET:
            self._last = tuple(seqs)
            self._index_by_id = {id(seq.tables): at for at, seq in enumerate(seqs)}
            self._index_by_id |= {id(seq.sampling): at for at, seq in enumerate(seqs)}
        return message.SerializeToString()

    def _add(self, whole: pb.Pass, seq: ScheduledSeq, tables_of: int | None) -> None:
        message = whole.chunks.add(
            tokens=seq.tokens,
            start=seq.start,
            banned_tokens=seq.banned_tokens,
            carried_from=seq.carried_from,
            dp_rank=seq.dp_rank,
            drafts=seq.drafts,
            propose=seq.propose,
            next_token=seq.next_token,
            scored=seq.scored,
            hidden_from=seq.hidden_from,
            tables_of=tables_of,
        )
        if tables_of is None:
            message.tables.extend(table_of(table).tobytes() for table in seq.tables)
        if (s := seq.sampling) is None:
            return
        if (index := self._index_by_id.get(id(s))) is not None:
            message.sampling_of = index
            return
        message.ahead = s.ahead
        message.sampling.CopyFrom(
            worker_pb2.Sampling(
                temperature=s.temperature,
                top_p=s.top_p,
                top_k=s.top_k,
                seed=s.seed,
                choice=s.choice,
            )
        )


def _follows(seq: ScheduledSeq, before: ScheduledSeq, index: int) -> bool:
    return (
        len(seq.tokens) == 1
        and seq.start == before.end
        and seq.carried_from in (None, index)
        and _UNCHANGING(seq) == _UNCHANGING(before)
    )


class StepDecoder:
    """It must get every pass of its encoder, in order."""

    def __init__(self) -> None:
        self._last: Sequence[ScheduledSeq] = ()

    def decode(self, message: pb.Pass) -> tuple[ForwardMode, list[ScheduledSeq]]:
        mode, whole = ForwardMode(message.mode), iter(message.chunks)
        tokens = iter(message.following_tokens)
        seqs = [
            self._chunk(next(whole)) if index == _NONE else self._following(index, next(tokens))
            for index in message.follows
        ]
        if mode is ForwardMode.TARGET:
            self._last = seqs
        return mode, seqs

    def _following(self, index: int, token: int) -> ScheduledSeq:
        seq = self._last[index].copy()
        seq.start = seq.end
        if token == _NONE:
            seq.tokens, seq.carried_from = [PLACEHOLDER_TOKEN], index
        else:
            seq.tokens, seq.carried_from = [token], None
        return seq

    def _chunk(self, message: pb.PassChunk) -> ScheduledSeq:
        has = message.HasField
        return ScheduledSeq(
            tokens=message.tokens[:],
            start=message.start,
            tables=self._tables(message),
            sampling=self._sampling(message),
            banned_tokens=tuple(message.banned_tokens),
            carried_from=message.carried_from if has("carried_from") else None,
            dp_rank=message.dp_rank,
            drafts=message.drafts,
            propose=message.propose,
            next_token=message.next_token if has("next_token") else None,
            scored=message.scored,
            hidden_from=message.hidden_from,
        )

    def _tables(self, message: pb.PassChunk) -> Sequence[Sequence[int]]:
        if message.HasField("tables_of"):
            return self._last[message.tables_of].tables
        return [table_of(table) for table in message.tables]

    def _sampling(self, message: pb.PassChunk) -> SamplingParams | None:
        if message.HasField("sampling_of"):
            return self._last[message.sampling_of].sampling
        if not message.HasField("sampling"):
            return None
        s = message.sampling
        return SamplingParams(s.temperature, s.top_p, s.top_k, s.seed, s.choice, message.ahead)
