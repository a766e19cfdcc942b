"""Every key, flag and variable of TensorRT-LLM that is known here, and what becomes of it.

A key that could change an answer or a benchmark's meaning is never passed over: it is mapped or
refused. `python -m disagg_cli.trtllm.manual` puts these tables into docs/trtllm.md.
"""

from disagg_api.spec import RoleName
from disagg_cli.importer import values
from disagg_cli.importer.entries import Vocabulary
from disagg_cli.importer.rules import (
    ByType,
    Choice,
    Informs,
    Instead,
    Maps,
    NoEffect,
    Refused,
    Switch,
    Table,
    each,
)
from disagg_cli.importer.values import boolean, name, number, opposite, positive, whole


def _generation_config(value: object) -> bool:
    """Whether the model's own sampling defaults apply."""
    if values.word(value) not in ("auto", "trtllm"):
        raise ValueError("must be auto or trtllm; give other defaults in spec.router.sampling")
    return values.word(value) == "auto"


_SPECULATION = "engine.speculation"
_MPI = "the MPI transport, which its makers deprecated, runs over UCX"
_MOONCAKE = "there is no Mooncake transport, so UCX carries the KV"
_TUNING = NoEffect("it tunes TensorRT-LLM's own kernels or runtime")
_AS_CONFIGURED = Refused(
    "the model runs as its config.json says; change that in a copy, or remove this"
)
_STATISTICS = NoEffect("/metrics and the router's request log are always on")
_TEXT_ONLY = NoEffect("only text is served, and a request with media gets a 400")
_PLUG_IN = Refused("it names Python code to load into TensorRT-LLM, which is not here; remove it")
_OWN_DISCOVERY = NoEffect("workers are found by `urls`, or on Kubernetes by their pods")
_ADDRESS = NoEffect("a spec has no addresses; only `disagg trtllm-serve disaggregated` uses it")
_NO_DRAFTER = Refused("there is no such drafter; use MTP, Eagle3, DraftTarget or NGram")

_MODEL: Table = {
    "model": Maps("model.name", name),
    "revision": Maps("model.revision", name),
    "served_model_name": Maps("model.servedName", name),
    "dtype": Choice(
        "model.dtype",
        {
            "auto": "auto",
            "bfloat16": "bfloat16",
            "float32": "float32",
            "float16": Instead("auto", "a GPU keeps a float16 checkpoint in float16"),
        },
    ),
    "tokenizer": Informs("tokenizer", name, "it must name the model, whose tokenizer is used"),
    "chat_template": Maps("router.chatTemplate", values.template),
    "tool_parser": Choice(
        "router.toolFormat",
        {
            "auto": "auto",
            "qwen3": "hermes",
            "qwen3_coder": "qwenXml",
            "kimi_k2": "kimi",
            "deepseek_v3": "deepseek",
            "deepseek_v31": "deepseek",
            "deepseek_v32": "dsml",
            "deepseek_v4": "dsml",
        },
    ),
    "reasoning_parser": Choice(
        "router.reasoning",
        {"auto": "auto"}
        | dict.fromkeys(("deepseek-r1", "deepseek_v4", "qwen3", "kimi_k2", "kimi_k25"), "think"),
    ),
    "otlp_traces_endpoint": Maps("tracing.endpoint", values.collector),
    "backend": NoEffect("there is one engine, and it reads Hugging Face checkpoints"),
    "trust_remote_code": NoEffect("a model's own code is never run"),
    "guided_decoding_backend": NoEffect("structured output is always on, through llguidance"),
    "allow_request_chat_template": NoEffect("a request cannot bring its own template"),
    "load_format": Refused("weights are always read from the checkpoint; remove it", ("auto",)),
    "generation_config": Maps("router.sampling.useGenerationConfig", _generation_config),
    "checkpoint_format": Refused("only Hugging Face checkpoints are read", ("hf",)),
    "custom_tokenizer": Refused("the model's own tokenizer is used; remove it", ("deepseek_v4",)),
    "tokenizer_mode": Refused("there is only the fast tokenizer; remove it", ("auto",)),
    **each(
        "tokenizer_revision skip_tokenizer_init postprocess_tokenizer_dir",
        Refused("the model's own tokenizer is used; remove it"),
    ),
    "model_kwargs": _AS_CONFIGURED,
    "sparse_attention_config.algorithm": Refused(_AS_CONFIGURED.why, ("deepseek_v4",)),
    "sparse_attention_config.enable_heuristic_topk": _TUNING,
    **each(
        "quant_config force_dynamic_quantization",
        Refused("use a quantized checkpoint or, on the CPU, model.quantization"),
    ),
    **each(
        "enable_lora lora_config peft_cache_config",
        Refused("list adapters in spec.model.adapters, and have requests name them in `model`"),
    ),
    **each(
        "kv_connector_config checkpoint_loader post_processor_hook batched_logits_processor "
        "custom_module_dirs middleware",
        _PLUG_IN,
    ),
    **each(
        "mm_encoder_only enable_visual_gen visual_gen_args grpc enable_sleep_mode sleep_config "
        "enable_sleep gather_generation_logits",
        Refused("only text generation over the OpenAI API is served; remove it"),
    ),
    **each(
        "media_io_kwargs video_pruning_rate num_input_processor_workers num_media_load_workers",
        _TEXT_ONLY,
    ),
}

