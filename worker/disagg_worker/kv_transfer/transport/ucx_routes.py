"""Finds out which of its transports UCX moves a link's bytes over, and logs it.

An endpoint's lanes would not tell: which of them carries a message depends on its size and on the
memory that it lies in. The tables that UCX prints for an endpoint hold that choice.
"""

import ctypes
import logging
import re

log = logging.getLogger(__name__)

MAX_REMEMBERED_PEERS = 4096
_TITLE = re.compile(r"by ucp_\S+ from ([^|]*)")
_LARGEST_SIZES = re.compile(r"\|\s+\d+\.\.inf \|.*\|(.*)\|")
_RESOURCE = re.compile(r"\w+/[^\s,]+")


class RouteLog:
    """Logs the transport once for each peer, and again when it changes."""

    def __init__(self) -> None:
        self._last: dict[tuple[str, bool, bool], list[str]] = {}

    def note(self, peer: str, description: str, *, sending: bool, on_gpu: bool) -> None:
        used, key = resources_in_use(description, on_gpu=on_gpu), (peer, sending, on_gpu)
        # An endpoint has a table for GPU memory only once it has sent from there.
        if self._last.get(key) == used or not (used or sending):
            return
        if len(self._last) >= MAX_REMEMBERED_PEERS:
            self._last.clear()
        self._last[key] = used
        route = f"{'to' if sending else 'from'} {peer} ({'GPU' if on_gpu else 'host'} memory)"
        if any(name.startswith("tcp/") for name in used):
            log.warning(
                "UCX moves KV %s over TCP (%s), which is far slower than RDMA, NVLink or shared "
                "memory; give the workers an RDMA device, and check UCX_TLS",
                route,
                ", ".join(used),
            )
        else:
            log.info("UCX moves KV %s over %s", route, ", ".join(used) or "an unnamed transport")


def resources_in_use(description: str, *, on_gpu: bool) -> list[str]:
    """Parses which UCX resources, such as `cma/memory`, carry the largest messages."""
    found: list[str] = []
    title = ""
    for line in description.splitlines():
        if heading := _TITLE.search(line):
            title = heading[1]
        elif (row := _LARGEST_SIZES.search(line)) and ("cuda" in title) == on_gpu:
            found = _RESOURCE.findall(row[1]) or found
    return found


def describe_endpoint(handle: int) -> str:
    """Returns the output of `ucp_ep_print_info`, which UCXX has no binding for."""
    libc, text, size = ctypes.CDLL(None), ctypes.c_char_p(), ctypes.c_size_t()
    libc.open_memstream.restype = ctypes.c_void_p
    stream = ctypes.c_void_p(libc.open_memstream(ctypes.byref(text), ctypes.byref(size)))
    if not stream:
        raise OSError("no memory is left to describe an endpoint")
    try:
        try:
            ctypes.CDLL("libucp.so.0").ucp_ep_print_info(ctypes.c_void_p(handle), stream)
        finally:
            libc.fclose(stream)
        return (text.value or b"").decode(errors="replace")
    finally:
        libc.free(text)
