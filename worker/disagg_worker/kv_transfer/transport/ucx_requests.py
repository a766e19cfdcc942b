"""Posts a link's messages through UCX's C interface, and follows them until they end.

A hand-off has a message for each block, and UCXX's request objects would add a quarter to the time
that it takes to copy one.
"""

import ctypes
from collections import deque
from collections.abc import Callable, Sequence
from ctypes import c_char_p, c_int8, c_size_t, c_ssize_t, c_uint64, c_void_p
from typing import Any, TypeAlias

from disagg_worker.kv_transfer.transport.interface import Buffer
from disagg_worker.kv_transfer.transport.tcp import BATCH_BYTES, BATCH_PIECES

TAG = 0
# What each end of a link keeps posted, so that the wire is busy while the event loop is not
# looking. Over shared memory, this is also the most that one poll can copy.
MAX_BYTES_IN_FLIGHT = 4 * BATCH_BYTES
MAX_MESSAGES_IN_FLIGHT = 2 * BATCH_PIECES
_WHOLE_TAG = (1 << 64) - 1
_IN_PROGRESS = 1
# A ucp_request_param_t with no field marked as set, which means contiguous bytes.
_NO_PARAMETERS = ctypes.create_string_buffer(256)

# An address, a size, and the buffer that they lie in.
Piece: TypeAlias = tuple[int, int, Buffer]


class Calls:
    """UCX's C functions. A send or receive returns 0 if done, a negative status, or a request."""

    def __init__(self, array: Callable[[Buffer], Any]) -> None:
        """UCX must be loaded. `array` is UCXX's, which finds the address of any buffer."""
        self.array = array
        ucp = ctypes.CDLL("libucp.so.0")
        message = (c_void_p, c_void_p, c_size_t, c_uint64)
        self.send = ctypes.CFUNCTYPE(c_ssize_t, *message, c_void_p)(("ucp_tag_send_nbx", ucp))
        self.receive = ctypes.CFUNCTYPE(c_ssize_t, *message, c_uint64, c_void_p)(
            ("ucp_tag_recv_nbx", ucp)
        )
        # These are too brief to give up the GIL for.
        self.status = ctypes.PYFUNCTYPE(c_int8, c_void_p)(("ucp_request_check_status", ucp))
        self.free = ctypes.PYFUNCTYPE(None, c_void_p)(("ucp_request_free", ucp))
        self.cancel = ctypes.PYFUNCTYPE(None, c_void_p, c_void_p)(("ucp_request_cancel", ucp))
        self.describe = ctypes.PYFUNCTYPE(c_char_p, c_int8)(("ucs_status_string", ucp))


class Requests:
    """UCX requests in flight, oldest first, each with the buffer that it keeps alive."""

    def __init__(self, calls: Calls) -> None:
        self._calls = calls
        self._in_flight: deque[tuple[int, Buffer]] = deque()
        self._bytes_in_flight = 0

    def locate(self, batch: Sequence[Buffer]) -> list[Piece]:
        array = self._calls.array
        return [(array(buffer).ptr, len(buffer), buffer) for buffer in batch]

    def send(self, endpoint: int, batch: Sequence[Piece]) -> None:
        send = self._calls.send
        for address, size, buffer in batch:
            self._add(send(endpoint, address, size, TAG, _NO_PARAMETERS), buffer)

    def receive(self, worker: int, batch: Sequence[Piece]) -> None:
        receive = self._calls.receive
        for address, size, buffer in batch:
            self._add(receive(worker, address, size, TAG, _WHOLE_TAG, _NO_PARAMETERS), buffer)

    def has_room_for(self, batch: Sequence[Piece]) -> bool:
        """Whether the batch may be posted now. Raises OSError if a request failed."""
        return self.all_done() or (
            len(self._in_flight) + len(batch) <= MAX_MESSAGES_IN_FLIGHT
            and self._bytes_in_flight + sum(size for _, size, _ in batch) <= MAX_BYTES_IN_FLIGHT
        )

    def all_done(self) -> bool:
        """Raises OSError if a request failed."""
        if status := self._release_ended():
            raise self._failure(status)
        return not self._in_flight

    def all_ended(self) -> bool:
        """Whether every request has ended, successfully or not."""
        self._release_ended()
        return not self._in_flight

    def cancel(self, worker: int) -> None:
        """Ends the receives that no message has met. The rest end when the endpoint closes."""
        for request, _ in self._in_flight:
            self._calls.cancel(worker, request)

    def _add(self, posted: int, buffer: Buffer) -> None:
        if posted < 0:
            raise self._failure(posted)
        if posted:
            self._in_flight.append((posted, buffer))
            self._bytes_in_flight += len(buffer)

    def _release_ended(self) -> int:
        """Frees finished requests, and returns the first failure's status, or 0."""
        in_flight, calls, failure = self._in_flight, self._calls, 0
        while in_flight and (status := calls.status(in_flight[0][0])) != _IN_PROGRESS:
            request, buffer = in_flight.popleft()
            calls.free(request)
            self._bytes_in_flight -= len(buffer)
            failure = failure or status
        return failure

    def _failure(self, status: int) -> OSError:
        return OSError(self._calls.describe(status).decode())
