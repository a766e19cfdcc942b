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
from disagg_worker.core.sequence import PLACEHOLDER_TOKEN, Chunk, Sampling
from disagg_worker.executor.interface import Program
from disagg_worker.kv_cache.offload import Move

_NONE = -1
_UNCHANGING = attrgetter(
    *{field.name for field in fields(Chunk)} - {"tokens", "start", "carried_from", "context"}
)


def encode_moves(moves: Sequence[Move]) -> bytes:
    return pb.Pass(moves=[pb.PassMove(**move._asdict()) for move in moves]).SerializeToString()


def decode_moves(message: pb.Pass) -> list[Move]:
    return [Move(m.owner, m.group, m.blocks[:], m.slots[:], m.to_host) for m in message.moves]


class PassEncoder:
    def __init__(self) -> None:
        # Held, so that no other object can get one of those ids.
        self._last: Sequence[Chunk] = ()
        self._index_by_id: dict[int, int] = {}

    def encode(self, program: Program, chunks: Sequence[Chunk]) -> bytes:
        message, follows, tokens = pb.Pass(program=program), [], []
        for chunk in chunks:
            index = self._index_by_id.get(id(chunk.tables))
            if index is not None and _follows(chunk, self._last[index], index):
                follows.append(index)
                tokens.append(chunk.tokens[0] if chunk.carried_from is None else _NONE)
            else:
                follows.append(_NONE)
                self._add(message, chunk, tables_of=index)
        message.follows.extend(follows)
        message.following_tokens.extend(tokens)
        if program is Program.TARGET:
            self._last = tuple(chunks)
            self._index_by_id = {id(chunk.tables): at for at, chunk in enumerate(chunks)}
            self._index_by_id |= {id(chunk.sampling): at for at, chunk in enumerate(chunks)}
        return message.SerializeToString()

    def _add(self, whole: pb.Pass, chunk: Chunk, tables_of: int | None) -> None:
        message = whole.chunks.add(
            tokens=chunk.tokens,
            start=chunk.start,
            banned_tokens=chunk.banned_tokens,
            carried_from=chunk.carried_from,
            owner=chunk.owner,
            drafts=chunk.drafts,
            propose=chunk.propose,
            next_token=chunk.next_token,
            scored=chunk.scored,
            features_from=chunk.features_from,
            tables_of=tables_of,
        )
        if tables_of is None:
            message.tables.extend(table_of(table).tobytes() for table in chunk.tables)
        if (s := chunk.sampling) is None:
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


def _follows(chunk: Chunk, before: Chunk, index: int) -> bool:
    return (
        len(chunk.tokens) == 1
        and chunk.start == before.end
        and chunk.carried_from in (None, index)
        and _UNCHANGING(chunk) == _UNCHANGING(before)
    )


class PassDecoder:
    """It must get every pass of its encoder, in order."""

    def __init__(self) -> None:
        self._last: Sequence[Chunk] = ()

    def decode(self, message: pb.Pass) -> tuple[Program, list[Chunk]]:
        program, whole = Program(message.program), iter(message.chunks)
        tokens = iter(message.following_tokens)
        chunks = [
            self._chunk(next(whole)) if index == _NONE else self._following(index, next(tokens))
            for index in message.follows
        ]
        if program is Program.TARGET:
            self._last = chunks
        return program, chunks

    def _following(self, index: int, token: int) -> Chunk:
        chunk = self._last[index].copy()
        chunk.start = chunk.end
        if token == _NONE:
            chunk.tokens, chunk.carried_from = [PLACEHOLDER_TOKEN], index
        else:
            chunk.tokens, chunk.carried_from = [token], None
        return chunk

    def _chunk(self, message: pb.PassChunk) -> Chunk:
        has = message.HasField
        return Chunk(
            tokens=message.tokens[:],
            start=message.start,
            tables=self._tables(message),
            sampling=self._sampling(message),
            banned_tokens=tuple(message.banned_tokens),
            carried_from=message.carried_from if has("carried_from") else None,
            owner=message.owner,
            drafts=message.drafts,
            propose=message.propose,
            next_token=message.next_token if has("next_token") else None,
            scored=message.scored,
            features_from=message.features_from,
        )

    def _tables(self, message: pb.PassChunk) -> Sequence[Sequence[int]]:
        if message.HasField("tables_of"):
            return self._last[message.tables_of].tables
        return [table_of(table) for table in message.tables]

    def _sampling(self, message: pb.PassChunk) -> Sampling | None:
        if message.HasField("sampling_of"):
            return self._last[message.sampling_of].sampling
        if not message.HasField("sampling"):
            return None
        s = message.sampling
        return Sampling(s.temperature, s.top_p, s.top_k, s.seed, s.choice, message.ahead)
