"""Qwen3-Next: Gated DeltaNet in three layers of four, and gated attention in the rest.

Its norms store their weights less one, but for the one inside Gated DeltaNet.
"""

from collections.abc import Callable
from dataclasses import replace

from disagg_worker.checkpoint.config import Config
from disagg_worker.layers.attention import HeadNorm, read_attention
from disagg_worker.layers.decoder import DecoderLayer
from disagg_worker.layers.delta_net import read_delta_net
from disagg_worker.layers.mlp import Mlp, read_mlp
from disagg_worker.layers.moe import GateConfig, MoE, read_expert_counts
from disagg_worker.models.architecture import (
    DEFAULT_EPSILON,
    Architecture,
    MtpModules,
    read_layer_count,
)
from disagg_worker.models.windows import read_layer_types

ARCHITECTURES = ("Qwen3NextForCausalLM",)

# What transformers takes for a field that is left out.
DEFAULTS = {
    "vocab_size": 151936,
    "hidden_size": 2048,
    "intermediate_size": 5632,
    "num_hidden_layers": 48,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "max_position_embeddings": 32768,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "num_experts": 512,
    "num_experts_per_tok": 10,
}
_MTP = MtpModules("mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.norm")


def describe(config: Config) -> Architecture:
    config = config.with_defaults(DEFAULTS)
    moe = read_moe(config, normalize=config.flag("norm_topk_prob", True))
    step = config.count("decoder_sparse_step", 1)
    dense_layers = config.counts("mlp_only_layers", (), least=0)
    if config.flag("use_sliding_window"):
        raise config.error("use_sliding_window", "this architecture has no window, so remove it")

    def mlp(index: int) -> Mlp | MoE:
        return read_mlp(config) if index in dense_layers or (index + 1) % step else moe

    # The published checkpoints have an MTP layer, and their configs do not say so.
    has_mtp = config.count("num_nextn_predict_layers", 1, least=0, most=1)
    return read_hybrid(config, "model", mlp, moe if has_mtp else None, interleaved=True)


def read_moe(config: Config, *, normalize: bool) -> MoE:
    experts, top_k = read_expert_counts(config, "num_experts")
    return MoE(
        routing=GateConfig(experts=experts, top_k=top_k, score="softmax", normalize=normalize),
        expert=read_mlp(config, "moe_intermediate_size"),
        shared=read_mlp(config, "shared_expert_intermediate_size"),
        shared_name="shared_expert",
        shared_gate="shared_expert_gate",
    )


def read_hybrid(
    config: Config,
    prefix: str,
    mlp: Callable[[int], Mlp | MoE],
    mtp_mlp: Mlp | MoE | None,
    *,
    interleaved: bool,
) -> Architecture:
    """Describes the text model, whose tensors' names start with `prefix`."""
    epsilon, bias = config.number("rms_norm_eps", DEFAULT_EPSILON), config.flag("attention_bias")
    attention = replace(
        read_attention(config, default_head_dim=256, default_partial_factor=0.25),
        head_norm=HeadNorm(epsilon, zero_centered=True),
        output_gate=True,
        qkv_bias=bias,
        output_bias=bias,
    )
    delta_net = read_delta_net(config, epsilon, interleaved=interleaved)

    def layer(name: str, own_mlp: Mlp | MoE, *, is_linear: bool) -> DecoderLayer:
        return DecoderLayer(
            name=name,
            attention=delta_net if is_linear else attention,
            attention_name="linear_attn" if is_linear else "self_attn",
            mlp=own_mlp,
            norm_epsilon=epsilon,
            zero_centered=True,
        )

    return Architecture(
        vocab_size=config.count("vocab_size"),
        hidden_size=attention.hidden_size,
        max_positions=attention.rope_config.max_positions,
        norm_epsilon=epsilon,
        zero_centered=True,
        tied_head=config.flag("tie_word_embeddings"),
        stack=tuple(
            layer(f"{prefix}.layers.{index}", mlp(index), is_linear=is_linear)
            for index, is_linear in enumerate(_linear_layers(config))
        ),
        embedding=f"{prefix}.embed_tokens",
        final_norm=f"{prefix}.norm",
        mtp_layers=(layer("mtp.layers.0", mtp_mlp, is_linear=False),) if mtp_mlp else (),
        mtp_modules=_MTP,
        unused=("mtp.*", "model.visual.*"),
    )


def _linear_layers(config: Config) -> list[bool]:
    interval = config.count("full_attention_interval", 4)
    usual = [(index + 1) % interval != 0 for index in range(read_layer_count(config))]
    if all(linear := read_layer_types(config, "linear_attention", usual)):
        raise config.error("layer_types", "use a model that has a layer of full attention")
    return linear
