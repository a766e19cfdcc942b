"""The DisaggDeployment: one strict schema for a laptop and a cluster.

The CRD is generated from these classes, so a docstring here is what `kubectl explain` prints.
"""

import re
from typing import Annotated, Any, Literal, Self, TypeAlias

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator
from pydantic.alias_generators import to_camel

from disagg_api.errors import ConfigError

GROUP = "serving.disagg.dev"
VERSION = "v1alpha1"
KIND = "DisaggDeployment"

RoleName: TypeAlias = Literal["prefill", "decode"]
ROLES: tuple[RoleName, ...] = ("prefill", "decode")
MAX_TOKENS = 1 << 30

# A pod's controller-revision-hash label holds 63 characters, and for the last group of a
# LeaderWorkerSet it is "<name>-prefill-<7 of revision>-999-<10 of hash>".
MAX_NAME_LENGTH = 32
NAME_PATTERN = "[a-z]([-a-z0-9]*[a-z0-9])?"
NAME_RULE = (
    f"metadata.name: use at most {MAX_NAME_LENGTH} lower-case letters, digits and hyphens, from a "
    "letter to a letter or digit, as the names of the Service and the pods are made from it"
)

_DURATION = re.compile(r"([0-9]{1,6}(?:\.[0-9]{1,3})?)(ms|s|m|h)")
DURATION_PATTERN = f"^{_DURATION.pattern}$"
DURATION_RULE = "write a positive number and a unit, such as 500ms, 60s, 5m or 1h"
_GPU_RESOURCE = re.compile(r"nvidia\.com/(gpu|mig-).*")
_UNIT_S = {"ms": 0.001, "s": 1.0, "m": 60.0, "h": 3600.0}


def check_name(name: str) -> None:
    """Refuses a deployment's name that would not work on a cluster."""
    if len(name) > MAX_NAME_LENGTH or not re.fullmatch(NAME_PATTERN, name):
        raise ConfigError(NAME_RULE)


def seconds(duration: str) -> float:
    match = _DURATION.fullmatch(duration)
    if match is None or float(match[1]) == 0:
        raise ValueError(DURATION_RULE)
    return float(match[1]) * _UNIT_S[match[2]]


def _checked_duration(duration: str) -> str:
    seconds(duration)
    return duration


Duration: TypeAlias = Annotated[
    str,
    AfterValidator(_checked_duration),
    Field(json_schema_extra={"pattern": DURATION_PATTERN, "maxLength": 16}),
]
ObjectName: TypeAlias = Annotated[
    str, Field(max_length=253, pattern=r"^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$")
]
Name: TypeAlias = Annotated[str, Field(min_length=1, max_length=1024)]


class Section(BaseModel):
    model_config = ConfigDict(
        alias_generator=to_camel, extra="forbid", frozen=True, use_attribute_docstrings=True
    )

    def as_written(self) -> dict[str, Any]:
        """Without defaults, which would turn into overrides in a role's `engine`."""
        return self.model_dump(mode="json", by_alias=True, exclude_unset=True)


class TokenSecret(Section):
    """On a cluster, the Secret that holds a hub token, for a gated or private model."""

    name: ObjectName
    """A Secret in the deployment's namespace."""
    key: str = Field("token", max_length=253, pattern=r"^[-._a-zA-Z0-9]+$")
    """The key of the token in that Secret."""


class ModelCache(Section):
    """On a cluster, the volume at /models, which keeps downloads. Default: one for each pod."""

    claim_name: ObjectName
    """A PersistentVolumeClaim that all pods can mount. `model.name` may be a folder on it."""


class Model(Section):
    """The model to serve."""

    name: Name
    """A Hugging Face hub id, or a folder with config.json, a tokenizer and safetensors files."""
    revision: Name | None = None
    """The hub branch, tag or commit. Default: main."""
    served_name: Name | None = None
    """The name that clients put in `model`. Default: `name`."""
    dtype: Literal["auto", "bfloat16", "float32"] = "auto"
    """The precision of the weights. `auto` keeps bfloat16, and widens float16 to float32."""
    token_secret: TokenSecret | None = None
    cache: ModelCache | None = None


class KvCache(Section):
    """The pool of KV blocks in each worker."""

    block_size: Literal[8, 16, 32, 64, 128, 256] = 16
    """Tokens in a block. The roles may differ, but equal sizes hand off without a copy."""
    dtype: Literal["auto", "bfloat16", "float32", "fp8"] = "auto"
    """The precision of cached keys and values. `auto` follows the model. `fp8` is E4M3, unscaled,
    and the `cpu` kernels lack it."""
    memory_fraction: float = Field(0.85, gt=0, le=1)
    """The most that the pool takes of the memory that is left once the weights are loaded."""
    max_tokens: int | None = Field(None, ge=16, le=MAX_TOKENS)
    """The pool's size. Default on a GPU: all that `memoryFraction` allows. On the CPU: 32768, or
    the longest sequence if that is more."""
    prefix_reuse: bool = True
    """Keep the blocks of finished requests for later prompts that start the same way."""