_PARALLELISM: Table = {
    "tensor_parallel_size": Maps("parallel.tensor", positive),
    "pipeline_parallel_size": Maps("parallel.pipeline", positive),
    "moe_expert_parallel_size": Maps("parallel.expert", positive, unset=("-1",)),
    "moe_tensor_parallel_size": Informs(
        "expert_tensor", positive, "parallel.expert is parallel.tensor divided by it", ("-1",)
    ),
    "enable_attention_dp": Maps("parallel.attentionData", boolean),
    "gpus_per_node": Informs("gpus_per_node", positive, "nodes is the ranks divided by it"),
    **each(
        "context_parallel_size cp_config moe_cluster_parallel_size",
        Refused("there is only tensor, pipeline, expert and data parallelism", ("1", "-1")),
    ),
    "pp_partition": NoEffect("stages get equal shares of the layers"),
    "enable_lm_head_tp_in_adp": NoEffect("the output layer is always split among the ranks"),
    "attention_dp_config": NoEffect("the worker's scheduler places requests on ranks by itself"),
    **each(
        "orchestrator_type ray_worker_extension_cls ray_placement_config ray_worker_nsight_options",
        NoEffect("a worker starts its own ranks"),
    ),
}

_SCHEDULING: Table = {
    "max_batch_size": Maps("engine.maxBatchSize", positive),
    "max_num_tokens": Maps("engine.maxBatchTokens", positive),
    "max_seq_len": Maps("engine.maxSeqLen", positive),
    "max_input_len": NoEffect("max_seq_len is the only limit on a prompt"),
    "fail_fast_on_attention_window_too_large": NoEffect(
        "a request that the KV cache could never hold gets a 400"
    ),
    "max_beam_width": Refused("there is no beam search; remove it", ("1",)),
    "decoding_config": Refused("it is the TensorRT backend's; use speculative_config"),
    "disable_overlap_scheduler": Maps("engine.overlap", opposite),
    "enable_overlap_scheduler": Maps("engine.overlap", boolean),
    "enable_chunked_prefill": NoEffect("a prompt beyond max_num_tokens is always chunked"),
    "scheduler_config.capacity_scheduler_policy": Choice(
        "engine.admission",
        {
            "GUARANTEED_NO_EVICT": "reserve",
            "MAX_UTILIZATION": "preempt",
            "STATIC_BATCH": Refused("requests always join a running batch; remove it"),
        },
    ),
    "scheduler_config.context_chunking_policy": Choice(
        "engine.chunking", {"FIRST_COME_FIRST_SERVED": "firstCome", "EQUAL_PROGRESS": "equalShare"}
    ),
    **each(
        "scheduler_config.dynamic_batch_config scheduler_config.waiting_queue_policy "
        "scheduler_config.use_python_scheduler batch_wait_timeout_ms batch_wait_timeout_iters "
        "batch_wait_max_tokens_ratio agent_percentage agent_types",
        NoEffect("each step takes what is waiting, in order of arrival"),
    ),
    "stream_interval": NoEffect("tokens are streamed as they come"),
    "use_cuda_graph": Maps("engine.cudaGraphs.enabled", boolean),
    "cuda_graph_config.batch_sizes": Maps(
        "engine.cudaGraphs.batchSizes", values.positives, unset=("[]",)
    ),
    "cuda_graph_config.max_batch_size": Informs(
        "largest_graph", positive, "engine.cudaGraphs.batchSizes ends there", ("0",)
    ),
    "cuda_graph_config.enable_padding": NoEffect("a step is always padded to the next graph"),
}

