"""Loads a rank's weights, as forward functions that either model runner can run."""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeAlias

import xxhash
from torch import Tensor

from disagg_api.errors import ConfigError
from disagg_api.model_files import Progress
from disagg_api.sizes import format_bytes
from disagg_worker.batch.input_batch import InputBatch
from disagg_worker.checkpoint.weights import StoredWeights
from disagg_worker.config import RuntimeSettings
from disagg_worker.core.kv_layout import CacheSpec
from disagg_worker.core.sequence import ForwardMode
from disagg_worker.core.topology import Shard
from disagg_worker.distributed.interface import Collectives, Peers
from disagg_worker.layers.context import ForwardContext
from disagg_worker.loader.adapter_store import AdapterStore
from disagg_worker.loader.audit import Audit
from disagg_worker.loader.sizing import Sizing
from disagg_worker.loader.weight_loader import WeightLoader
from disagg_worker.models.drafting import DraftForwards
from disagg_worker.models.transformers_backend import TransformersModel
from disagg_worker.ops.interface import KVCache
from disagg_worker.ops.table import Ops

# Raise it when the same files come to give other KV, or the description below changes.
KV_FORMAT_VERSION = 1
# Saving a model again changes these, and nothing else.
_BOOKKEEPING = ("transformers_version", "_name_or_path")


class ModelIdentity(NamedTuple):
    folder: Path
    # A digest of the target's config and tensors, without precisions or drafters.
    weights: str
    # Equal for two workers only if each can use the other's KV, whatever their layouts.
    fingerprint: str


def identify(sizing: Sizing, tensor_digests: Sequence[int]) -> ModelIdentity:
    """Digests the model, given each checkpoint's tensor digest. Only files and explicit
    descriptions go in, never this code's names, so that two releases agree. Tests pin the
    values."""
    checkpoints = sizing.model_config.checkpoints
    files = [
        {
            "config": {k: v for k, v in each.config.values.items() if k not in _BOOKKEEPING},
            "tensors": f"{tensors:x}",
        }
        for each, tensors in zip(checkpoints, tensor_digests, strict=True)
    ]
    description = {
        "version": KV_FORMAT_VERSION,
        "checkpoints": files,
        "dtype": sizing.dtype,
        "int8": checkpoints[0].int8,
        "kv_dtype": sizing.kv_dtype,
        "caches": [_describe_cache(cache) for cache in sizing.layout.caches],
    }
    if isinstance(sizing.architecture, TransformersModel):
        # Another release may lay out or compute the same model's keys otherwise.
        description["transformers"] = sizing.architecture.version
    return ModelIdentity(checkpoints[0].config.path.parent, _sha256(files[0]), _sha256(description))


def _describe_cache(cache: CacheSpec) -> dict[str, object]:
    return {
        "layer": cache.layer,
        "shape": [cache.parts, cache.heads, cache.width],
        "tokens_per_row": cache.tokens_per_row,
        "window": cache.attention_window.window,
        "chunked": cache.attention_window.chunked,
        "dtype": cache.dtype,
    }


def _sha256(description: object) -> str:
    return hashlib.sha256(json.dumps(description, sort_keys=True).encode()).hexdigest()[:32]


_PROGRESS_STEPS = 10
_SAMPLED_TENSORS = 64

# Called with the number of layers whose KV is written once the launched work is done.
AfterKv: TypeAlias = Callable[[int], None]


@dataclass(frozen=True, slots=True, kw_only=True)
class RankModel:
    ops: Ops
    shard: Shard
    peers: Peers
    target: Callable[[ForwardContext, AfterKv], Tensor]
    # For each `ForwardMode` after the target's. A drafter lies in the first stage alone.
    drafter: Sequence[Callable[[ForwardContext], Tensor]]
    identity: ModelIdentity
    adapters: AdapterStore | None = None

    @property
    def collectives(self) -> Collectives:
        return self.peers.collectives

    def forward(
        self,
        caches: Mapping[tuple[int, str], KVCache],
        mode: ForwardMode,
        batch: InputBatch,
        after_kv: AfterKv = lambda layers: None,
    ) -> Tensor:
        """Writes the batch's KV, and returns its outputs' logits."""
        ctx = ForwardContext(self.ops, self.shard, self.collectives, caches, batch)
        if mode is ForwardMode.TARGET:
            return self.target(ctx, after_kv)
        return self.drafter[mode - ForwardMode.DRAFT](ctx)


