"""The protocol as router and worker logic see it: typed streams, with no gRPC in sight.

`rpc.py` implements these over gRPC. Tests can put a lossy network in its place.
"""

from typing import Protocol, TypeAlias, TypeVar

from disagg_api.errors import Code, RequestError
from disagg_api.v1 import ranks_pb2, weights_pb2
from disagg_api.v1 import worker_pb2 as pb

# How often a worker lists a session's requests in `WorkerFrame.alive_ids`.
ROLL_CALL_S = 10.0

Incoming = TypeVar("Incoming", covariant=True)
Outgoing = TypeVar("Outgoing", contravariant=True)


class StreamEndedError(Exception):
    """The peer closed the stream, died, froze or refused us. The message says which."""


class WrongTokenError(StreamEndedError):
    """The peer belongs to another deployment."""


class Stream(Protocol[Incoming, Outgoing]):
    """A bidirectional, ordered stream. One task may read while one other task writes."""

    async def read(self) -> Incoming:
        """Raises StreamEndedError. Cancelling a read may end the stream."""

    async def write(self, message: Outgoing) -> None:
        """Raises StreamEndedError. Cancelling a write may end the stream."""


class Call(Stream[Incoming, Outgoing], Protocol):
    """The caller's end of a stream. The other end closes when its handler returns."""

    def close(self) -> None: ...


SessionCall: TypeAlias = Call[pb.WorkerFrame, pb.RouterFrame]
PrefillCall: TypeAlias = Call[pb.PrefillReply, pb.PrefillCall]
SessionStream: TypeAlias = Stream[pb.RouterFrame, pb.WorkerFrame]
PrefillStream: TypeAlias = Stream[pb.PrefillCall, pb.PrefillReply]
FollowCall: TypeAlias = Call[ranks_pb2.LeaderFrame, ranks_pb2.FollowerFrame]
FollowStream: TypeAlias = Stream[ranks_pb2.FollowerFrame, ranks_pb2.LeaderFrame]
CopyCall: TypeAlias = Call[weights_pb2.CopyReply, weights_pb2.CopyRequest]
CopyStream: TypeAlias = Stream[weights_pb2.CopyRequest, weights_pb2.CopyReply]


class Dialer(Protocol):
    """Opens streams to `host:port`. A failure to connect shows at the first read or write."""

    def session(self, address: str) -> SessionCall: ...

    def prefill(self, address: str) -> PrefillCall: ...


class WorkerService(Protocol):
    """A handler is cancelled, or its next read fails, when the caller goes away."""

    async def session(self, stream: SessionStream) -> None: ...

    async def prefill(self, stream: PrefillStream) -> None: ...


def error_to_wire(error: RequestError) -> pb.Error:
    return pb.Error(code=error.code.value, message=error.message, param=error.param or "")


def error_from_wire(error: pb.Error) -> RequestError:
    try:
        return RequestError(Code(error.code), error.message, error.param or None)
    except ValueError:
        # Nothing says that the request is at fault, so another worker may take it.
        return RequestError(Code.WORKER_LOST, f"an unknown error, {error.code!r}: {error.message}")
