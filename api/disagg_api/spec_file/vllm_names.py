"""The fields that stand for vLLM's settings, for those who write its names from habit."""

import re

from disagg_api.spec import ROLES

# A field under `parallel` is in each role.
VLLM_NAMES = {
    "allowed_origins": "router.allowedOrigins",
    "api_key": "security.apiKeys",
    "async_scheduling": "engine.overlap",
    "block_size": "engine.kvCache.blockSize",
    "chat_template": "router.chatTemplate",
    "data_parallel_size": "parallel.attentionData",
    "default_chat_template_kwargs": "router.chatTemplateKwargs",
    "dtype": "model.dtype",
    "enable_expert_parallel": "parallel.expert",
    "enable_lora": "model.adapters",
    "enable_prefix_caching": "engine.kvCache.prefixReuse",
    "enforce_eager": "engine.cudaGraphs.enabled",
    "generation_config": "router.sampling.useGenerationConfig",
    "gpu_memory_utilization": "engine.kvCache.memoryFraction",
    "hf_token": "model.tokenSecret",
    "kv_cache_dtype": "engine.kvCache.dtype",
    "kv_offloading_size": "engine.kvCache.hostTokens",
    "lora_modules": "model.adapters",
    "max_lora_rank": "engine.lora.maxRank",
    "max_loras": "engine.lora.slots",
    "max_model_len": "engine.maxSeqLen",
    "max_num_batched_tokens": "engine.maxBatchTokens",
    "max_num_inflight_kv_loads": "engine.maxTransfers",
    "max_num_queued_reqs": "router.maxQueue",
    "max_num_seqs": "engine.maxBatchSize",
    "num_gpu_blocks_override": "engine.kvCache.maxTokens",
    "num_speculative_tokens": "engine.speculation.draftTokens",
    "otlp_traces_endpoint": "tracing.endpoint",
    "override_generation_config": "router.sampling",
    "pipeline_parallel_size": "parallel.pipeline",
    "reasoning_parser": "router.reasoning",
    "revision": "model.revision",
    "served_model_name": "model.servedName",
    "shutdown_timeout": "router.drainTimeout",
    "speculative_config": "engine.speculation",
    "ssl_certfile": "security.tls",
    "ssl_keyfile": "security.tls",
    "tensor_parallel_size": "parallel.tensor",
    "tool_call_parser": "router.toolFormat",
}


def paths_for(name: str, role: str | None = None) -> list[str]:
    """Returns the paths below `spec` for a name in any case, as seen from inside a role."""
    folded = re.sub("[-_]", "", name).lower()
    field = next((its for key, its in VLLM_NAMES.items() if key.replace("_", "") == folded), None)
    if field is None:
        return []
    if role in ROLES and field.startswith(("engine.", "parallel.")):
        return [f"{role}.{field}"]
    return [f"{each}.{field}" for each in ROLES] if field.startswith("parallel.") else [field]
