"""The streams of `streams.py` over gRPC: authentication, TLS, keepalive and size limits."""

import asyncio
import contextlib
import hmac
import os
import re
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, Generic, TypeAlias, TypeVar

import grpc
from google.protobuf.message import DecodeError, Message

from disagg_api.errors import ConfigError
from disagg_api.streams import (
    CopyCall,
    CopyStream,
    FollowCall,
    FollowStream,
    PrefillCall,
    SessionCall,
    Stream,
    StreamEndedError,
    WorkerService,
    WrongTokenError,
)
from disagg_api.v1 import ranks_pb2, weights_pb2
from disagg_api.v1 import worker_pb2 as pb

if TYPE_CHECKING:
    # They need pydantic, which the host of `make gpu-check` may lack.
    from disagg_api.security.certificates import PeerCertificate
    from disagg_api.security.files import Renewed

SERVICE = pb.DESCRIPTOR.services_by_name["Worker"].full_name
LEADER_SERVICE = ranks_pb2.DESCRIPTOR.services_by_name["Leader"].full_name
WEIGHTS_SERVICE = weights_pb2.DESCRIPTOR.services_by_name["Weights"].full_name
TOKEN_VARIABLE = "DISAGG_WORKER_TOKEN"
MAX_MESSAGE_BYTES = 64 << 20
# Neither TCP nor UCX notices a frozen peer. These do, within their sum.
PING_INTERVAL_MS = 1000
# The default of spec.peerTimeout.
PING_TIMEOUT_MS = 3000

# What gRPC says of a connection that ended before HTTP/2 began, and of a failed handshake.
_HUNG_UP = re.compile(
    r"failed to connect.*(socket closed|reset by peer|end of tcp|broken pipe)", re.I
)
_BAD_HANDSHAKE = re.compile(r"failed to connect.*(ssl|tls|verification|peer name)", re.I)

Tls: TypeAlias = "Renewed[PeerCertificate] | None"
In = TypeVar("In", bound=Message)
Out = TypeVar("Out", bound=Message)


def _options(timeout_s: float) -> list[tuple[str, int]]:
    timeout_ms = round(timeout_s * 1000)
    return [
        ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
        ("grpc.max_send_message_length", MAX_MESSAGE_BYTES),
        ("grpc.keepalive_time_ms", PING_INTERVAL_MS),
        ("grpc.keepalive_timeout_ms", timeout_ms),
        # Recent releases time a keepalive ping with this option, and not with the one above.
        ("grpc.http2.ping_timeout_ms", timeout_ms),
        ("grpc.http2.max_pings_without_data", 0),
    ]


def _server_options(timeout_s: float) -> list[tuple[str, int]]:
    return [
        *_options(timeout_s),
        ("grpc.http2.max_ping_strikes", 0),
        # Otherwise a second worker on a busy port would quietly take half of the calls.
        ("grpc.so_reuseport", 0),
    ]


def _channel_options(timeout_s: float) -> list[tuple[str, int]]:
    return [
        *_options(timeout_s),
        ("grpc.enable_http_proxy", 0),
        ("grpc.enable_retries", 0),
        # A shared subchannel would keep backing off after its peer has come back.
        ("grpc.use_local_subchannel_pool", 1),
        # Despite its name, this is the time limit for connecting.
        ("grpc.min_reconnect_backoff_ms", round(timeout_s * 1000)),
    ]


def token_from_environment() -> str:
    token = os.environ.get(TOKEN_VARIABLE, "").strip()
    if not (token and token.isascii() and token.isprintable()):
        raise ConfigError(
            f"set {TOKEN_VARIABLE} to one secret, in printable ASCII, for the router and all "
            "workers of this deployment (`disagg serve` and the operator do that for you)"
        )
    return token


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _parser(kind: type[In]) -> Callable[[bytes], In | DecodeError]:
    """Makes a deserializer that returns its DecodeError, which gRPC would mishandle if raised."""

    def parse(data: bytes) -> In | DecodeError:
        try:
            return kind.FromString(data)
        except DecodeError as error:
            return error

    return parse