_KV_CACHE: Table = {
    "kv_cache_config.free_gpu_memory_fraction": Maps("engine.kvCache.memoryFraction", number),
    "kv_cache_config.max_tokens": Maps("engine.kvCache.maxTokens", positive),
    "kv_cache_config.tokens_per_block": Maps("engine.kvCache.blockSize", positive),
    "kv_cache_config.enable_block_reuse": Maps("engine.kvCache.prefixReuse", boolean),
    "kv_cache_config.dtype": Choice(
        "engine.kvCache.dtype",
        {
            "auto": "auto",
            "fp8": "fp8",
            "bfloat16": "bfloat16",
            "nvfp4": Refused("the KV cache has no 4-bit form; use fp8"),
        },
    ),
    **each(
        "max_attention_window sink_token_length",
        Refused("attention windows come from the model's config.json; remove it"),
        "kv_cache_config",
    ),
    "kv_cache_config.max_gpu_total_bytes": Refused(
        "the pool is sized by max_tokens or free_gpu_memory_fraction; use one of them", ("0",)
    ),
    **each(
        "enable_partial_reuse copy_on_partial_reuse",
        NoEffect("only whole blocks are reused"),
        "kv_cache_config",
    ),
    **each(
        "host_cache_size onboard_blocks secondary_offload_min_priority use_uvm",
        NoEffect("the host tier is sized in tokens, by engine.kvCache.hostTokens"),
        "kv_cache_config",
    ),
    **each(
        "event_buffer_max_size attention_dp_events_gather_period_ms",
        NoEffect("workers tell routers of their caches by themselves, and nobody else"),
        "kv_cache_config",
    ),
    **each(
        "cross_kv_cache_fraction mamba_ssm_cache_dtype",
        NoEffect("no model that is served here has such a cache"),
        "kv_cache_config",
    ),
    **each(
        "pool_ratio avg_seq_len",
        NoEffect("each kind of cache gets the share of the pool that its window calls for"),
        "kv_cache_config",
    ),
    "kv_cache_config.block_reuse_config": NoEffect(
        "cached blocks are evicted by LRU, whatever conversation they belong to"
    ),
    **each("use_kv_cache_manager_v2 max_util_for_resume", _TUNING, "kv_cache_config"),
    "cache_transceiver_config.backend": Choice(
        "engine.transport",
        {
            "DEFAULT": NoEffect("UCX carries the KV, unless a TRTLLM_USE_ variable says otherwise"),
            "UCX": "ucx",
            "NIXL": "nixl",
            "MPI": Instead("ucx", _MPI),
            "MOONCAKE": Instead("ucx", _MOONCAKE),
        },
    ),
    **each(
        "max_tokens_in_buffer kv_cache_bounce_size_mb agent_bounce_buffer_enable "
        "agent_bounce_params transceiver_runtime",
        NoEffect("a hand-off sizes its own buffers"),
        "cache_transceiver_config",
    ),
    **each(
        "kv_transfer_timeout_ms kv_transfer_sender_future_timeout_ms",
        NoEffect("a hand-off ends when its peer is lost or stalls, and is then tried again"),
        "cache_transceiver_config",
    ),
}

