"""Classifies CUDA and NCCL errors: out of memory, which a smaller step survives, or a lost GPU."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

# Torch, cuBLAS and Triton each raise a RuntimeError of their own wording.
_CUDA_ERROR = re.compile(r"CUDA (driver )?error|CUBLAS_STATUS|Triton Error \[CUDA\]")
_NCCL_ERROR = re.compile(r"NCCL (error|Error|communicator)")
# Memory can also run out beside torch's allocator: for the context, a kernel, a graph or cuBLAS.
_NO_MEMORY = re.compile(r"out of memory|CUBLAS_STATUS_ALLOC_FAILED|DefaultCPUAllocator")
# After these, every later CUDA call in the process fails.
_STICKY = re.compile(
    r"CUDA.*(illegal|misaligned|launch fail|device-side assert|invalid program counter|ECC)"
)


class DeviceError(Exception):
    """After most CUDA errors every later call fails too, and only a new process recovers."""


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError) or bool(_NO_MEMORY.search(str(error)))


def is_sticky(error: Exception) -> bool:
    return bool(_STICKY.search(str(error)))


@contextmanager
def device_failures() -> Iterator[None]:
    """Turns CUDA's RuntimeErrors into MemoryError or DeviceError."""
    try:
        yield
    except RuntimeError as error:
        import torch  # Not above: the worker's main module must load without it.

        reason = str(error).partition("\n")[0]
        if in_nccl := _NCCL_ERROR.search(reason):
            # Its cause comes on later lines, and then perhaps torch's C++ stack.
            reason = " ".join(str(error).partition("\nException raised from")[0].split())
        if isinstance(error, torch.OutOfMemoryError) or _NO_MEMORY.search(reason):
            raise MemoryError(reason) from error
        if in_nccl:
            raise DeviceError(
                f"NCCL failed ({reason}), so the worker ends and its requests move to others"
            ) from error
        if _CUDA_ERROR.search(reason):
            raise DeviceError(
                f"the GPU failed ({reason}), so the worker ends and its requests move to others; "
                "if it happens again, look for Xid errors in the node's kernel log"
            ) from error
        raise