class _GrpcStream(Generic[In, Out]):
    """Either end of a call, with gRPC's several ways of ending turned into one."""

    def __init__(self, end: Any, explain: Callable[[str], str] = str) -> None:
        self._end = end
        self._explain = explain

    async def read(self) -> In:
        message: In | DecodeError = await self._guard(self._end.read())
        if isinstance(message, DecodeError):
            raise StreamEndedError("what the peer sent is not a message of this protocol")
        if message is grpc.aio.EOF:  # type: ignore[comparison-overlap]
            raise StreamEndedError("the peer closed the stream")
        return message

    async def write(self, message: Out) -> None:
        await self._guard(self._end.write(message))

    async def _guard(self, operation: Awaitable[Any]) -> Any:
        try:
            return await operation
        except grpc.aio.AioRpcError as error:
            refused = error.code() == grpc.StatusCode.UNAUTHENTICATED
            kind = WrongTokenError if refused else StreamEndedError
            raise kind(self._explain(error.details() or error.code().name)) from None
        except (grpc.aio.BaseError, asyncio.InvalidStateError):
            raise StreamEndedError("the stream has ended") from None
        except asyncio.CancelledError:
            # gRPC also raises this for a call that was closed, in a task that nobody cancelled.
            task = asyncio.current_task()
            if task is not None and task.cancelling():
                raise
            raise StreamEndedError("the stream was closed") from None


class _GrpcCall(_GrpcStream[In, Out]):
    def __init__(
        self, call: Any, explain: Callable[[str], str], on_close: Callable[[], None]
    ) -> None:
        super().__init__(call, explain)
        self._on_close: Callable[[], None] | None = on_close

    def close(self) -> None:
        if self._on_close is not None:
            self._end.cancel()
            self._on_close()
            self._on_close = None


class GrpcDialer:
    """Calls to one address share a connection, which lasts until the last of them is closed."""

    def __init__(
        self, token: str, tls: Tls = None, timeout_s: float = PING_TIMEOUT_MS / 1000
    ) -> None:
        self._tls = tls
        self._options = _channel_options(timeout_s)
        self._metadata = grpc.aio.Metadata(("authorization", f"Bearer {token}"))
        self._channels: dict[str, tuple[grpc.aio.Channel, int]] = {}
        self._closing: set[asyncio.Task[None]] = set()

    def session(self, address: str) -> SessionCall:
        return self._call(address, f"/{SERVICE}/Session", pb.WorkerFrame, pb.RouterFrame)

    def prefill(self, address: str) -> PrefillCall:
        return self._call(address, f"/{SERVICE}/Prefill", pb.PrefillReply, pb.PrefillCall)

    def follow(self, address: str) -> FollowCall:
        method = f"/{LEADER_SERVICE}/Follow"
        return self._call(address, method, ranks_pb2.LeaderFrame, ranks_pb2.FollowerFrame)

    def copy(self, address: str) -> CopyCall:
        method = f"/{WEIGHTS_SERVICE}/Copy"
        return self._call(address, method, weights_pb2.CopyReply, weights_pb2.CopyRequest)

    def _call(
        self, address: str, method: str, incoming: type[In], outgoing: type[Out]
    ) -> _GrpcCall[In, Out]:
        channel, calls = self._channels.get(address) or (self._connect(f"dns:///{address}"), 0)
        self._channels[address] = (channel, calls + 1)
        start: Any = channel.stream_stream(method, outgoing.SerializeToString, _parser(incoming))
        call = start(metadata=self._metadata)
        return _GrpcCall(call, self._explain, lambda: self._release(address))

    def _connect(self, target: str) -> grpc.aio.Channel:
        if self._tls is None:
            return grpc.aio.insecure_channel(target, self._options)
        own = self._tls.current()
        credentials = grpc.ssl_channel_credentials(own.authority, own.key, own.chain)
        # Pods' addresses are not known when their certificate is made.
        name = ("grpc.ssl_target_name_override", own.peer_name)
        return grpc.aio.secure_channel(target, credentials, [*self._options, name])

    def _explain(self, details: str) -> str:
        """Turns gRPC's connection error into advice, guessing where a TLS server gave no reason."""
        if self._tls is None:
            hint = (
                "does only the peer have spec.security.mutualTls?"
                if _HUNG_UP.search(details)
                else ""
            )
        elif "WRONG_VERSION_NUMBER" in details:
            hint = "only this side has spec.security.mutualTls"
        elif _BAD_HANDSHAKE.search(details) or _HUNG_UP.search(details):
            hint = self._tls.problem or (
                "the TLS handshake failed; does the peer have spec.security.mutualTls, "
                "with the same ca.crt and peerName, and a certificate that is in date?"
            )
        else:
            hint = ""
        return f"{hint} ({details})" if hint else details

    def _release(self, address: str) -> None:
        channel, calls = self._channels.pop(address)
        if calls > 1:
            self._channels[address] = (channel, calls - 1)
            return
        closing = asyncio.create_task(channel.close(None))
        self._closing.add(closing)
        closing.add_done_callback(self._closing.discard)


