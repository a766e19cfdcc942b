"""GLM-5 to 5.3: DeepSeek-V3.2's layers. From 5.2, most of them reuse an earlier indexer's picks."""

from disagg_worker.checkpoint.config import Config
from disagg_worker.models.architecture import Architecture, read_layer_count
from disagg_worker.models.families import deepseek_v32

ARCHITECTURES = ("GlmMoeDsaForCausalLM",)

# What transformers takes for a field that is left out.
DEFAULTS = deepseek_v32.DEFAULTS | {
    "vocab_size": 154880,
    "hidden_size": 6144,
    "intermediate_size": 12288,
    "num_hidden_layers": 78,
    "num_attention_heads": 64,
    "max_position_embeddings": 202752,
    "rms_norm_eps": 1e-5,
    "q_lora_rank": 2048,
    "qk_nope_head_dim": 192,
    "v_head_dim": 256,
    "n_group": 1,
    "topk_group": 1,
    "index_n_heads": 32,
}
_IS_SHARED = {"full": False, "F": False, "shared": True, "S": True}


def describe(config: Config) -> Architecture:
    config = config.with_defaults(DEFAULTS)
    config.choice("moe_router_dtype", ("float32",), "float32")
    # It lets an engine save work on later drafts. Here each draft makes its own picks.
    config.ignore("index_share_for_mtp_iteration")
    # NVIDIA's configs repeat n_routed_experts under this name.
    config.ignore("num_experts")
    return deepseek_v32.describe_sparse(config, interleaved=True, shared=_shared_layers(config))


def _shared_layers(config: Config) -> frozenset[int]:
    """A list overrides a pattern such as "FSSF", and that overrides a period."""
    layers = read_layer_count(config)
    period = max(config.count("index_topk_freq", 1, least=0), 1)
    offset = config.count("index_skip_topk_offset", 2, least=0)
    given = [field for field in ("indexer_types", "index_topk_pattern") if config.has(field)]
    if not given:
        field = "index_skip_topk_offset"
        shared = [max(index - offset + 1, 0) % period > 0 for index in range(layers)]
    else:
        field = given[0]
        kinds = config.get(field) if isinstance(config.get(field), str) else config.texts(field)
        if len(kinds) != layers or not {*kinds} <= _IS_SHARED.keys():
            raise config.error(field, f"it must give full (F) or shared (S) for {layers} layers")
        shared = [_IS_SHARED[kind] for kind in kinds]
    if shared[0]:
        raise config.error(field, "the first layer must have an indexer of its own")
    return frozenset(index for index in range(layers) if shared[index])
