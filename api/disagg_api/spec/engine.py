"""How a worker runs the model."""

from typing import Annotated, Literal

from pydantic import Field

from disagg_api.spec.base import MAX_TOKENS, Duration, Section, seconds
from disagg_api.spec.disk import Disk
from disagg_api.spec.lora import Lora
from disagg_api.spec.speculation import Speculation

DEFAULT_BATCH_TOKENS = 2048
# Each chunk reads every expert's weights and expands MLA's whole prefix again, and a prefill worker
# has no streams that a long step would hold up.
GPU_PREFILL_BATCH_TOKENS = 8192


class KvCache(Section):
    """The pool of KV blocks in each worker."""

    block_size: Literal[8, 16, 32, 64, 128, 256] | None = None
    """Tokens in a block. Default: 16, or 32 for MLA on a GPU, or the least that the model can use.
    The roles may differ, but equal sizes hand off without a copy. Recurrent state needs 16."""
    dtype: Literal["auto", "bfloat16", "float32", "fp8"] = "auto"
    """The precision of cached keys and values. `auto` follows the model. `fp8` is E4M3, with the
    checkpoint's scales if it has any."""
    memory_fraction: float = Field(0.85, gt=0, le=1)
    """The most that the pool takes of the memory that is left once the weights are loaded."""
    max_tokens: int | None = Field(None, ge=16, le=MAX_TOKENS)
    """The pool's size, or each rank's with `attentionData`. Default on a GPU: all that
    `memoryFraction` allows. On the CPU: 32768, or the longest sequence if that is more."""
    prefix_reuse: bool = True
    """Keep the blocks of finished requests for later prompts that start the same way."""
    host_tokens: int = Field(0, ge=0, le=1 << 24)
    """The size of a tier in host memory, or each rank's with `attentionData`. Blocks that the pool
    evicts are saved there, and restored for a prompt that starts with them. 0 is no tier."""
    disk: Disk | None = None


class CudaGraphs(Section):
    """With the `triton` kernels, decode steps are recorded at start-up and replayed."""

    enabled: bool = True
    """Without graphs, every kernel of every step is launched from Python."""
    batch_sizes: list[Annotated[int, Field(ge=1, le=4096)]] | None = Field(
        None, min_length=1, max_length=128
    )
    """A step is padded to the next of these sizes, and one beyond them all uses no graph.
    Default: 1, 2, 4, multiples of 8 up to 128 and of 64 beyond, and `maxBatchSize`."""


class Engine(Section):
    """How a worker runs the model."""

    device: Literal["auto", "cpu", "cuda"] = "auto"
    """Under `disagg serve`, `auto` is cuda if the machine has a GPU that torch can use. Elsewhere
    it is cuda for a role with several ranks or whose template asks for a GPU, and else cpu."""
    kernels: Literal["auto", "cpu", "reference", "triton"] = "auto"
    """`auto` is `triton` on cuda. On the CPU it is `cpu` if that library was built, and logs if
    not. `reference` is plain torch. `triton` on the CPU is interpreted, slowly, for checking."""
    disabled_libraries: list[Literal["flashinfer", "cudnn", "flash-attention", "cublas"]] = Field(
        [], max_length=4
    )
    """Libraries whose GPU kernels are not to be tried, named as in `/status`. Without `cublas`,
    quantized weights stay on our own kernel."""
    threads: int | None = Field(None, ge=1, le=1024)
    """Compute threads in a CPU worker, which a pod's ranks divide. Default: the cores that
    it may use."""
    max_seq_len: int | None = Field(None, ge=2, le=MAX_TOKENS)
    """The longest prompt plus answer. Default: the model's limit, or the pool's if that is less."""
    max_batch_size: int = Field(64, ge=1, le=4096)
    """Requests that a worker runs at once, over all its ranks."""
    max_transfers: int = Field(32, ge=1, le=4096)
    """Hand-offs that a decode worker has queued at prefill or under way, apart from its batch."""
    max_batch_tokens: int | None = Field(None, ge=1, le=1 << 20)
    """The most tokens computed in one step; fewer if they would take over a second (down to 256) or
    a quarter of `stallTimeout`. Longer prompts are computed in chunks. Default: 8192 for prefill
    workers on GPUs, and otherwise 2048."""
    time_between_tokens: Duration | None = None
    """The target for a step with running streams, which takes only as much of prompts as fits in
    it. Default: 1.7 times such a step with no prompt. It is less for a large batch, and more while
    short prompts queue."""
    chunking: Literal["firstCome", "equalShare"] = "firstCome"
    """How prompts share a step: one after another in their fair order, or in equal numbers of
    tokens."""
    admission: Literal["preempt", "reserve"] = "preempt"
    """`preempt` fills the pool, and pauses a request when it runs out. `reserve` starts
    a request only when blocks for its whole `max_tokens` are free, so none is ever paused."""
    overlap: bool = True
    """Plan and launch each step while the one before it still runs. It changes no token."""
    kv_cache: KvCache = KvCache.model_validate({})
    cuda_graphs: CudaGraphs = CudaGraphs.model_validate({})
    speculation: Speculation = Speculation.model_validate({})
    lora: Lora = Lora.model_validate({})
    batch_gate: int | None = Field(None, ge=1, le=1 << 16)
    """For benchmarks: a decode worker holds its first step until this many requests have their
    prompts' KV, and again whenever it has run empty."""
    transport: Literal["auto", "ucx", "nixl", "tcp"] = "auto"
    """What carries the KV cache. `auto` is `ucx`, or `tcp` with a warning where UCX is not
    installed. `nixl` needs that extra."""
    stall_timeout: Duration = "60s"
    """A worker with work and no progress for this long fails its requests and its liveness."""
    load_timeout: Duration = "15m"
    """A starting worker whose progress text stays the same for this long exits. The wait for a
    group's other pods does not count."""
    drain_timeout: Duration = "20s"
    """After SIGTERM, how long a worker goes on with its requests before it gives them back.
    From half of this time, begun answers move to workers that have room."""
    max_drain_timeout: Duration = "1h"
    """On a cluster, how long after SIGTERM a worker stays for the begun answers that no
    other worker could take."""

    @property
    def load_timeout_s(self) -> float:
        return seconds(self.load_timeout)

    @property
    def stall_timeout_s(self) -> float:
        return seconds(self.stall_timeout)

    @property
    def time_between_tokens_s(self) -> float | None:
        return seconds(self.time_between_tokens) if self.time_between_tokens else None