def create_server(
    service: WorkerService,
    token: str,
    host: str,
    port: int,
    tls: Tls = None,
    timeout_s: float = PING_TIMEOUT_MS / 1000,
) -> grpc.aio.Server:
    """A server that is bound but not started, so that more services can be added."""
    handlers = {
        "Session": _handler(service.session, token, pb.RouterFrame, pb.WorkerFrame),
        "Prefill": _handler(service.prefill, token, pb.PrefillCall, pb.PrefillReply),
    }
    server = grpc.aio.server(options=_server_options(timeout_s))
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(SERVICE, handlers)])
    address = join_address(host, port)
    try:
        if tls is None:
            server.add_insecure_port(address)
        else:
            server.add_secure_port(address, _server_credentials(tls))
    except RuntimeError:
        raise ConfigError(
            f"cannot listen on {address}: the port is busy, or the host is not this machine. "
            "Choose another --port or --host"
        ) from None
    return server


def _server_credentials(tls: "Renewed[PeerCertificate]") -> grpc.ServerCredentials:
    def latest() -> grpc.ServerCertificateConfiguration:
        """Returns the current certificate. gRPC calls this on its thread, for each handshake."""
        own = tls.current()
        return grpc.ssl_server_certificate_configuration([(own.key, own.chain)], own.authority)

    return grpc.dynamic_ssl_server_credentials(latest(), latest, require_client_authentication=True)


def add_leader(
    server: grpc.aio.Server, follow: Callable[[FollowStream], Awaitable[None]], token: str
) -> None:
    handlers = {"Follow": _handler(follow, token, ranks_pb2.FollowerFrame, ranks_pb2.LeaderFrame)}
    server.add_generic_rpc_handlers(
        [grpc.method_handlers_generic_handler(LEADER_SERVICE, handlers)]
    )


def add_weights(
    server: grpc.aio.Server, copy: Callable[[CopyStream], Awaitable[None]], token: str
) -> None:
    handlers = {"Copy": _handler(copy, token, weights_pb2.CopyRequest, weights_pb2.CopyReply)}
    server.add_generic_rpc_handlers(
        [grpc.method_handlers_generic_handler(WEIGHTS_SERVICE, handlers)]
    )


def _handler(
    serve: Callable[[Stream[In, Out]], Awaitable[None]],
    token: str,
    incoming: type[In],
    outgoing: type[Out],
) -> Any:
    expected = f"Bearer {token}".encode()

    async def handle(_: object, context: Any) -> None:
        offered = dict(context.invocation_metadata()).get("authorization", "")
        if not hmac.compare_digest(offered.encode(), expected):
            await context.abort(
                grpc.StatusCode.UNAUTHENTICATED,
                f"the worker has another {TOKEN_VARIABLE}: is it part of this deployment?",
            )
        # Left to a first write that is then cancelled, gRPC sends these twice, and no status.
        with contextlib.suppress(grpc.aio.BaseError):  # The caller has gone, as a read will tell.
            await context.send_initial_metadata(())
        await serve(_GrpcStream(context))

    return grpc.stream_stream_rpc_method_handler(
        handle, _parser(incoming), outgoing.SerializeToString
    )
