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
    kernels: str
    threads: int | None
    max_seq_len: int | None
    max_batch_size: int
    max_batch_tokens: int
    block_tokens: int
    kv_dtype: str
    kv_memory_fraction: float
    kv_max_tokens: int | None
    # Workers that share this machine's memory, this one included.
    neighbours: int

    @classmethod
    def from_spec(cls, spec: "Spec", role: "RoleName", neighbours: int = 1) -> Self:
        engine = spec.engine_for(role)
        return cls(
            model=spec.model.name,
            revision=spec.model.revision,
            dtype=spec.model.dtype,
            kernels=engine.kernels,
            threads=engine.threads,
            max_seq_len=engine.max_seq_len,
            max_batch_size=engine.max_batch_size,
            max_batch_tokens=engine.max_batch_tokens,
            block_tokens=engine.kv_cache.block_size,
            kv_dtype=engine.kv_cache.dtype,
            kv_memory_fraction=engine.kv_cache.memory_fraction,
            kv_max_tokens=engine.kv_cache.max_tokens,
            neighbours=neighbours,
        )
