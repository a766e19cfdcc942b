"""ctypes bindings to the CUDA driver API, for use without torch, which takes seconds to import.

A process uses one GPU, the first unless `select_gpu` says otherwise. CUDA's current device belongs
to a thread and starts as the first, so each thread must select the process's before it uses CUDA.
"""

import ctypes
import functools
from collections.abc import Sequence

from disagg_api.errors import ConfigError

LIBRARY = "libcuda.so.1"
_NON_BLOCKING = 1
_NATIVE_ATOMIC_SUPPORTED = 3

_CAUSES = {
    803: "libcuda is not of the kernel driver's version",
    804: "this GPU cannot use the forward compatibility libraries",
}

_selected = 0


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


def supported_cuda() -> tuple[int, int]:
    """Returns the newest CUDA version that runs here, without initializing the driver. With the
    forward compatibility libraries it is theirs, where the kernel's driver would say less."""
    version = ctypes.c_int()
    _call("cuDriverGetVersion", ctypes.byref(version))
    return version.value // 1000, version.value % 1000 // 10


def select_gpu(index: int) -> None:
    """Chooses this process's GPU among the visible ones, before any thread has used CUDA."""
    global _selected
    _selected = index


def selected_gpu() -> int:
    return _selected


def total_memory_bytes() -> int:
    size = ctypes.c_size_t()
    _call("cuDeviceTotalMem_v2", ctypes.byref(size), _device(_selected))
    return size.value


def used_memory_bytes() -> int:
    """Returns what all processes hold of the GPU. Needs a current context, and raises OSError."""
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    _use("cuMemGetInfo_v2", ctypes.byref(free), ctypes.byref(total))
    return total.value - free.value


def has_atomics_to(peer: int) -> bool:
    """Whether kernels can use atomics on that GPU's memory, as over NVLink and not over PCIe."""
    value, devices = ctypes.c_int(), (_device(_selected), _device(peer))
    _use("cuDeviceGetP2PAttribute", ctypes.byref(value), _NATIVE_ATOMIC_SUPPORTED, *devices)
    return bool(value.value)


def enter_context() -> None:
    """Makes this process's GPU the calling thread's current device, for torch, UCX and NIXL."""
    _call("cuCtxSetCurrent", _primary_context(_selected))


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
def _primary_context(index: int) -> ctypes.c_void_p:
    context = ctypes.c_void_p()
    _call("cuDevicePrimaryCtxRetain", ctypes.byref(context), _device(index))
    return context


def _device(index: int) -> ctypes.c_int:
    device = ctypes.c_int()
    _call("cuInit", 0)
    _call("cuDeviceGet", ctypes.byref(device), index)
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
        cause = f": {_CAUSES[status]}" if status in _CAUSES else ""
        raise NoGpuError(f"{function} gives CUDA error {status}{cause}")