class CudaGraphs(Section):
    """With the `triton` kernels, decode steps are recorded at start-up and replayed."""

    enabled: bool = True
    """Without graphs, every kernel of every step is launched from Python."""
    batch_sizes: list[Annotated[int, Field(ge=1, le=4096)]] | None = Field(
        None, min_length=1, max_length=128
    )
    """A step is padded to the next of these sizes, and one beyond them all uses no graph.
    Default: 1, 2, 4, multiples of 8 up to 128 and of 64 beyond, and `maxBatchSize`."""


class Speculation(Section):
    """Speculative decoding."""

    method: Literal["none"] = "none"
    """The drafter. This release has none."""
    draft_tokens: int = Field(3, ge=1, le=16)
    """Tokens to draft in each step, when there is a drafter."""
    model: Name | None = None
    """The draft model or head, for a drafter that needs one."""
    acceptance: Literal["exact", "rejection", "relaxed"] = "exact"
    """How drafts are verified, when there is a drafter."""


class Engine(Section):
    """How a worker runs the model."""

    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`auto` is cuda for a role with several ranks or whose template asks for a GPU, else cpu."""
    kernels: Literal["auto", "cpu", "reference", "triton"] = "auto"
    """`auto` is `triton` on cuda. On the CPU it is `cpu` if that library was built, and logs if
    not. `reference` is plain torch. `triton` on the CPU is interpreted, slowly, for checking."""
    threads: int | None = Field(None, ge=1, le=1024)
    """Compute threads in a CPU worker. Default: the cores that it may use."""
    max_seq_len: int | None = Field(None, ge=2, le=MAX_TOKENS)
    """The longest prompt plus answer. Default: the model's limit, or the pool's if that is less."""
    max_batch_size: int = Field(64, ge=1, le=4096)
    """Requests that a worker runs at once."""
    max_batch_tokens: int = Field(2048, ge=1, le=1 << 20)
    """The most tokens computed in one step; fewer if they would take over a quarter of
    `stallTimeout`. Longer prompts are computed in chunks."""
    chunking: Literal["firstCome", "equalShare"] = "firstCome"
    """How prompts share a step: in order of arrival, or in equal numbers of tokens."""
    admission: Literal["preempt", "reserve"] = "preempt"
    """`preempt` fills the pool, and pauses the newest request when it runs out. `reserve` starts
    a request only when blocks for its whole `max_tokens` are free, so none is ever paused."""
    overlap: bool = True
    """Plan and launch each step while the one before it still runs. It changes no token."""
    kv_cache: KvCache = KvCache.model_validate({})
    cuda_graphs: CudaGraphs = CudaGraphs.model_validate({})
    speculation: Speculation = Speculation.model_validate({})
    transport: Literal["ucx", "tcp"] = "ucx"
    """What carries the KV cache. `tcp` is for platforms without UCX."""
    stall_timeout: Duration = "60s"
    """A worker with work and no progress for this long fails its requests and its liveness."""
    drain_timeout: Duration = "20s"
    """After SIGTERM, how long a worker goes on with its requests before it gives them back."""

    @property
    def stall_timeout_s(self) -> float:
        return seconds(self.stall_timeout)


class Parallel(Section):
    """How one worker's model is spread over ranks."""

    tensor: int = Field(1, ge=1, le=1024)
    """Ranks in a worker, one for each GPU."""
    expert: int = Field(1, ge=1, le=1024)
    """Groups that those ranks form to share out the experts. Must divide `tensor`."""
    attention_data: bool = False
    """Give each rank whole requests for attention, and not a share of the heads."""


class Role(Section):
    """The workers of one role."""

    replicas: int = Field(1, ge=0, le=1000)
    """Workers. With 0 for prefill, decode workers compute their own prompts."""
    parallel: Parallel = Parallel.model_validate({})
    nodes: int = Field(1, ge=1, le=128)
    """Pods in a worker's LeaderWorkerSet group. Must divide `parallel.tensor`."""
    engine: Engine = Engine.model_validate({})
    """Overrides `spec.engine` for this role, field by field."""
    template: dict[str, Any] = {}
    """A pod template, merged over the one that the operator makes. Its container is `worker`."""

    @property
    def asks_for_gpu(self) -> bool:
        """Whether the template gives the worker a GPU. The operator reports a malformed one."""
        match self.template:
            case {"spec": {"containers": [*containers]}}:
                return any(map(_is_worker_with_gpu, containers))
        return False


def _is_worker_with_gpu(container: object) -> bool:
    match container:
        case {"name": "worker", "resources": {"limits": {**limits}}}:
            asked = (name for name, count in limits.items() if count not in (None, 0, "0"))
            return any(_GPU_RESOURCE.fullmatch(str(name)) for name in asked)
    return False


