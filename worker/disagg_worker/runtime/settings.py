"""The part of the spec that loading and running a model needs, as plain values."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

if TYPE_CHECKING:
    from disagg_api.spec import RoleName, Spec


@dataclass(frozen=True, slots=True, kw_only=True)
class RuntimeSettings:
    model: str
    revision: str | None
    dtype: str
    device: str
    # Never `auto` on cuda.
    kernels: str
    threads: int | None
    max_seq_len: int | None
    max_batch_size: int
    max_batch_tokens: int
    block_tokens: int
    kv_dtype: str
    kv_memory_fraction: float
    kv_max_tokens: int | None
    # The batch sizes at which decode steps are captured, with the triton kernels.
    graph_sizes: tuple[int, ...]
    # Workers that share this machine's memory, this one included.
    neighbours: int

    @classmethod
    def from_spec(cls, spec: "Spec", role: "RoleName", neighbours: int = 1) -> Self:
        engine, device = spec.engine_for(role), spec.device_for(role)
        sizes = engine.cuda_graphs.batch_sizes or default_graph_sizes(engine.max_batch_size)
        return cls(
            model=spec.model.name,
            revision=spec.model.revision,
            dtype=spec.model.dtype,
            device=device,
            kernels="triton" if device == "cuda" else engine.kernels,
            threads=engine.threads,
            max_seq_len=engine.max_seq_len,
            max_batch_size=engine.max_batch_size,
            max_batch_tokens=engine.max_batch_tokens,
            block_tokens=engine.kv_cache.block_size,
            kv_dtype=engine.kv_cache.dtype,
            kv_memory_fraction=engine.kv_cache.memory_fraction,
            kv_max_tokens=engine.kv_cache.max_tokens,
            graph_sizes=tuple(sizes) if engine.cuda_graphs.enabled and role == "decode" else (),
            neighbours=neighbours,
        )

    @property
    def interpreted(self) -> bool:
        return self.kernels == "triton" and self.device == "cpu"


def default_graph_sizes(max_batch_size: int) -> tuple[int, ...]:
    sizes = (1, 2, 4, *range(8, 128, 8), *range(128, max_batch_size, 64))
    return (*(size for size in sizes if size < max_batch_size), max_batch_size)
