"""Dense Qwen3: GQA with QK-norm."""

from dataclasses import replace

from disagg_worker.checkpoint.config import Config
from disagg_worker.layers.attention import Attention, HeadNorm, read_attention
from disagg_worker.layers.mlp import read_mlp
from disagg_worker.models import windows
from disagg_worker.models.architecture import DEFAULT_EPSILON, Architecture, read_decoder
from disagg_worker.models.families import qwen2

ARCHITECTURES = ("Qwen3ForCausalLM",)


def describe(config: Config) -> Architecture:
    config = config.with_defaults(qwen2.DEFAULTS)
    attention, mlp = read_normed_attention(config, default_head_dim=128), read_mlp(config)
    return read_decoder(config, windows.in_chosen_layers(config, attention), lambda index: mlp)


def read_normed_attention(config: Config, default_head_dim: int | None = None) -> Attention:
    bias = config.flag("attention_bias")
    return replace(
        read_attention(config, default_head_dim=default_head_dim),
        qkv_bias=bias,
        output_bias=bias,
        head_norm=HeadNorm(config.number("rms_norm_eps", DEFAULT_EPSILON)),
    )
