"""The model config: the target, any drafter, and their checkpoints.

One way of building serves to count a rank's bytes, to check the tensors, and to load them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Self, TypeVar

from disagg_api.errors import ConfigError
from disagg_worker.checkpoint.catalog import Catalog
from disagg_worker.checkpoint.config import Config, read_config
from disagg_worker.checkpoint.formats import INT8, Format, UnalignedShardError
from disagg_worker.checkpoint.quantization import Quantization, read_quantization
from disagg_worker.core.kv_layout import ELEMENT_BYTES, CacheSpec
from disagg_worker.core.topology import Shard, Topology
from disagg_worker.layers.builder import Adapt, Builder, LayoutError, WeightSlice
from disagg_worker.loader.weight_counter import WeightCounter, why_impossible
from disagg_worker.models.architecture import Architecture
from disagg_worker.models.draft_model import describe_small_model
from disagg_worker.models.drafting import BuiltDrafter, DraftModel
from disagg_worker.models.eagle3 import describe_eagle3
from disagg_worker.models.model import Model, build_model
from disagg_worker.models.mtp import describe_mtp
from disagg_worker.models.registry import describe_target
from disagg_worker.models.transformers_backend import TransformersModel

if TYPE_CHECKING:
    from disagg_api.spec.speculation import Speculation


def describe_drafter(
    spec: Speculation, target: Architecture, config: Config | None
) -> DraftModel | None:
    """Describes the drafter from `spec.model`'s config, or returns None if it has no weights."""
    _check_markers(spec, target.vocab_size)
    if isinstance(target, TransformersModel) and spec.method not in ("none", "ngram"):
        raise ConfigError(
            f"engine.speculation.method: a model on transformers' code cannot use {spec.method}; "
            "set it to ngram or none"
        )
    if config is None:
        return describe_mtp(target) if spec.method == "mtp" else None
    describe = describe_eagle3 if spec.method == "eagle3" else describe_small_model
    try:
        return describe(config, target)
    except ConfigError as error:
        raise ConfigError(f"engine.speculation.model: {error}") from error


def check_tokenizers(spec: Speculation, target_folder: Path, draft_folder: Path) -> None:
    """Refuses a draft model with other token ids, whose drafts would never be accepted."""
    paths = [folder / "tokenizer.json" for folder in (target_folder, draft_folder)]
    if not all(path.is_file() for path in paths):
        return
    ours, theirs = map(_ordinary_tokens, paths)
    # A chat model often adds special tokens to those of its base.
    if differing := sum(theirs.get(token, index) != index for token, index in ours.items()):
        raise ConfigError(
            f"engine.speculation.model: the tokenizer.json of {spec.model!r} numbers {differing} "
            "tokens otherwise than the model's; use a drafter that has the model's tokenizer"
        )


def _ordinary_tokens(path: Path) -> dict[str, int]:
    from tokenizers import Tokenizer  # No other part of a worker needs it.

    try:
        vocabulary: dict[str, int] = Tokenizer.from_file(str(path)).get_vocab(False)
    except Exception as error:  # The library raises no narrower kind.
        raise ConfigError(f"{path} is no tokenizer ({error}); replace it") from error
    return vocabulary


def _check_markers(spec: Speculation, vocab_size: int) -> None:
    for field, token in (
        ("beginThinkingToken", spec.relaxed.begin_thinking_token),
        ("endThinkingToken", spec.relaxed.end_thinking_token),
    ):
        if token is not None and token >= vocab_size:
            raise ConfigError(
                f"engine.speculation.relaxed.{field}: {token} is beyond the model's vocabulary of "
                f"{vocab_size}; give the id that its own tokenizer has"
            )


T = TypeVar("T")
R = TypeVar("R")
_DRAFTER_FIELD = "engine.speculation.model: "


@dataclass(frozen=True, slots=True)
class Checkpoint:
    config: Config
    quantization: Quantization
    # None until the weights are on this machine.
    catalog: Catalog | None = None
    # Its weights are rounded to int8 as they load.
    int8: bool = False

    @classmethod
    def read(cls, config_path: Path) -> Self:
        config = read_config(config_path)
        return cls(config, read_quantization(config))

    @property
    def formats(self) -> tuple[Format, ...]:
        """The quantization formats of its weights in memory."""
        return (INT8,) if self.int8 else self.quantization.formats

    def counter(self, shard: Shard, dtype: str) -> WeightCounter:
        formats = self.catalog or self.quantization
        return WeightCounter(shard, dtype, formats, self.catalog or (), int8=self.int8)


class WeightCounts(NamedTuple):
    parameters: int
    weight_bytes: int
    # RoPE table bytes per position.
    position_bytes: int


