"""ctypes bindings to the CUDA driver API, for use without torch, which takes seconds to import.

A worker uses the first GPU in CUDA_VISIBLE_DEVICES.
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
    """Counts the GPUs. This initializes the driver, which freezes CUDA_VISIBLE_DEVICES."""
    count = ctypes.c_int()
    _call("cuInit", 0)
    _call("cuDeviceGetCount", ctypes.byref(count))
    return count.value


def total_memory_bytes() -> int:
    size = ctypes.c_size_t()
    _call("cuDeviceTotalMem_v2", ctypes.byref(size), _first_device())
    return size.value


def enter_context() -> None:
    """Makes the primary CUDA context current on this thread, which UCX does not do for itself."""
    _call("cuCtxSetCurrent", _primary_context())


def allocate(size_bytes: int) -> int:
    """Allocates device memory. Needs `enter_context`, and raises OSError."""
    address = ctypes.c_uint64()
    _use("cuMemAlloc_v2", ctypes.byref(address), ctypes.c_size_t(size_bytes))
    return address.value


def free(address: int) -> None:
    _use("cuMemFree_v2", ctypes.c_uint64(address))


def copy(copies: Sequence[tuple[int, int, int]]) -> None:
    """Runs (destination, source, size) device copies on a side stream, and waits for them."""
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
    """Calls the driver after start-up, when a failure is an OSError and not a missing GPU."""
    if status := ctypes.CDLL(LIBRARY)[function](*arguments):
        raise OSError(f"{function} gives CUDA error {status}")


def _call(function: str, *arguments: object) -> None:
    try:
        status = ctypes.CDLL(LIBRARY)[function](*arguments)
    except OSError:
        raise NoGpuError("NVIDIA's driver is not installed") from None
    if status:
        raise NoGpuError(f"{function} gives CUDA error {status}")
