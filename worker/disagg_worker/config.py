"""The part of the spec that loading and running a model needs, as plain values."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from disagg_worker.core.adapters import LoraLimits
from disagg_worker.core.topology import Shard, Topology

if TYPE_CHECKING:
    from disagg_api.spec import RoleName, Spec
    from disagg_api.spec.role import Parallel
    from disagg_api.spec.speculation import Speculation

# Beyond these, a large model's step takes longer than the host does to launch it.
PREFILL_GRAPH_TOKENS = (32, 64, 128, 192, 256, 384, 512)


@dataclass(frozen=True, slots=True, kw_only=True)
class RuntimeSettings:
    model: str
    revision: str | None
    dtype: str
    quantization: str = "none"
    device: str
    # Never `auto` on cuda.
    kernels: str
    threads: int | None
    max_seq_len: int | None
    max_batch_size: int
    max_batch_tokens: int
    # None leaves it to sizing, since some models need larger blocks than others.
    block_tokens: int | None
    kv_dtype: str
    kv_memory_fraction: float
    kv_max_tokens: int | None
    # The batch sizes at which decode steps are captured as CUDA graphs.
    graph_sizes: tuple[int, ...]
    speculation: "Speculation"
    shard: Shard
    # How many ranks, of any worker and counting this one, share this memory.
    neighbours: int
    kv_host_tokens: int = 0
    # The token counts at which steps with prompts are captured.
    prefill_graph_tokens: tuple[int, ...] = ()
    pairs_with_cpu: bool = False
    disabled_libraries: tuple[str, ...] = ()
    # None if it serves no adapters.
    lora: LoraLimits | None = None

    @classmethod
    def from_spec(cls, spec: "Spec", role: "RoleName", neighbours: int = 1, rank: int = 0) -> Self:
        engine, device = spec.engine_for(role), spec.device_for(role)
        sizes = engine.cuda_graphs.batch_sizes or default_graph_sizes(engine.max_batch_size)
        # Only decode's sizes are checked against its batch.
        sizes = sorted({min(size, engine.max_batch_size) for size in sizes})
        other: RoleName = "decode" if role == "prefill" else "prefill"
        decodes = role == "decode" or spec.takes_both_roles(role)
        has_graphs = engine.cuda_graphs.enabled and device == "cuda"
        lora = LoraLimits(engine.lora.slots, engine.lora.max_rank)
        return cls(
            model=spec.model.name,
            revision=spec.model.revision,
            dtype=spec.model.dtype,
            quantization=spec.model.quantization,
            device=device,
            kernels="triton" if device == "cuda" else engine.kernels,
            disabled_libraries=tuple(engine.disabled_libraries),
            threads=engine.threads,
            max_seq_len=engine.max_seq_len,
            max_batch_size=engine.max_batch_size,
            max_batch_tokens=spec.max_batch_tokens_for(role),
            block_tokens=engine.kv_cache.block_size,
            kv_dtype=engine.kv_cache.dtype,
            kv_memory_fraction=engine.kv_cache.memory_fraction,
            kv_max_tokens=engine.kv_cache.max_tokens,
            graph_sizes=tuple(sizes) if engine.cuda_graphs.enabled and decodes else (),
            speculation=engine.speculation,
            shard=Shard(topology_of(spec.role(role).parallel), rank),
            neighbours=neighbours,
            kv_host_tokens=engine.kv_cache.host_tokens,
            prefill_graph_tokens=PREFILL_GRAPH_TOKENS if has_graphs else (),
            pairs_with_cpu=bool(spec.role(other).replicas) and spec.device_for(other) == "cpu",
            lora=None if spec.model.adapters is None else lora,
        )

    @property
    def interpreted(self) -> bool:
        return self.kernels == "triton" and self.device == "cpu"


def topology_of(parallel: "Parallel") -> Topology:
    return Topology(
        tensor=parallel.tensor,
        pipeline=parallel.pipeline,
        expert=parallel.expert,
        attention_data=parallel.attention_data,
        sharded_embedding=parallel.sharded_embedding,
    )


def default_graph_sizes(max_batch_size: int) -> tuple[int, ...]:
    sizes = (1, 2, 4, *range(8, 128, 8), *range(128, max_batch_size, 64))
    return (*(size for size in sizes if size < max_batch_size), max_batch_size)
