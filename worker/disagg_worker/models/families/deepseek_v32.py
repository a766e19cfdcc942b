"""DeepSeek-V3.2: V3 with DeepSeek Sparse Attention (DSA), in which each layer has an indexer."""

from dataclasses import replace

from disagg_worker.checkpoint.config import Config
from disagg_worker.layers.indexer import read_indexer
from disagg_worker.layers.mla import read_mla
from disagg_worker.models.architecture import Architecture, read_layer_count
from disagg_worker.models.families import deepseek_v3

ARCHITECTURES = ("DeepseekV32ForCausalLM",)

# What transformers takes for a field that is left out.
DEFAULTS = deepseek_v3.DEFAULTS | {
    "max_position_embeddings": 163840,
    "index_n_heads": 64,
    "index_head_dim": 128,
    "index_topk": 2048,
}


def describe(config: Config) -> Architecture:
    return describe_sparse(config.with_defaults(DEFAULTS), interleaved=False)


def describe_sparse(
    config: Config, *, interleaved: bool, shared: frozenset[int] = frozenset()
) -> Architecture:
    """The `shared` layers have no indexer, and reuse the picks of the last layer that has one."""
    # transformers has had both names.
    if not {*config.texts("layer_types")} <= {"indexed_attention", "deepseek_sparse_attention"}:
        raise config.error("layer_types", "use a model with sparse attention in every layer")
    config = _with_dense_layers(config)
    indexer = read_indexer(config, interleaved=interleaved)
    reusing = replace(read_mla(config), top_k=indexer.top_k)
    picking = replace(reusing, indexer=indexer)
    model = deepseek_v3.describe_latent(config, lambda i: reusing if i in shared else picking)
    return replace(model, reused_picks=tuple((i, indexer.top_k) for i in sorted(shared)))


def _with_dense_layers(config: Config) -> Config:
    """transformers also lists each layer's kind of MLP, and that list decides."""
    if not config.has("mlp_layer_types"):
        return config
    kinds, layers = config.texts("mlp_layer_types"), read_layer_count(config)
    dense = kinds.count("dense")
    if kinds != ("dense",) * dense + ("sparse",) * (layers - dense):
        fix = f"it must give dense and then sparse, for {layers} layers in all"
        raise config.error("mlp_layer_types", fix)
    return replace(config, values={**config.values, "first_k_dense_replace": dense})
