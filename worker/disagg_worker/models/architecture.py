"""A whole model as its config describes it: a stack of layers between an embedding and a head."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from disagg_worker.checkpoint.config import Config
from disagg_worker.core.kv_layout import CacheSpec
from disagg_worker.core.topology import Topology
from disagg_worker.layers.attention import Attention
from disagg_worker.layers.builder import Builder
from disagg_worker.layers.context import Transform
from disagg_worker.layers.decoder import DecoderLayer, Layer
from disagg_worker.layers.mla import MLA
from disagg_worker.layers.mlp import Mlp
from disagg_worker.layers.moe import MoE

MAX_LAYERS = 1024
DEFAULT_EPSILON = 1e-6
# Where a model that also sees images keeps its text model.
_TEXT_PREFIX = "language_model."


class Merge(Protocol):
    def build(self, b: Builder) -> Transform: ...


class MtpModules(NamedTuple):
    """The modules around an MTP layer."""

    embedding_norm: str
    hidden_norm: str
    projection: str
    final_norm: str


@dataclass(frozen=True, slots=True, kw_only=True)
class Architecture:
    vocab_size: int
    hidden_size: int
    max_positions: int
    norm_epsilon: float
    tied_head: bool
    stack: tuple[Layer, ...]
    embedding: str = "model.embed_tokens"
    final_norm: str = "model.norm"
    head: str = "lm_head"
    # Of the unquantized weights, if the config names none.
    default_dtype: str = "float32"
    # For the final norm and MTP's norms: see `Builder.norm`.
    zero_centered: bool = False
    # Hyper-connections: the residual is this many streams side by side. Each starts as the
    # embedding, and `merge` combines them before the final norm.
    streams: int = 1
    merge: Merge | None = None
    # Each layer that reuses an earlier indexer's picks, and their count. They follow the hidden
    # states into a pipeline stage that begins with such a layer.
    reused_picks: tuple[tuple[int, int], ...] = ()
    # Stored after the stack, for drafting.
    mtp_layers: tuple[Layer, ...] = ()
    # If they are not named as in DeepSeek-V3.
    mtp_modules: MtpModules | None = None
    # Globs of the tensors that the checkpoint may hold besides.
    unused: tuple[str, ...] = ()

    @property
    def layers(self) -> int:
        return len(self.stack)

    @property
    def token_width(self) -> int:
        return max(layer.token_width for layer in self.stack)

    def token_width_on(self, topology: Topology) -> int:
        """Estimates one rank's activations per token. Under DP attention, it may get all tokens."""
        parts = topology.tensor // topology.dp_size
        return max(
            layer.token_width - layer.head_width + layer.head_width // parts for layer in self.stack
        )

    def caches(self, max_positions: int) -> tuple[CacheSpec, ...]:
        """Lists the KV caches for the target's `max_positions`. That is never engine.maxSeqLen, in
        which two workers that exchange KV may differ."""
        layers = enumerate(self.stack)
        return tuple(cache for i, layer in layers for cache in layer.caches(i, max_positions))


def read_layer_count(config: Config) -> int:
    return config.count("num_hidden_layers", most=MAX_LAYERS)


def read_decoder(
    config: Config,
    attention: Callable[[int], Attention | MLA],
    mlp: Callable[[int], Mlp | MoE],
    *,
    default_epsilon: float = DEFAULT_EPSILON,
    mlp_name: str = "mlp",
    mtp_layers: int = 0,
    unused: tuple[str, ...] = (),
) -> Architecture:
    """Describes a Llama-style decoder from `config`, which may be a `text_config`. `attention` and
    `mlp` take a layer's index."""
    prefix = _TEXT_PREFIX if config.prefix else ""
    epsilon, count = config.number("rms_norm_eps", default_epsilon), read_layer_count(config)
    layers = tuple(
        DecoderLayer(
            name=f"{prefix}model.layers.{index}",
            attention=attention(index),
            mlp=mlp(index),
            norm_epsilon=epsilon,
            mlp_name=mlp_name,
        )
        for index in range(count + mtp_layers)
    )
    return Architecture(
        vocab_size=config.count("vocab_size"),
        hidden_size=config.count("hidden_size"),
        max_positions=attention(0).rope_config.max_positions,
        norm_epsilon=epsilon,
        tied_head=config.flag("tie_word_embeddings"),
        stack=layers[:count],
        embedding=f"{prefix}model.embed_tokens",
        final_norm=f"{prefix}model.norm",
        head=f"{prefix}lm_head",
        mtp_layers=layers[count:],
        # Older checkpoints store the rotary frequencies, which follow from the config.
        unused=("*.rotary_emb.inv_freq", *(f"{mtp.name}.*" for mtp in layers[count:]), *unused),
    )
