"""A dense decoder's sizes and options, and the tensors that its checkpoint therefore holds."""

import math
from dataclasses import dataclass

from disagg_worker.checkpoint.config import Config
from disagg_worker.checkpoint.tensor_index import Shape
from disagg_worker.models.rope import Rotation, read_rotation

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
MAX_LAYERS = 1024
MAX_HEAD_DIM = 1024


@dataclass(frozen=True, slots=True, kw_only=True)
class Architecture:
    vocab_size: int
    hidden_size: int
    mlp_size: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    norm_epsilon: float
    rotation: Rotation
    tied_head: bool
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    # These layers attend only to the last `window` tokens.
    window: int | None = None
    windowed_layers: tuple[int, ...] = ()

    @property
    def parameters(self) -> int:
        return sum(math.prod(shape) for shape in self.tensor_shapes().values())

    def tensor_shapes(self) -> dict[str, Shape]:
        table = (self.vocab_size, self.hidden_size)
        shapes: dict[str, Shape] = {EMBEDDING: table, "model.norm.weight": (self.hidden_size,)}
        if not self.tied_head:
            shapes[HEAD] = table
        for name, shape in self._layer_shapes().items():
            shapes |= {f"model.layers.{index}.{name}": shape for index in range(self.layers)}
        return shapes

    def _layer_shapes(self) -> dict[str, Shape]:
        hidden = self.hidden_size
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        norms = {"input_layernorm": hidden, "post_attention_layernorm": hidden}
        if self.qk_norm:
            norms |= {"self_attn.q_norm": self.head_dim, "self_attn.k_norm": self.head_dim}
        shapes: dict[str, Shape] = {f"{name}.weight": (size,) for name, size in norms.items()}
        for name, rows, columns, biased in (
            ("self_attn.q_proj", queries, hidden, self.qkv_bias),
            ("self_attn.k_proj", keys, hidden, self.qkv_bias),
            ("self_attn.v_proj", keys, hidden, self.qkv_bias),
            ("self_attn.o_proj", hidden, queries, self.output_bias),
            ("mlp.gate_proj", self.mlp_size, hidden, self.mlp_bias),
            ("mlp.up_proj", self.mlp_size, hidden, self.mlp_bias),
            ("mlp.down_proj", hidden, self.mlp_size, self.mlp_bias),
        ):
            shapes[f"{name}.weight"] = (rows, columns)
            if biased:
                shapes[f"{name}.bias"] = (rows,)
        return shapes


def read_dense(config: Config, *, default_head_dim: int | None = None) -> Architecture:
    """The fields that the families spell alike. Each family then sets its own options."""
    config.choice("hidden_act", ("silu", "swish"), "silu")
    hidden_size, heads = config.count("hidden_size"), config.count("num_attention_heads")
    kv_heads = config.count("num_key_value_heads", heads)
    if heads % kv_heads:
        raise config.error("num_key_value_heads", f"it must divide num_attention_heads, {heads}")
    head_dim = config.count("head_dim", default_head_dim or hidden_size // heads, most=MAX_HEAD_DIM)
    if head_dim % 2:
        raise config.error("head_dim", f"heads must have an even size, and not {head_dim}")
    layers = config.count("num_hidden_layers", most=MAX_LAYERS)
    return Architecture(
        vocab_size=config.count("vocab_size"),
        hidden_size=hidden_size,
        mlp_size=config.count("intermediate_size"),
        layers=layers,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        norm_epsilon=config.number("rms_norm_eps", 1e-6),
        rotation=read_rotation(config, head_dim),
        tied_head=config.flag("tie_word_embeddings"),
    )
