"""The GPU that the kernels run on, and the limits that size their launches."""

from dataclasses import dataclass

import torch
import triton  # type: ignore[import-untyped]

from disagg_api.errors import ConfigError

# The least side of a tile that `tl.dot` takes.
LEAST_TILE = 16


@dataclass(frozen=True, slots=True)
class Card:
    multiprocessors: int
    # The most that one program may use.
    shared_bytes: int
    has_fp8: bool
    # Its compute capability's first number: 9 for Hopper, and 10 for Blackwell.
    major: int = 9


# Shared memory as on H100 and B200. The interpreter runs programs one by one, so it is given just
# enough multiprocessors to make it split long contexts.
STAND_IN = Card(multiprocessors=8, shared_bytes=227 * 1024, has_fp8=True)


def tile_side(count: int) -> int:
    """The smallest tile side that holds `count`."""
    return int(max(triton.next_power_of_2(count), LEAST_TILE))


def describe(device: torch.device) -> Card:
    if device.type != "cuda":
        return STAND_IN
    gpu = torch.cuda.get_device_properties(device)
    limits = triton.runtime.driver.active.utils.get_device_properties(device.index)
    has_fp8 = (gpu.major, gpu.minor) >= (8, 9)
    return Card(gpu.multi_processor_count, limits["max_shared_mem"], has_fp8, gpu.major)


def default_device() -> torch.device:
    if triton.knobs.runtime.interpret:
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise ConfigError(
            "engine.kernels: triton needs an NVIDIA GPU and a CUDA build of torch, and this "
            "worker has none to use; give it a GPU, or choose cpu"
        )
    return torch.device("cuda", torch.cuda.current_device())
