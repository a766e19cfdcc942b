"""A pass as the leader sends it. Followers sample too on a GPU, to carry tokens between passes."""

from collections.abc import Sequence

from disagg_api.v1 import ranks_pb2 as pb
from disagg_api.v1 import worker_pb2
from disagg_worker.core.plan import Chunk, Sampling
from disagg_worker.runtime.passes import Program


def encode_pass(program: Program, chunks: Sequence[Chunk]) -> bytes:
    return pb.Pass(program=program, chunks=map(_to_wire, chunks)).SerializeToString()


def decode_pass(data: bytes) -> tuple[Program, list[Chunk]]:
    message = pb.Pass.FromString(data)
    return Program(message.program), [_from_wire(chunk) for chunk in message.chunks]


def _to_wire(chunk: Chunk) -> pb.PassChunk:
    message = pb.PassChunk(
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
    )
    for table in chunk.tables:
        message.tables.add(blocks=table)
    if (s := chunk.sampling) is not None:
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
    return message


def _from_wire(message: pb.PassChunk) -> Chunk:
    s, has = message.sampling, message.HasField
    sampling = Sampling(s.temperature, s.top_p, s.top_k, s.seed, s.choice, message.ahead)
    return Chunk(
        tokens=message.tokens[:],
        start=message.start,
        tables=[table.blocks[:] for table in message.tables],
        sampling=sampling if has("sampling") else None,
        banned_tokens=tuple(message.banned_tokens),
        carried_from=message.carried_from if has("carried_from") else None,
        owner=message.owner,
        drafts=message.drafts,
        propose=message.propose,
        next_token=message.next_token if has("next_token") else None,
        scored=message.scored,
        features_from=message.features_from,
    )