_DRAFTING: Table = {
    "decoding_type": Choice(
        f"{_SPECULATION}.method",
        {
            "MTP": "mtp",
            "Eagle3": "eagle3",
            "Eagle": "eagle3",
            "DraftTarget": "draft",
            "NGram": "ngram",
            "AUTO": "ngram",
            **dict.fromkeys(("Medusa", "Lookahead", "PARD"), _NO_DRAFTER),
        },
    ),
    "max_draft_len": Maps(f"{_SPECULATION}.draftTokens", positive),
    "speculative_model": Maps(f"{_SPECULATION}.model", name),
    "max_matching_ngram_size": Maps(f"{_SPECULATION}.ngram.maxMatch", positive),
    "use_rejection_sampling": Switch(f"{_SPECULATION}.acceptance", "rejection"),
    "use_relaxed_acceptance_for_thinking": Switch(f"{_SPECULATION}.acceptance", "relaxed"),
    "relaxed_topk": Maps(f"{_SPECULATION}.relaxed.topK", positive),
    "relaxed_delta": Maps(f"{_SPECULATION}.relaxed.delta", number),
    "begin_thinking_phase_token": Maps(f"{_SPECULATION}.relaxed.beginThinkingToken", whole),
    "end_thinking_phase_token": Maps(f"{_SPECULATION}.relaxed.endThinkingToken", whole),
    "allow_advanced_sampling": NoEffect("drafts are verified under any sampling settings"),
    **each(
        "eagle3_one_model mtp_eagle_one_model use_mtp_vanilla eagle3_model_arch num_eagle_layers",
        NoEffect("the drafter runs in the worker, as its checkpoint describes it"),
    ),
    **each(
        "eagle_choices use_dynamic_tree dynamic_tree_max_topK max_total_draft_tokens "
        "max_non_leaves_per_layer",
        NoEffect("drafts are one chain, and never a tree"),
    ),
    **each(
        "max_concurrency draft_len_schedule acceptance_window acceptance_length_threshold",
        NoEffect("drafting is not switched by load or by acceptance"),
    ),
    **each(
        "is_keep_all is_use_oldest is_public_pool",
        NoEffect("n-grams are looked up in the request's own tokens"),
    ),
    "eagle3_layers_to_capture": Refused("the head's config.json names the layers; put them there"),
}

_RUNTIME: Table = {
    **each(
        "moe_config nvfp4_gemm_config torch_compile_config attn_backend sampler_type "
        "allreduce_strategy enable_autotuner enable_min_latency disable_flashinfer_sampling "
        "sampler_force_async_worker use_cute_dsl_blockscaling_mm use_cute_dsl_blockscaling_bmm "
        "garbage_collection_gen0_threshold enable_layerwise_nvtx_marker enable_locality_domains "
        "layer_wise_benchmarks_config moe_backend moe_max_num_tokens moe_load_balancer "
        "autotuner_enabled torch_compile_enabled enable_trtllm_sampler mixed_sampler",
        _TUNING,
    ),
    **each(
        "print_iter_log enable_iter_perf_stats enable_iter_req_stats iter_stats_max_iterations "
        "request_stats_max_iterations max_stats_len return_perf_metrics perf_metrics_max_requests "
        "perf_metrics_output_dir enable_energy_metrics",
        _STATISTICS,
    ),
    **each(
        "num_postprocess_workers num_serve_frontends", NoEffect("the router does the detokenizing")
    ),
    **each("disagg_cluster disagg_cluster_uri metadata_server_config_file", _OWN_DISCOVERY),
    **each("telemetry no_telemetry telemetry_config", NoEffect("no usage data is ever sent")),
    "internal_request_auth_key": NoEffect("workers demand DISAGG_WORKER_TOKEN on every call"),
    "env_overrides": Refused("set these variables in the environment, or in the pod template"),
}

