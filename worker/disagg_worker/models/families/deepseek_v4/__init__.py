"""DeepSeek-V4, under the names that DeepSeek publishes it with."""

from dataclasses import replace

from disagg_worker.checkpoint.config import Config
from disagg_worker.layers.indexer import MAX_INDEX_HEADS, MAX_PICKS
from disagg_worker.layers.mlp import read_mlp
from disagg_worker.layers.moe import GateConfig, MoE, read_expert_counts
from disagg_worker.layers.rope import RopeConfig, read_head_size, read_rope
from disagg_worker.models.architecture import (
    DEFAULT_EPSILON,
    MAX_LAYERS,
    Architecture,
    read_layer_count,
)
from disagg_worker.models.families.deepseek_v4.attention import (
    CompressedAttention,
    Indexer,
    Pooling,
)
from disagg_worker.models.families.deepseek_v4.layer import StreamLayer, StreamMtpLayer, Streams
from disagg_worker.ops.interface import MAX_ROW_WIDTH, STREAM_COUNTS

ARCHITECTURES = ("DeepseekV4ForCausalLM",)

# What transformers takes for a field that is left out.
DEFAULTS = {
    "vocab_size": 129280,
    "hidden_size": 4096,
    "moe_intermediate_size": 2048,
    "num_hidden_layers": 43,
    "num_attention_heads": 64,
    "max_position_embeddings": 1048576,
    "head_dim": 512,
    "qk_rope_head_dim": 64,
    "q_lora_rank": 1024,
    "o_groups": 8,
    "o_lora_rank": 1024,
    "sliding_window": 128,
    "compress_rope_theta": 160000,
    "index_n_heads": 64,
    "index_head_dim": 128,
    "index_topk": 512,
    "n_routed_experts": 256,
    "num_experts_per_tok": 6,
    "routed_scaling_factor": 1.5,
    "swiglu_limit": 10.0,
}

MAX_ROUNDS = 100
# Compression ratios. The first has overlapping groups and an indexer, and 0 means none.
_INDEXED_RATIO, _COARSE_RATIO = 4, 128


def describe(config: Config) -> Architecture:
    config = config.with_defaults(DEFAULTS)
    count, streams = read_layer_count(config), _read_streams(config)
    drafts = _read_mtp_layers(config)
    ratios = _read_ratios(config, count + drafts)
    hashed = config.count("num_hash_layers", 3, least=0)

    def layer(kind: type[StreamLayer], name: str, index: int) -> StreamLayer:
        attention = _read_attention(config, ratios[index])
        moe = _read_moe(config, by_token=index < hashed)
        return kind(name=name, streams=streams, attention=attention, moe=moe)

    return Architecture(
        vocab_size=config.count("vocab_size"),
        hidden_size=streams.hidden_size,
        max_positions=config.count("max_position_embeddings"),
        norm_epsilon=streams.norm_epsilon,
        tied_head=config.flag("tie_word_embeddings"),
        stack=tuple(layer(StreamLayer, f"layers.{index}", index) for index in range(count)),
        embedding="embed",
        final_norm="norm",
        head="head",
        streams=streams.count,
        merge=streams,
        mtp_layers=tuple(layer(StreamMtpLayer, f"mtp.{i}", count + i) for i in range(drafts)),
        unused=("mtp.*",),
    )


def _read_mtp_layers(config: Config) -> int:
    """Counts the MTP layers. A later revision stores another kind of drafter under their names."""
    if any(field.startswith("dspark_") for field in config.values):
        return 0
    return config.count("num_nextn_predict_layers", 0, least=0, most=MAX_LAYERS)


def _read_ratios(config: Config, layers: int) -> tuple[int, ...]:
    if not config.has("compress_ratios"):
        fix = "use DeepSeek's own format; transformers saves other fields and tensor names"
        raise config.error("compress_ratios", fix)
    ratios = config.counts("compress_ratios")
    if len(ratios) < layers or not set(ratios) <= {0, _INDEXED_RATIO, _COARSE_RATIO}:
        fix = (
            f"it must give 0, {_INDEXED_RATIO} or {_COARSE_RATIO} for {layers} layers, MTP included"
        )
        raise config.error("compress_ratios", fix)
    return ratios