@dataclass(frozen=True, slots=True)
class ModelConfig:
    target: Architecture
    drafter: DraftModel | None
    # The target's, and then the drafter's if it has its own.
    checkpoints: tuple[Checkpoint, ...]

    @classmethod
    def read(cls, speculation: Speculation, *config_paths: Path) -> Self:
        """Reads the target's config and any drafter's. Each path is a config.json or its folder."""
        own, *others = checkpoints = for_each_checkpoint(Checkpoint.read, config_paths)
        target = describe_target(own.config)
        drafter = describe_drafter(speculation, target, others[0].config if others else None)
        return cls(target, drafter, checkpoints)

    def with_tensors(self) -> Self:
        def indexed(known: Checkpoint) -> Checkpoint:
            return replace(known, catalog=Catalog.open(known.config.path.parent))

        return replace(self, checkpoints=for_each_checkpoint(indexed, self.checkpoints))

    def in_int8(self, kernels: str) -> Self:
        if isinstance(self.target, TransformersModel):
            raise ConfigError(
                "model.quantization: a model on transformers' code cannot be quantized; remove it"
            )
        if kernels == "triton":
            raise ConfigError(
                "model.quantization: int8 is for the CPU; remove it, and use an FP8 or a W8A8 "
                "checkpoint on a GPU"
            )
        for checkpoint in self.checkpoints:
            if formats := checkpoint.quantization.formats:
                raise ConfigError(
                    f"model.quantization: the weights in {checkpoint.config.path.parent} are "
                    f"already {formats[0].name}; remove it, or use a plain checkpoint"
                )
        return replace(self, checkpoints=tuple(replace(c, int8=True) for c in self.checkpoints))

    @property
    def caches(self) -> tuple[CacheSpec, ...]:
        longest = self.target.max_positions
        return self.target.caches(longest) + (self.drafter.caches(longest) if self.drafter else ())

    @property
    def notes(self) -> tuple[str, ...]:
        return self.target.notes if isinstance(self.target, TransformersModel) else ()

    def build(
        self, builders: Sequence[Builder], adapt: Adapt | None = None
    ) -> tuple[Model, BuiltDrafter | None]:
        """Builds the target and any drafter, given a builder for each checkpoint."""
        builders[0].adapt = adapt
        model = build_model(self.target, builders[0])
        builders[0].adapt = None
        if self.drafter is None:
            return model, None
        with _blaming(len(builders) - 1):
            return model, self.drafter.build(builders[-1], model)

    def count_weights(self, shard: Shard, dtype: str) -> WeightCounts:
        if isinstance(self.target, TransformersModel):
            count = self.target.parameters
            return WeightCounts(count, count * ELEMENT_BYTES[dtype], position_bytes=0)
        counters = [checkpoint.counter(shard, dtype) for checkpoint in self.checkpoints]
        self.build(counters)
        return WeightCounts(
            parameters=sum(counter.parameters for counter in counters),
            weight_bytes=sum(counter.weight_bytes for counter in counters),
            position_bytes=sum(counter.position_bytes for counter in counters),
        )

    def adaptable(self, shard: Shard) -> list[Sequence[WeightSlice]]:
        """Lists a rank's fused linear layers that adapters may change."""
        if isinstance(self.target, TransformersModel):
            raise ConfigError(
                "model.adapters: a model on transformers' code cannot have adapters; remove them, "
                "and merge one into the checkpoint"
            )
        layers: list[Sequence[WeightSlice]] = []
        self.build([each.counter(shard, "float32") for each in self.checkpoints], layers.append)
        return layers

    def why_impossible(self, topology: Topology) -> str | None:
        if isinstance(self.target, TransformersModel):
            return "a model on transformers' code runs on one rank" if topology.ranks > 1 else None
        own = self.checkpoints[0]
        formats, stored = own.catalog or own.quantization, own.catalog or ()
        reason = why_impossible(self.target, topology, formats, stored)
        if reason is None and self.drafter is not None:
            try:
                self.count_weights(Shard(topology, min(1, topology.tensor - 1)), "float32")
            except (LayoutError, UnalignedShardError) as error:
                return f"in the drafter, {error}"
        return reason


def for_each_checkpoint(function: Callable[[T], R], items: Sequence[T]) -> tuple[R, ...]:
    results = []
    for checkpoint, item in enumerate(items):
        with _blaming(checkpoint):
            results.append(function(item))
    return tuple(results)


@contextmanager
def _blaming(checkpoint: int) -> Iterator[None]:
    """Prefixes errors in a drafter's checkpoint with the spec field that names it."""
    try:
        yield
    except ConfigError as error:
        if not checkpoint or isinstance(error, LayoutError | UnalignedShardError):
            raise
        raise ConfigError(_DRAFTER_FIELD + str(error).removeprefix(_DRAFTER_FIELD)) from error