WORKER: Table = {
    **_MODEL,
    **_PARALLELISM,
    **_SCHEDULING,
    **_KV_CACHE,
    **{f"speculative_config.{key}": rule for key, rule in _DRAFTING.items()},
    **_RUNTIME,
}

ORCHESTRATOR: Table = {
    **each("hostname port urls", _ADDRESS),
    "num_instances": Maps("replicas", whole),
    "router": ByType(
        "router.placement",
        {
            "round_robin": "roundRobin",
            "kv_cache_aware": "cacheAndLoad",
            "load_balancing": Instead("cacheAndLoad", "cached prefixes count as well as load"),
            "conversation": Instead("cacheAndLoad", "a conversation follows its cached prefix"),
        },
    ),
    "conditional_disagg_config.max_local_prefill_length": Maps("router.localPrefillTokens", whole),
    "otlp_config.otlp_traces_endpoint": Maps("tracing.endpoint", values.collector),
    "max_retries": NoEffect("a request that loses its worker goes on from where it was on another"),
    "schedule_style": NoEffect(
        "decode always asks prefill, and reserves its blocks when that starts"
    ),
    **each(
        "num_workers disagg_coordinator_url node_id",
        NoEffect("a router is one process; several may share the workers, with no coordinator"),
    ),
    **each("gen_strip_message_history gen_tokids_ctxbytes", NoEffect("workers see only token ids")),
    "server_keep_alive_timeout": NoEffect("the router has its own limit for idle connections"),
}

ALL_KEYS = WORKER | ORCHESTRATOR
# The sections of an orchestrator's file. Each takes any key, and inherits those outside it.
GROUPS: dict[RoleName, str] = {"prefill": "context_servers", "decode": "generation_servers"}

VARIABLES: Table = {
    "TRTLLM_USE_UCX_KVCACHE": Switch("engine.transport", "ucx"),
    "TRTLLM_USE_NIXL_KVCACHE": Switch("engine.transport", "nixl"),
    "TRTLLM_USE_MPI_KVCACHE": Switch("engine.transport", "ucx", _MPI),
    "TRTLLM_USE_MOONCAKE_KVCACHE": Switch("engine.transport", "ucx", _MOONCAKE),
    "TRTLLM_NIXL_KVCACHE_BACKEND": NoEffect("NIXL always runs over UCX"),
    "TRTLLM_DISABLE_KV_CACHE_TRANSFER_OVERLAP": NoEffect("decode never waits for a transfer"),
    "TRTLLM_KVCACHE_TIME_OUTPUT_PATH": NoEffect("the request log has each hand-off's time"),
    "TLLM_BENCHMARK_REQ_QUEUES_SIZE": Maps("engine.batchGate", positive, unset=("0",)),
    "TRTLLM_DISAGG_BENCHMARK_GEN_ONLY": Refused(
        "decode never runs on invented KV; set TLLM_BENCHMARK_REQ_QUEUES_SIZE in its place, and "
        "measure with `disagg bench --only decode`",
        ("0",),
    ),
    "TLLM_SPEC_DECODE_FORCE_NUM_ACCEPTED_TOKENS": Refused(
        "drafts are always verified, so the figures would not compare; unset it", ("0",)
    ),
    **each("TRTLLM_* TLLM_*", NoEffect("only TensorRT-LLM reads it")),
}
HAND_OFF_VARIABLES = [name for name in VARIABLES if name.startswith("TRTLLM_USE_")]

