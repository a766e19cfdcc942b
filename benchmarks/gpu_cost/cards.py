"""NVIDIA's published peaks, dense, and the roofline time that follows from them."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: tuple[int, int]
    multiprocessors: int
    memory_bytes_per_s: float
    # NVLink, in one direction.
    link_bytes_per_s: float
    flop_per_s: Mapping[str, float]


H100 = Gpu("H100", (9, 0), 132, 3.35e12, 450e9, {"fp32": 67e12, "16-bit": 989e12, "fp8": 1979e12})
B200 = Gpu("B200", (10, 0), 148, 7.7e12, 900e9, {"fp32": 75e12, "16-bit": 2250e12, "fp8": 4500e12})
GPUS = (H100, B200)


@dataclass(frozen=True)
class Launch:
    kernel: str
    memory_bytes: float = 0
    flop: float = 0
    precision: str = "16-bit"
    # Those that have work. A library chooses its own grid, which is not known here.
    programs: float | None = None
    link_bytes: float = 0
    # Of paged attention: the KV that it reads, and split-KV's float32 parts.
    kv_bytes: float = 0
    partial_bytes: float = 0

    def seconds(self, gpu: Gpu) -> float:
        return max(
            self.flop / gpu.flop_per_s[self.precision],
            self.memory_bytes / gpu.memory_bytes_per_s,
            self.link_bytes / gpu.link_bytes_per_s,
        )