def load_model(
    settings: RuntimeSettings,
    sizing: Sizing,
    audits: Sequence[Audit],
    peers: Peers,
    progress: Progress,
    ops: Ops,
) -> RankModel:
    shard = settings.shard
    meter = _Meter(audits, shard.topology.ranks, progress)
    weights = [
        StoredWeights(audit.catalog, kv_dtype=sizing.kv_dtype, on_read=meter.advance)
        for audit in audits
    ]
    if isinstance(sizing.architecture, TransformersModel):
        from disagg_worker.loader.transformers_loader import eager_ops, load_with_transformers

        ops = eager_ops(settings, ops)
        target = load_with_transformers(sizing.architecture, weights[0], sizing.dtype, ops.device)
        identity = identify(sizing, [_digest_share(weights[0], audits[0], shard)])
        return RankModel(
            ops=ops, shard=shard, peers=peers, target=target, drafter=(), identity=identity
        )
    if shard.topology.ranks > 1:
        from disagg_worker.distributed.collectives import check_collectives  # Needs gloo.

        samples = list(map(_sample_digest, weights, audits))
        _require_one_model(identify(sizing, samples).fingerprint, peers)
        check_collectives(peers, shard, ops.device, _largest_message(settings, sizing))
    loaders = [
        WeightLoader(each, ops, sizing.dtype, shard, sizing.max_seq_len, int8=checkpoint.int8)
        for each, checkpoint in zip(weights, sizing.model_config.checkpoints, strict=True)
    ]
    adapters = AdapterStore(ops.backend, sizing, settings.lora) if settings.lora else None
    model, drafter = sizing.model_config.build(loaders, adapters.make_room if adapters else None)
    shares = [_digest_share(*pair, shard) for pair in zip(weights, audits, strict=True)]
    digests = [sum(column) for column in zip(*peers.gather(shares), strict=True)]
    keep, draft_forwards = drafter(ops, settings.max_batch_tokens) if drafter else DraftForwards()
    return RankModel(
        ops=ops,
        shard=shard,
        peers=peers,
        target=partial(model.forward, keep=keep),
        drafter=draft_forwards,
        identity=identify(sizing, digests),
        adapters=adapters,
    )


def _largest_message(settings: RuntimeSettings, sizing: Sizing) -> int:
    """Returns the largest collective's element count, since NCCL picks algorithms by size."""
    if settings.device != "cuda":
        return 1
    model = sizing.architecture
    logits = sizing.max_outputs * model.vocab_size // settings.shard.topology.tensor
    return max(logits, settings.max_batch_tokens * model.streams * model.hidden_size)


def _sample_digest(weights: StoredWeights, audit: Audit) -> int:
    """Digests a few vectors, such as norms, which are quick to read and which training changes."""
    vectors = [name for name in audit.names if len(audit.catalog.index[name].shape) == 1]
    return _digest(weights, vectors[:: 1 + len(vectors) // _SAMPLED_TENSORS])


def _require_one_model(identity: str, peers: Peers) -> None:
    """Checks that all ranks found the same files: parts of two models give fluent nonsense."""
    leaders, *_ = everyones = peers.gather([int(identity, 16)])
    if odd := [str(rank) for rank, theirs in enumerate(everyones) if theirs != leaders]:
        raise ConfigError(
            f"model.name: rank {', '.join(odd)} found other weights or another config than rank 0; "
            "give every pod the same files, or set model.revision to a commit"
        )


def _digest_share(weights: StoredWeights, audit: Audit, shard: Shard) -> int:
    """Digests this rank's share of the tensors. The sum is the same for any number of ranks."""
    return _digest(weights, audit.names[shard.rank :: shard.topology.ranks])


def _digest(weights: StoredWeights, names: Sequence[str]) -> int:
    named = (f"{name}:{weights.reader.digest(name)}".encode() for name in names)
    return sum(map(xxhash.xxh3_128_intdigest, named))


class _Meter:
    """Reports each tenth of a rank's share, so that slow loading does not look like a stall."""

    def __init__(self, audits: Sequence[Audit], ranks: int, progress: Progress) -> None:
        sizes = (audit.catalog.index[name].size_bytes for audit in audits for name in audit.names)
        self._total_bytes, self._read_bytes = sum(sizes), 0
        self._steps, self._progress = _PROGRESS_STEPS * ranks, progress
        self._of_total = f" of {format_bytes(self._total_bytes)}" if ranks == 1 else " read"

    def advance(self, size_bytes: int) -> None:
        before = self._read_bytes * self._steps // self._total_bytes
        self._read_bytes += size_bytes
        if self._read_bytes * self._steps // self._total_bytes > before:
            self._progress(f"loading weights: {format_bytes(self._read_bytes)}{self._of_total}")