class Router(Section):
    """The OpenAI-compatible front end."""

    replicas: int = Field(1, ge=1, le=100)
    """Router pods."""
    fallback: Literal["local", "never"] = "local"
    """With no prefill worker alive, decode computes prompts itself (`local`) or requests wait."""
    local_prefill_tokens: int = Field(0, ge=0, le=MAX_TOKENS)
    """Decode computes this many uncached prompt tokens, or fewer, by itself."""
    max_queue: int = Field(256, ge=0, le=1 << 20)
    """Choices (`n` for each prompt) that may wait in each router. Further requests get 429."""
    queue_timeout: Duration = "120s"
    """How long a request waits for a worker, at first and again after losing one."""
    max_body_bytes: int = Field(8 << 20, ge=1024, le=1 << 28)
    """The largest request body."""
    drain_timeout: Duration = "60s"
    """After SIGTERM, how long the router goes on with its requests before it fails them."""
    template: dict[str, Any] = {}
    """A pod template, merged over the one that the operator makes. Its container is `router`."""


class Rollout(Section):
    """How a changed spec replaces running workers."""

    max_surge: int = Field(1, ge=0, le=1000)
    """Workers of a role that may exist beyond its `replicas`."""
    max_unavailable: int = Field(0, ge=0, le=1000)
    """Workers of a role that may be missing from its `replicas`."""


class Autoscaling(Section):
    """Built-in autoscaling. This release has none, so it takes no fields."""


class Spec(Section):
    """One model, served by prefill workers, decode workers and a router."""

    model: Model
    engine: Engine = Engine.model_validate({})
    """Settings for both roles."""
    prefill: Role = Role.model_validate({})
    """The workers that compute prompts."""
    decode: Role = Role.model_validate({})
    """The workers that generate tokens."""
    router: Router = Router.model_validate({})
    rollout: Rollout = Rollout.model_validate({})
    autoscaling: Autoscaling = Autoscaling()

    @property
    def served_name(self) -> str:
        return self.model.served_name or self.model.name

    def role(self, name: RoleName) -> Role:
        return self.prefill if name == "prefill" else self.decode

    def engine_for(self, name: RoleName) -> Engine:
        return Engine.model_validate(
            merged(self.engine.as_written(), self.role(name).engine.as_written())
        )

    def device_for(self, name: RoleName) -> Literal["cpu", "cuda"]:
        device = self.engine_for(name).device
        if device != "auto":
            return device
        role = self.role(name)
        return "cuda" if role.parallel.tensor > 1 or role.asks_for_gpu else "cpu"

    def beyond_this_release(self) -> list[str]:
        """Settings that the operator lays out, but that this release's workers refuse."""
        found = []
        for name in ROLES:
            role = self.role(name)
            if role.replicas == 0:
                continue
            if role.parallel.tensor > 1 or role.parallel.attention_data:
                found.append(f"{name}.parallel: workers run a single rank; remove this field")
        return found

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        prefill, decode = self.engine_for("prefill"), self.engine_for("decode")
        if prefill.transport != decode.transport:
            raise ValueError("engine.transport: the roles differ; set it once, in spec.engine")
        if prefill.kv_cache.dtype != decode.kv_cache.dtype:
            raise ValueError("engine.kvCache.dtype: the roles differ; set it once, in spec.engine")
        if self.rollout.max_surge == self.rollout.max_unavailable == 0:
            raise ValueError("rollout: maxSurge and maxUnavailable are both 0; raise one of them")
        for name, engine in zip(ROLES, (prefill, decode), strict=True):
            _check_role(name, self.role(name), engine)
            if self.role(name).replicas:
                _check_back_end(name, self.device_for(name), engine)
        return self


def _check_role(name: RoleName, role: Role, engine: Engine) -> None:
    ranks = role.parallel.tensor
    for field, value in (("nodes", role.nodes), ("parallel.expert", role.parallel.expert)):
        if ranks % value:
            raise ValueError(f"{name}.{field}: {value} must divide parallel.tensor, {ranks}")
    pool, longest = engine.kv_cache.max_tokens, engine.max_seq_len
    if pool is not None and longest is not None and pool < longest:
        raise ValueError(
            f"engine.kvCache.maxTokens: {name}'s pool of {pool} tokens cannot hold one request of "
            f"maxSeqLen, {longest}; raise the first or lower the second"
        )


def _check_back_end(name: RoleName, device: str, engine: Engine) -> None:
    if device == "cuda" and engine.kernels not in ("auto", "triton"):
        raise ValueError(
            f"engine.kernels: {name} runs on cuda, and {engine.kernels} on the CPU only; "
            "set it to auto, or engine.device to cpu"
        )
    if device == "cpu" and engine.kernels in ("auto", "cpu") and engine.kv_cache.dtype == "fp8":
        raise ValueError(
            f"engine.kvCache.dtype: {name} uses the cpu kernels, which have no fp8; "
            "set it to bfloat16, or engine.device to cuda"
        )
    largest = max(engine.cuda_graphs.batch_sizes or [1])
    if name == "decode" and largest > engine.max_batch_size:
        raise ValueError(
            f"engine.cudaGraphs.batchSizes: {largest} is beyond {name}'s maxBatchSize, "
            f"{engine.max_batch_size}; remove it"
        )


def merged(base: dict[str, Any], override: dict[str, Any]) -> dict[str, Any]:
    result = dict(base)
    for key, value in override.items():
        below = result.get(key)
        both_maps = isinstance(below, dict) and isinstance(value, dict)
        result[key] = merged(result[key], value) if both_maps else value
    return result
