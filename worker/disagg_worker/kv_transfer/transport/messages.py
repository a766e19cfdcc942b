"""Framing: a header with a call's message sizes, and batches that keep the event loop
responsive."""

import hashlib
import struct
from collections.abc import Iterator, Sequence

from disagg_worker.kv_transfer.transport.interface import Buffer, LinkError

# Message count, total bytes, and a digest of the sizes in order.
HEADER = struct.Struct("<QQ16s")
BATCH_BYTES = 4 << 20
BATCH_PIECES = 32


def header_for(messages: Sequence[Buffer]) -> bytes:
    sizes = [message.nbytes for message in messages]
    digest = hashlib.blake2b(struct.pack(f"<{len(sizes)}Q", *sizes), digest_size=16).digest()
    return HEADER.pack(len(sizes), sum(sizes), digest)


def check_header(header: bytes, messages: Sequence[Buffer]) -> None:
    if header != header_for(messages):
        count, total_bytes, _ = HEADER.unpack(header)
        raise LinkError(
            f"message sizes differ: the peer sends {total_bytes} bytes in {count} messages, and "
            f"this side expects {sum(message.nbytes for message in messages)} in {len(messages)}"
        )


def batches(messages: Sequence[Buffer]) -> Iterator[list[Buffer]]:
    """Yields the same bytes in order, as views, none of them empty. Equal sizes are cut alike.

    Each piece has a cost of its own, so only a message that is larger than a batch is cut.
    Both ends of a link must cut alike, so another way needs another PROTOCOL_VERSION.
    """
    batch: list[Buffer] = []
    room_bytes = BATCH_BYTES
    for message in messages:
        whole = message.cast("B") if isinstance(message, memoryview) else message
        for start in range(0, len(whole), BATCH_BYTES):
            piece = whole[start : start + BATCH_BYTES]
            if len(piece) > room_bytes or len(batch) == BATCH_PIECES:
                yield batch
                batch, room_bytes = [], BATCH_BYTES
            batch.append(piece)
            room_bytes -= len(piece)
    if batch:
        yield batch


def on_host(batch: Sequence[Buffer]) -> list[memoryview]:
    views = [piece for piece in batch if isinstance(piece, memoryview)]
    assert len(views) == len(batch), "this link cannot reach a GPU's memory"
    return views