def _read_streams(config: Config) -> Streams:
    if (count := config.count("hc_mult", 4)) not in STREAM_COUNTS:
        raise config.error("hc_mult", f"use a model with one of {STREAM_COUNTS}")
    return Streams(
        count=count,
        hidden_size=config.count("hidden_size"),
        norm_epsilon=config.number("rms_norm_eps", DEFAULT_EPSILON),
        epsilon=config.number("hc_eps", 1e-6),
        rounds=config.count("hc_sinkhorn_iters", 20, most=MAX_ROUNDS),
    )


def _read_attention(config: Config, ratio: int) -> CompressedAttention:
    config.count("num_key_value_heads", 1, most=1)
    heads, groups = config.count("num_attention_heads"), config.count("o_groups")
    if heads % groups:
        raise config.error("o_groups", f"it must divide num_attention_heads, {heads}")
    attention = CompressedAttention(
        hidden_size=config.count("hidden_size"),
        heads=heads,
        width=_read_width(config, "head_dim"),
        q_lora_rank=config.count("q_lora_rank"),
        output_groups=groups,
        output_rank=config.count("o_lora_rank"),
        window=config.count("sliding_window"),
        rope_config=_read_rope(config, pools=ratio > 0),
        norm_epsilon=config.number("rms_norm_eps", DEFAULT_EPSILON),
    )
    if not ratio:
        return attention
    pooling = Pooling(
        cache="pooled",
        hidden_size=attention.hidden_size,
        width=attention.width,
        ratio=ratio,
        overlaps=ratio == _INDEXED_RATIO,
        norm_epsilon=attention.norm_epsilon,
    )
    if ratio != _INDEXED_RATIO:
        return replace(attention, pooling=pooling)
    indexer = Indexer(
        keys=replace(pooling, cache="index", width=_read_width(config, "index_head_dim")),
        heads=config.count("index_n_heads", most=MAX_INDEX_HEADS),
        q_lora_rank=attention.q_lora_rank,
        count=config.count("index_topk", most=MAX_PICKS),
    )
    return replace(attention, pooling=pooling, indexer=indexer)


def _read_width(config: Config, field: str) -> int:
    config.count(field, least=read_head_size(config, "qk_rope_head_dim"), most=MAX_ROW_WIDTH)
    return read_head_size(config, field)


def _read_rope(config: Config, *, pools: bool) -> RopeConfig:
    """Reads RoPE. Only layers with compressed attention scale it, and never its amplitude."""
    changes: dict[str, object] = {"rope_scaling": None, "rope_parameters": None}
    if pools:
        theta = config.number("compress_rope_theta")
        scaling = {"attention_factor": 1, **config.section("rope_scaling").values}
        changes["rope_scaling"] = scaling | {"rope_theta": theta}
    own = replace(config, values={**config.values, **changes})
    return read_rope(own, read_head_size(config, "qk_rope_head_dim"))


def _read_moe(config: Config, *, by_token: bool) -> MoE:
    config.choice("scoring_func", ("sqrtsoftplus",), "sqrtsoftplus")
    config.count("n_shared_experts", 1, most=1)
    experts, top_k = read_expert_counts(config, "n_routed_experts")
    routing = GateConfig(
        experts=experts,
        top_k=top_k,
        score="sqrt_softplus",
        normalize=config.flag("norm_topk_prob", True),
        scale=config.number("routed_scaling_factor"),
        bias=None if by_token else "bias",
        by_token=("tid2eid", config.count("vocab_size")) if by_token else None,
    )
    expert = read_mlp(config, "moe_intermediate_size")
    expert = replace(expert, limit=config.number("swiglu_limit"), names=("w1", "w3", "w2"))
    return MoE(routing=routing, expert=expert, shared=expert)
