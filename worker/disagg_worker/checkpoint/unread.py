"""Reports config.json fields that no model family read, so that none is silently ignored."""

from collections.abc import Iterator
from fnmatch import fnmatchcase

from disagg_worker.checkpoint.config import Config

MAX_NAMED_FIELDS = 8

# Some engine, or some checkpoint's own code, computes another result for these.
# Each has the value at which it changes nothing.
_UNSUPPORTED: dict[str, object] = {
    "add_cross_attention": False,
    "alibi": False,
    "attention_multiplier": None,
    "attn_logit_softcapping": 0,
    "clip_qkv": None,
    "embedding_multiplier": 1,
    "final_logit_softcapping": 0,
    "is_causal": True,
    "is_encoder_decoder": False,
    "llama_4_scaling": None,
    "llama_4_scaling_beta": 0,
    "logit_scale": 1,
    "logits_scaling": 1,
    "query_pre_attn_scalar": None,
    "residual_multiplier": 1,
    "scale_depth": None,
    "scale_emb": 1,
    "use_bidirectional_attention": False,
}

_HARMLESS = " ".join(
    [
        # Bookkeeping.
        "_* *_version auto_map model_type name_or_path tokenizer_class transformers.js_config",
        "is_llama_config for_llm_compressor unsloth_* use_cache use_bfloat16 torchscript",
        "*_token_id *_token_index *_placeholder id2label label2id problem_type finetuning_task",
        "task_specific_params output_* return_dict* is_decoder tie_encoder_decoder pruned_heads",
        "cross_attention_hidden_size chunk_size_feed_forward prefix dtype torch_dtype",
        # Training, and how it was parallelized.
        "*dropout initializer_range pretraining_tp ep_size *aux_loss* seq_aux router_jitter_noise",
        "ignore_index tf_legacy_loss",
        # Generation: transformers 4 wrote its defaults into every section.
        "do_sample temperature top_k top_p typical_p *_penalty *_length *no_repeat_ngram_size",
        "num_beam* num_return_sequences early_stopping bad_words_ids *suppress_tokens",
        "remove_invalid_values",
        # Images, which are refused.
        "vision_config use_unified_vision_chunk",
        # Idle unless another field says so, or given by the others and the tensors.
        "sliding_window max_window_layers intermediate_size* head_dim qk_head_dim rope_theta",
        "attn_scale floor_scale no*_layer_interval topk_method type expert_dtype dspark_*",
        "tie_word_embeddings quantization_config architectures attention_bias mlp_bias",
    ]
).split()


def refuse_unsupported(config: Config) -> None:
    for section, field in _unread(config):
        if field in _UNSUPPORTED and section.values[field] != _UNSUPPORTED[field]:
            raise section.error(field, "it changes the result, so use a model without it")


def unknown_field_notes(config: Config) -> Iterator[str]:
    """Yields warnings only: tools leave many stray fields, and transformers ignores them."""
    unknown = [
        section.prefix + field
        for section, field in _unread(config)
        if field not in _UNSUPPORTED and not any(fnmatchcase(field, each) for each in _HARMLESS)
    ]
    if unknown:
        names = ", ".join(repr(name[:80]) for name in unknown[:MAX_NAMED_FIELDS])
        yield f"{config.path} has fields that are not known, and have no effect: {names}"


def _unread(config: Config) -> Iterator[tuple[Config, str]]:
    text = config.text
    sections = [config, text] if text.prefix else [config]
    sections += [text.section(name) for name in ("rope_scaling", "rope_parameters")]
    for section in sections:
        for field, value in section.values.items():
            if value is not None and section.prefix + field not in config.asked:
                yield section, field
