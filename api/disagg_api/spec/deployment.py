"""The whole spec, and the checks that span its sections."""

from collections.abc import Mapping
from typing import Literal, Self

from pydantic import Field, field_validator, model_validator

from disagg_api.spec.autoscaling import Autoscaling, check_autoscaling
from disagg_api.spec.base import Duration, Section, merged, seconds
from disagg_api.spec.disk import check_disk
from disagg_api.spec.engine import DEFAULT_BATCH_TOKENS, GPU_PREFILL_BATCH_TOKENS, Engine
from disagg_api.spec.lora import check_adapters
from disagg_api.spec.model import Model
from disagg_api.spec.role import ROLES, Role, RoleName
from disagg_api.spec.router import Router
from disagg_api.spec.security import Security
from disagg_api.spec.speculation import check_speculation


class Tracing(Section):
    """OpenTelemetry traces, with a span from the router and from each worker of a request."""

    endpoint: str | None = Field(None, max_length=2048, pattern=r"^https?://[^\s/]+(/\S*)?$")
    """A collector's URL for OTLP over HTTP, such as `http://collector:4318`. Default: no traces."""
    ratio: float = Field(1.0, ge=0, le=1)
    """The share of requests to trace, of those whose caller's `traceparent` does not decide."""


class Rollout(Section):
    """How a changed spec replaces running workers."""

    max_surge: int = Field(1, ge=0, le=1000)
    """Workers of a role that may exist beyond its `replicas`."""
    max_unavailable: int = Field(0, ge=0, le=1000)
    """Workers of a role that may be missing from its `replicas`."""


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
    autoscaling: Autoscaling | None = None
    security: Security = Security.model_validate({})
    tracing: Tracing = Tracing.model_validate({})
    peer_timeout: Duration = "3s"
    """How long a router or worker may leave a ping unanswered before it counts as frozen, from 1s
    to 10m. The limits on a greeting and on a silent KV transfer rise to it. Raise it for slow or
    throttled nodes."""

    @field_validator("peer_timeout")
    @classmethod
    def _check_peer_timeout(cls, duration: str) -> str:
        if not 1 <= seconds(duration) <= 600:
            raise ValueError("give from 1s to 10m")
        return duration

    @property
    def peer_timeout_s(self) -> float:
        return seconds(self.peer_timeout)

    @property
    def served_name(self) -> str:
        return self.model.served_name or self.model.name

    @property
    def on_demand(self) -> list[RoleName]:
        """The roles that may have no worker until a request comes."""
        scaling = self.autoscaling
        is_unsplit = self.prefill.replicas == 0 < self.decode.replicas
        return [
            name
            for name in ROLES
            if name in self.router.on_demand or (scaling and not scaling.bounds(name).min_replicas)
            if not (name == "prefill" and is_unsplit)
        ]

    def role(self, name: RoleName) -> Role:
        return self.prefill if name == "prefill" else self.decode

    def with_replicas(self, replicas: Mapping[RoleName, int]) -> Self:
        roles: dict[str, Role] = {
            name: self.role(name).model_copy(update={"replicas": count})
            for name, count in replicas.items()
        }
        return self.model_copy(update=roles)

    def engine_for(self, name: RoleName) -> Engine:
        return Engine.model_validate(
            merged(self.engine.as_written(), self.role(name).engine.as_written())
        )

    def device_for(self, name: RoleName) -> Literal["cpu", "cuda"]:
        """Returns a pod's device. `disagg serve` resolves `auto` earlier, from its own machine."""
        engine, role = self.engine_for(name), self.role(name)
        if engine.device != "auto":
            return engine.device
        spans_gpus = role.parallel.ranks > 1 and engine.kernels in ("auto", "triton")
        return "cuda" if spans_gpus or role.asks_for_gpu else "cpu"

    def max_batch_tokens_for(self, name: RoleName) -> int:
        is_gpu_prefill = name == "prefill" and self.device_for(name) == "cuda"
        default = GPU_PREFILL_BATCH_TOKENS if is_gpu_prefill else DEFAULT_BATCH_TOKENS
        return self.engine_for(name).max_batch_tokens or default

    @property
    def roles_round_alike(self) -> bool:
        """On the CPU, rounding depends on ranks and kernels alone. On a GPU it varies anyway."""
        device = self.device_for("decode")
        return device == self.device_for("prefill") and (
            device == "cuda"
            or (self.prefill.parallel.model_dump(), self.engine_for("prefill").kernels)
            == (self.decode.parallel.model_dump(), self.engine_for("decode").kernels)
        )

    def takes_both_roles(self, name: RoleName) -> bool:
        """Whether the role's workers can do the other's work as well, with the same tokens."""
        prefill, decode = self.engine_for("prefill"), self.engine_for("decode")
        if not self.router.chooses_split or decode.batch_gate:
            return False
        decodes_alike = (
            prefill.speculation.model_dump() == decode.speculation.model_dump()
            and prefill.admission == decode.admission
            and prefill.cuda_graphs.enabled == decode.cuda_graphs.enabled
        )
        return self.roles_round_alike and (name == "decode" or decodes_alike)

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        prefill, decode = self.engine_for("prefill"), self.engine_for("decode")
        if prefill.transport != decode.transport:
            raise ValueError("engine.transport: the roles differ; set it once, in spec.engine")
        if prefill.kv_cache.dtype != decode.kv_cache.dtype:
            raise ValueError("engine.kvCache.dtype: the roles differ; set it once, in spec.engine")
        if prefill.lora.max_rank != decode.lora.max_rank:
            raise ValueError("engine.lora.maxRank: the roles differ; set it once, in spec.engine")
        check_adapters(self.model.adapters or (), self.served_name)
        if self.rollout.max_surge == self.rollout.max_unavailable == 0:
            raise ValueError("rollout: maxSurge and maxUnavailable are both 0; raise one of them")
        check_autoscaling(self.autoscaling, self.prefill, self.decode)
        check_speculation(
            prefill.speculation if self.prefill.replicas else None, decode.speculation
        )
        for name, engine in zip(ROLES, (prefill, decode), strict=True):
            _check_role(name, self.role(name), engine)
            if self.role(name).replicas:
                _check_back_end(name, self.device_for(name), engine)
        return self


def _check_role(name: RoleName, role: Role, engine: Engine) -> None:
    parallel = role.parallel
    if parallel.ranks % role.nodes:
        raise ValueError(
            f"{name}.nodes: {role.nodes} must divide parallel.tensor times parallel.pipeline, "
            f"{parallel.ranks}"
        )
    if parallel.tensor % parallel.expert:
        raise ValueError(
            f"{name}.parallel.expert: {parallel.expert} must divide parallel.tensor, "
            f"{parallel.tensor}"
        )
    if engine.kv_cache.host_tokens and not engine.kv_cache.prefix_reuse:
        raise ValueError(
            f"engine.kvCache.hostTokens: {name} has prefixReuse off, so nothing would be restored; "
            "set the first to 0 or the second to true"
        )
    check_disk(name, engine.kv_cache.disk, prefix_reuse=engine.kv_cache.prefix_reuse)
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
    largest = max(engine.cuda_graphs.batch_sizes or [1])
    if name == "decode" and largest > engine.max_batch_size:
        raise ValueError(
            f"engine.cudaGraphs.batchSizes: {largest} is beyond {name}'s maxBatchSize, "
            f"{engine.max_batch_size}; remove it"
        )
