"""Stand-ins for decode workers: real gRPC, and tokens that are ready before they are due."""

import asyncio
import contextlib
import time
from collections.abc import Sequence

from disagg_api.streams import PrefillStream, SessionStream, StreamEndedError
from disagg_api.v1 import worker_pb2 as pb

# A worker tells a request's stats again when it takes another block.
BLOCK_TOKENS = 16
_STATS = pb.Stats(queue_s=1e-5, prefill_s=1e-4, chunks=1, blocks=8)


class StandIn:
    """Gives a request its first token at once, and the others when told to."""

    def __init__(self, name: str, batch: int, first_token: int) -> None:
        self._info = pb.WorkerInfo(
            incarnation=name,
            role="decode",
            state=pb.WORKER_STATE_READY,
            fingerprint="stand-in",
            max_seq_len=8192,
            max_batch_size=batch,
        )
        self._first_token = first_token
        # By request id: the client's number, which it sends as its seed.
        self.clients: dict[int, int] = {}

    async def session(self, stream: SessionStream) -> None:
        self._stream = stream
        with contextlib.suppress(StreamEndedError):
            await stream.write(pb.WorkerFrame(info=self._info))
            while True:
                frame = await stream.read()
                outputs = [self._start(submit) for submit in frame.submits]
                for request_id in frame.cancels:
                    self.clients.pop(request_id, None)
                await stream.write(self._frame(outputs))

    async def prefill(self, stream: PrefillStream) -> None:
        raise AssertionError("a router opens no transfer session")

    def frames(self, tokens: Sequence[Sequence[int]]) -> list[pb.WorkerFrame]:
        """One for each step. `tokens` is by client and step."""
        frames = []
        for step in range(len(tokens[0])):
            frames.append(frame := self._frame([]))
            for request_id, client in self.clients.items():
                if (client + step) % BLOCK_TOKENS:
                    frame.next_ids.append(request_id)
                    frame.next_token_ids.append(tokens[client][step])
                else:
                    frame.outputs.add(id=request_id, token_ids=[tokens[client][step]], stats=_STATS)
        return frames

    async def send(self, frames: Sequence[pb.WorkerFrame], due: Sequence[float]) -> list[float]:
        """Returns when each was given to gRPC."""
        sent = []
        for frame, at in zip(frames, due, strict=True):
            await asyncio.sleep(at - time.monotonic())
            sent.append(time.monotonic())
            await self._stream.write(frame)
        return sent

    def _start(self, submit: pb.Submit) -> pb.Output:
        output = pb.Output(id=submit.id, token_ids=[self._first_token], stats=_STATS)
        if submit.max_new_tokens == 1:
            output.finish = pb.FINISH_LENGTH
        else:
            self.clients[submit.id] = submit.sampling.seed
        return output

    def _frame(self, outputs: Sequence[pb.Output]) -> pb.WorkerFrame:
        load = pb.WorkerLoad(requests=len(self.clients), kv_total=1 << 16, kv_free=1 << 16)
        return pb.WorkerFrame(load=load, outputs=outputs)
