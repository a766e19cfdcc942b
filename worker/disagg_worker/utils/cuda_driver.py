"""The few things asked of NVIDIA's driver without torch, which takes seconds to import.

A worker uses the first GPU that CUDA_VISIBLE_DEVICES leaves it.
"""

import ctypes
import functools
from collections.abc import Sequence

from disagg_api.errors import ConfigError

LIBRARY = "libcuda.so.1"
_NON_BLOCKING = 1


class NoGpuError(ConfigError):
    def __init__(self, reason: str) -> None:
        super().__init__(
            f"engine.device: cuda needs an NVIDIA GPU, and there is none to use ({reason}); "
            "give the worker a GPU, or set it to cpu (with several ranks, cuda is the default)"
        )
        self.reason = reason


def gpu_count() -> int:
    """It starts the driver, which then no longer looks at CUDA_VISIBLE_DEVICES."""
    count = ctypes.c_int()
    _call("cuInit", 0)
    _call("cuDeviceGetCount", ctypes.byref(count))
    return count.value


def total_memory_bytes() -> int:
    size = ctypes.c_size_t()
    _call("cuDeviceTotalMem_v2", ctypes.byref(size), _first_device())
    return size.value


def enter_context() -> None:
    """Gives this thread the context that torch uses. Torch does that for itself; UCX does not."""
    _call("cuCtxSetCurrent", _primary_context())


def allocate(size_bytes: int) -> int:
    """This and `copy` need `enter_context`, and raise OSError."""
    address = ctypes.c_uint64()
    _use("cuMemAlloc_v2", ctypes.byref(address), ctypes.c_size_t(size_bytes))
    return address.value


def free(address: int) -> None:
    _use("cuMemFree_v2", ctypes.c_uint64(address))


def copy(copies: Sequence[tuple[int, int, int]]) -> None:
    """Each move is a destination, a source and a size. It waits for them, and for no step."""
    stream = _copy_stream()
    try:
        for destination, source, size_bytes in copies:
            addresses = ctypes.c_uint64(destination), ctypes.c_uint64(source)
            _use("cuMemcpyDtoDAsync_v2", *addresses, ctypes.c_size_t(size_bytes), stream)
    finally:
        _use("cuStreamSynchronize", stream)


@functools.cache
def _copy_stream() -> ctypes.c_void_p:
    least, greatest, stream = ctypes.c_int(), ctypes.c_int(), ctypes.c_void_p()
    _use("cuCtxGetStreamPriorityRange", ctypes.byref(least), ctypes.byref(greatest))
    _use("cuStreamCreateWithPriority", ctypes.byref(stream), _NON_BLOCKING, greatest)
    return stream


@functools.cache
def _primary_context() -> ctypes.c_void_p:
    context = ctypes.c_void_p()
    _call("cuDevicePrimaryCtxRetain", ctypes.byref(context), _first_device())
    return context


def _first_device() -> ctypes.c_int:
    device = ctypes.c_int()
    _call("cuInit", 0)
    _call("cuDeviceGet", ctypes.byref(device), 0)
    return device


def _use(function: str, *arguments: object) -> None:
    """For a driver that is known to work."""
    if status := ctypes.CDLL(LIBRARY)[function](*arguments):
        raise OSError(f"{function} gives CUDA error {status}")


def _call(function: str, *arguments: object) -> None:
    try:
        status = ctypes.CDLL(LIBRARY)[function](*arguments)
    except OSError:
        raise NoGpuError("NVIDIA's driver is not installed") from None
    if status:
        raise NoGpuError(f"{function} gives CUDA error {status}")