# Flags, and the keys of older releases and of launchers. In one file, today's spelling wins.
SPELLINGS = {
    "hf_revision": "revision",
    "tp_size": "tensor_parallel_size",
    "pp_size": "pipeline_parallel_size",
    "cp_size": "context_parallel_size",
    "ep_size": "moe_expert_parallel_size",
    "cluster_size": "moe_cluster_parallel_size",
    "free_gpu_memory_fraction": "kv_cache_config.free_gpu_memory_fraction",
    "kv_cache_free_gpu_memory_fraction": "kv_cache_config.free_gpu_memory_fraction",
    "kv_cache_free_gpu_mem_fraction": "kv_cache_config.free_gpu_memory_fraction",
    "kv_cache_dtype": "kv_cache_config.dtype",
    "cuda_graph_batch_sizes": "cuda_graph_config.batch_sizes",
    "cuda_graph_max_batch_size": "cuda_graph_config.max_batch_size",
    "cuda_graph_padding_enabled": "cuda_graph_config.enable_padding",
    "cuda_graph_config.padding_enabled": "cuda_graph_config.enable_padding",
    "cache_transceiver_config.max_num_tokens": "cache_transceiver_config.max_tokens_in_buffer",
    "speculative_config.num_nextn_predict_layers": "speculative_config.max_draft_len",
    "speculative_config.prompt_lookup_num_tokens": "speculative_config.max_draft_len",
    "speculative_config.speculative_model_dir": "speculative_config.speculative_model",
    "speculative_config.pytorch_weights_path": "speculative_config.speculative_model",
}
WRAPPERS = ("pytorch_backend_config", "build_config", "llm_api_args")
_WHEN_NULL = {"cuda_graph_config": ("use_cuda_graph", False)}
WORKER_FILE = Vocabulary(WORKER, SPELLINGS, WRAPPERS, _WHEN_NULL)
ORCHESTRATOR_FILE = Vocabulary(ALL_KEYS, SPELLINGS, WRAPPERS, _WHEN_NULL, [*GROUPS.values()])

# TensorRT-LLM's defaults that are kept, by the field and value that bring them into play.
THEIR_DEFAULTS: dict[tuple[str, str], dict[str, float]] = {
    (f"{_SPECULATION}.method", "mtp"): {f"{_SPECULATION}.draftTokens": 1},
    (f"{_SPECULATION}.method", "ngram"): {
        f"{_SPECULATION}.ngram.minMatch": 1,
        f"{_SPECULATION}.ngram.maxMatch": 2,
    },
    (f"{_SPECULATION}.acceptance", "relaxed"): {
        f"{_SPECULATION}.relaxed.topK": 1,
        f"{_SPECULATION}.relaxed.delta": 0.0,
        f"{_SPECULATION}.relaxed.beginThinkingToken": 128798,
        f"{_SPECULATION}.relaxed.endThinkingToken": 128799,
    },
}

# The flags of `trtllm-serve serve` that stand for keys: those with a value, and those without.
FLAGS = (  # noqa: SIM905
    "backend tokenizer custom_tokenizer revision hf_revision served_model_name chat_template "
    "tool_parser reasoning_parser otlp_traces_endpoint max_batch_size max_num_tokens max_seq_len "
    "max_beam_width tensor_parallel_size tp_size pipeline_parallel_size pp_size "
    "context_parallel_size cp_size moe_expert_parallel_size ep_size moe_cluster_parallel_size "
    "cluster_size gpus_per_node free_gpu_memory_fraction kv_cache_free_gpu_memory_fraction "
    "kv_cache_dtype num_postprocess_workers num_serve_frontends num_input_processor_workers "
    "num_media_load_workers metadata_server_config_file disagg_cluster_uri media_io_kwargs "
    "video_pruning_rate post_processor_hook custom_module_dirs middleware visual_gen_args "
    "agent_percentage agent_types generation_config"
).split()
SWITCHES = (  # noqa: SIM905
    "trust_remote_code enable_chunked_prefill enable_attention_dp enable_locality_domains "
    "allow_request_chat_template telemetry no_telemetry grpc enable_visual_gen enable_sleep_mode "
    "fail_fast_on_attention_window_too_large"
).split()
