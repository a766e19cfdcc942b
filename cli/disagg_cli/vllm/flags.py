"""Every flag and variable of `vllm serve` that is known here, and what becomes of it.

These are vLLM 0.36's, and those of earlier releases that launch scripts still have. A flag that
could change an answer is never passed over: it is mapped or refused.
`python -m disagg_cli.vllm.manual` puts these tables into docs/vllm.md.

After a name, `?` marks a switch and `+` a flag with several values. `NAME.KEY` is a key of the
flag's JSON.
"""

from typing import Any

from disagg_cli.importer import values
from disagg_cli.importer.entries import Vocabulary
from disagg_cli.importer.report import KeyResult
from disagg_cli.importer.rules import (
    UNSET,
    Choice,
    Computed,
    Informs,
    Instead,
    Maps,
    NoEffect,
    Outcome,
    Refused,
    Switch,
    Table,
    each,
    sets,
)
from disagg_cli.importer.values import boolean, number, opposite, positive, whole, word
from disagg_cli.vllm.values import adapters, are_keys, mapping, name, names, origins, seconds, size

GPU_SHARE = "engine.kvCache.memoryFraction"
_SPECULATION = "engine.speculation"
_TUNING = NoEffect("it tunes vLLM's own kernels or runtime")
_TEXT_ONLY = NoEffect("only text is served, and a request with media gets a 400")
_GENERATION_ONLY = "only text generation over HTTP is served; remove it"
_PLUG_IN = "it names Python code to load into vLLM, which is not here; remove it"
_OWN_TOKENIZER = "the model's own tokenizer is used; remove it"
_AS_CONFIGURED = "the model runs as its config.json says; change that in a copy, or remove this"
_REQUEST_LOG = NoEffect("the router logs one line for each request, as router.requestLog says")
_OWN_RANKS = NoEffect("a worker starts and connects its own ranks")
_FOLLOWER = "this command is for a further node; `disagg import` the first node's, for all of them"
_HOST_TIER = NoEffect("the host tier is sized in tokens, by engine.kvCache.hostTokens")
_IN_EACH_REQUEST = "the server has no default for it; send it in each request"
_DETAIL = NoEffect("it only tunes a feature that is refused here")


def _served_names(value: Any) -> Outcome:
    first, *others = names(value)
    outcome = sets("model.servedName", first, "router.anyModel takes the others" * bool(others))
    return (
        outcome._replace(fields={**outcome.fields, "router.anyModel": True}) if others else outcome
    )


def _generation_config(value: Any) -> bool:
    if word(value) not in ("auto", "vllm"):
        raise ValueError(
            "must be auto or vllm; give other defaults in --override-generation-config"
        )
    return word(value) == "auto"


def _quantization(value: Any) -> Outcome:
    if word(value) == "int8_per_channel_weight_only":
        return sets("model.quantization", "int8")
    if word(value) in _STORED_FORMATS:
        words = "a checkpoint is read in the format that it declares, so it must be a quantized one"
        return Outcome(KeyResult.MAPPED, words, {"quantized": True})
    raise ValueError(f"is not read here; use a checkpoint in one of {', '.join(_STORED_FORMATS)}")


_STORED_FORMATS = (  # noqa: SIM905
    "fp8 mxfp4 modelopt modelopt_fp4 modelopt_mixed compressed-tensors gpt_oss_mxfp4 "
    "deepseek_v4_fp8 awq auto_awq awq_marlin gptq auto_gptq gptq_marlin moe_wna16 "
    "auto-round inc"
).split()

_MODEL: Table = {
    "model": Maps("model.name", name),
    "revision": Maps("model.revision", name),
    "served_model_name+": Computed(
        _served_names, "`model.servedName` is the first. With more, `router.anyModel` is set"
    ),
    "dtype": Choice(
        "model.dtype",
        {"auto": "auto", "bfloat16": "bfloat16", "float32": "float32", "float": "float32"}
        | dict.fromkeys(
            ("float16", "half"),
            Instead("auto", "a GPU keeps a float16 checkpoint in float16, and converts no other"),
        ),
    ),
    "max_model_len": Maps("engine.maxSeqLen", size, unset=("auto", "-1")),
    "quantization": Computed(
        _quantization,
        "`int8_per_channel_weight_only` is `model.quantization: int8`. These need a checkpoint "
        f"that is stored quantized, and it is read as it declares: {', '.join(_STORED_FORMATS)}",
    ),
    "quantization_config": Refused("use a quantized checkpoint or, on the CPU, model.quantization"),
    "allow_deprecated_quantization?": NoEffect("a checkpoint's format is either read or refused"),
    "device": Choice(
        "engine.device", {"auto": NoEffect("it asks for the default"), "cuda": "cuda", "cpu": "cpu"}
    ),
    "tokenizer": Informs("tokenizer", name, "it must name the model, whose tokenizer is used"),
    "tokenizer_mode": Refused(_OWN_TOKENIZER, ("auto", "hf", "deepseek_v32", "deepseek_v4")),
    **each("tokenizer_revision skip_tokenizer_init?", Refused(_OWN_TOKENIZER)),
    **each("trust_remote_code? code_revision", NoEffect("a model's own code is never run")),
    **each(
        "hf_overrides hf_config_path rope_scaling rope_theta disable_sliding_window? engram_config",
        Refused(_AS_CONFIGURED),
    ),
    "config_format": Refused("only Hugging Face's config.json is read; remove it", ("auto", "hf")),
    "model_impl": Refused(
        "a model runs on our code if it has a family here, and else on transformers'; remove it",
        ("auto", "vllm", "transformers"),
    ),
    **each("runner task", Refused(_GENERATION_ONLY, ("auto", "generate"))),
    "convert": Refused(_GENERATION_ONLY, ("auto", "none")),
    **each(
        "pooler_config diffusion_config mm_encoder_only? enable_prompt_embeds? ec_transfer_config "
        "grpc? grpc_port tokens_only? enable_scale_out? enable_prompt_token_ids?",
        Refused(_GENERATION_ONLY),
    ),
    **each(
        "enable_sleep_mode? checkpoint_prepare_on_startup? weight_transfer_config",
        Refused("a worker keeps the weights that it loaded until it exits; remove it"),
    ),
    **each(
        "enable_return_routed_experts? return_sampling_mask? enable_trace_replay? "
        "aux_output_config",
        Refused("an answer has only tokens and their logprobs; remove it"),
    ),
    **each(
        "model_class_overrides logits_processors+ io_processor_plugin tool_parser_plugin "
        "reasoning_parser_plugin worker_extension_cls scheduler_cls middleware",
        Refused(_PLUG_IN),
    ),
    "worker_cls": Refused(_PLUG_IN, ("auto",)),
    "additional_config": Refused("it is for a vLLM plug-in, which is not here; remove it"),
    **each(
        "sleep_mode_backend sleep_mode_offload_cudagraph? sleep_preserve_parameter_names+ "
        "enable_nccl_comm_suspend? enable_flash_late_interaction? endpoint_plugin_stop_timeout "
        "cohere_is_reasoning_model? cohere_format",
        _DETAIL,
    ),
    **each(
        "language_model_only? limit_mm_per_prompt enable_mm_embeds? media_io_kwargs "
        "allowed_local_media_path allowed_media_domains+ mm_processor_kwargs mm_processor_cache_gb "
        "mm_processor_cache_type mm_hasher_algorithm mm_shm_cache_max_object_size_mb "
        "mm_shm_cache_buffer_name mm_encoder_tp_mode mm_encoder_attn_backend mm_encoder_attn_dtype "
        "mm_encoder_fp8_scale_path mm_encoder_fp8_scale_save_path mm_encoder_fp8_scale_save_margin "
        "mm_encoder_fp8_scale_save_every_wrap? interleave_mm_strings? skip_mm_profiling? "
        "video_pruning_rate video_pruning_method mm_tensor_ipc mm_processor_device "
        "mm_ipc_gpu_memory_gb mm_device_do_normalize? disable_chunked_mm_input? encoder_cache_size "
        "ec_events_config ec_manager_config trust_request_mm_kwargs? mm_tensor_refs_config "
        "enable_shm_tensor_arena? disable_mm_preprocessor_cache? default_mm_loras",
        _TEXT_ONLY,
    ),
}


def _hub_token(value: Any) -> Outcome:
    if isinstance(value, bool):
        return Outcome(KeyResult.NO_EFFECT, "the token of `hf auth login` is always used")
    return Outcome(KeyResult.MAPPED, "it is the hub's token", {"hub_token": str(value)})


_HUB_TOKEN = Computed(
    _hub_token, "The hub's token. An import names a Secret in `model.tokenSecret`"
)

_LOADING: Table = {
    "hf_token": _HUB_TOKEN,
    "download_dir": Informs("download_dir", name, "it is the hub's cache, for `disagg vllm serve`"),
    "load_format": Refused(
        "weights are always read from Hugging Face's safetensors files; remove it",
        ("auto", "hf", "safetensors", "fastsafetensors", "instanttensor", "runai_streamer"),
    ),
    **each(
        "safetensors_load_strategy safetensors_prefetch_num_threads "
        "safetensors_prefetch_block_size model_loader_extra_config ignore_patterns+ "
        "use_tqdm_on_load? release_weight_page_cache? pt_load_map_location "
        "shuffle_safetensors_files? max_parallel_loading_workers enable_ep_weight_filter? "
        "model_share_config",
        NoEffect("each rank reads its own part of the weights, in its own way"),
    ),
    **each(
        "cpu_offload_gb offload_group_size",
        Refused("all weights stay on the device; use more GPUs or a quantized checkpoint", ("0",)),
    ),
    **each(
        "offload_backend cpu_offload_params+ offload_num_in_group offload_prefetch_step "
        "offload_params+",
        _DETAIL,
    ),
}

_ADAPTERS: Table = {
    "enable_lora?": Informs("lora", boolean, "if on, workers keep room for model.adapters"),
    "lora_modules+": Maps("model.adapters", adapters),
    "max_lora_rank": Maps("engine.lora.maxRank", positive),
    "max_loras": Maps("engine.lora.slots", positive),
    "lora_dtype": Refused("adapters have no precision of their own to set; remove it", ("auto",)),
    "lora_target_modules+": Refused("all of an adapter's modules apply; remove it"),
    **each(
        "enable_lora_embedding_modules? enable_tower_connector_lora? max_expert_lora_rank "
        "enable_mixed_moe_lora_format? enable_moe_shared_loras? max_lora_cls_labels "
        "lora_extra_vocab_size",
        NoEffect("an adapter is applied whole, or else refused by name"),
    ),
    **each(
        "max_cpu_loras fully_sharded_loras? specialize_active_lora? lora_split_k_reduction", _TUNING
    ),
}

_SAMPLING: Table = {
    "generation_config": Maps("router.sampling.useGenerationConfig", _generation_config),
    **{
        f"override_generation_config.{key}": Maps(f"router.sampling.{field}", read)
        for key, field, read in (
            ("temperature", "temperature", number),
            ("top_p", "topP", number),
            ("top_k", "topK", whole),
            ("min_p", "minP", number),
            ("presence_penalty", "presencePenalty", number),
            ("frequency_penalty", "frequencyPenalty", number),
            ("repetition_penalty", "repetitionPenalty", number),
        )
    },
    "override_generation_config.max_new_tokens": Refused(
        "the server has no limit of its own on an answer; send max_tokens in each request"
    ),
    "override_generation_config.skip_special_tokens": Computed(
        lambda skip: UNSET if boolean(skip) else Outcome(KeyResult.REFUSED, _IN_EACH_REQUEST),
        f"Refused, unless true: {_IN_EACH_REQUEST}",
    ),
    "override_generation_config.*": NoEffect("vLLM takes no default from this key either"),
    "seed": NoEffect("each request has its own seed, which is random unless it sends one"),
    "max_logprobs": NoEffect("a request may ask for up to 20, and gets a 400 beyond that"),
    "logprobs_mode": Refused("logprobs are the model's own; remove it", ("raw_logprobs",)),
    "masked_token_ids+": Refused("the server bans no token; send logit_bias in each request"),
    "watermark_config": Refused("answers are not watermarked; remove it"),
    **each(
        "structured_outputs_config.backend guided_decoding_backend",
        NoEffect("structured output is always on, through llguidance"),
    ),
    **each(
        "disable_any_whitespace disable_additional_properties enable_in_reasoning",
        Refused("a constraint applies as the request gives it, after any reasoning; remove it"),
        "structured_outputs_config",
    ),
}

_CHAT: Table = {
    "chat_template": Maps("router.chatTemplate", values.template),
    "chat_template_content_format": Refused(
        "a template gets each message's content as a string; remove it", ("auto", "string")
    ),
    "trust_request_chat_template?": NoEffect("a request cannot bring its own template"),
    "default_chat_template_kwargs": Maps("router.chatTemplateKwargs", mapping),
    "reasoning_effort_map": Refused("an effort becomes the nearest that the template knows"),
    "anthropic_disabled_thinking_effort": Refused(
        "a request that disables thinking gets none; remove it", ("auto", "none")
    ),
    "response_role": Refused("answers are always the assistant's; remove it", ("assistant",)),
    "enable_auto_tool_choice?": NoEffect("any chat may have tools"),
    "tool_call_parser": Choice(
        "router.toolFormat",
        {
            **dict.fromkeys(("hermes", "qwen3_json"), "hermes"),
            **dict.fromkeys(("qwen3_coder", "qwen3_xml"), "qwenXml"),
            **dict.fromkeys(("deepseek_v3", "deepseek_v31"), "deepseek"),
            **dict.fromkeys(("deepseek_v32", "deepseek_v4"), "dsml"),
            **dict.fromkeys(("glm45", "glm47"), "glm"),
            **dict.fromkeys(("llama3_json", "llama4_json", "llama4_pythonic", "pythonic"), "llama"),
            "kimi_k2": "kimi",
            "minimax_m2": "minimax",
            "mistral": "mistral",
            "openai": "harmony",
        },
    ),
    "tool_strict_level": Refused("each request says which tools are `strict`", ("auto",)),
    "exclude_tools_when_tool_choice_none?": Refused(
        "the model sees the tools under any tool_choice; leave them out of such requests"
    ),
    "tool_server": Refused("the server runs no tools; run them in the client"),
    "reasoning_parser": Choice(
        "router.reasoning",
        {
            **dict.fromkeys(("deepseek_r1", "deepseek_v3", "deepseek_v4", "qwen3"), "think"),
            **dict.fromkeys(("glm45", "glm47", "kimi_k2", "minimax_m2"), "think"),
            **dict.fromkeys(("mistral", "openai_gptoss"), "auto"),
            "minimax_m2_append_think": Instead("none", "the content gets no opening <think>"),
        },
    ),
    "enable_reasoning?": NoEffect("--reasoning-parser is enough"),
    **each(
        "reasoning_start_str reasoning_end_str",
        Refused("reasoning is between the model's own tags; remove it", ("<think>", "</think>")),
        "reasoning_config",
    ),
}

_PARALLELISM: Table = {
    "tensor_parallel_size": Maps("parallel.tensor", positive),
    "pipeline_parallel_size": Maps("parallel.pipeline", positive),
    "data_parallel_size": Informs(
        "data_parallel",
        positive,
        "with --enable-expert-parallel it multiplies parallel.tensor, and otherwise it is replicas",
    ),
    "enable_expert_parallel?": Informs(
        "expert_parallel", boolean, "if on, all ranks divide the experts"
    ),
    "nnodes": Informs("all_nodes", positive, "it gives nodes"),
    "data_parallel_size_local": Informs("data_parallel_here", positive, "it gives nodes"),
    **each(
        "data_parallel_rank data_parallel_start_rank",
        Computed(
            lambda rank: (
                Outcome(KeyResult.REFUSED, _FOLLOWER)
                if whole(rank)
                else Outcome(
                    KeyResult.MAPPED, "the spec is for all the ranks", {"one_of_many": True}
                )
            ),
            f"Refused, unless 0 in an import: {_FOLLOWER}",
        ),
    ),
    "node_rank": Refused(_FOLLOWER, ("0",)),
    "headless?": Refused(_FOLLOWER),
    **each(
        "decode_context_parallel_size prefill_context_parallel_size",
        Refused(
            "there is only tensor, pipeline, expert and data parallelism; to keep one copy of "
            "latent KV, use --data-parallel-size with --enable-expert-parallel",
            ("1",),
        ),
    ),
    "enable_elastic_ep?": Refused("a worker's ranks are fixed; scale by whole workers"),
    **each(
        "dcp_comm_backend dcp_q_replicate? dcp_kv_cache_interleave_size "
        "cp_kv_cache_interleave_size elastic_ep_max_dp_size",
        _DETAIL,
    ),
    "device_ids": Refused("give them in CUDA_VISIBLE_DEVICES"),
    **each(
        "distributed_executor_backend master_addr master_port distributed_timeout_seconds "
        "cpu_distributed_timeout_seconds data_parallel_address data_parallel_rpc_port "
        "data_parallel_backend data_parallel_coordinator_startup_timeout_seconds "
        "ray_workers_use_nsight? dp_sync_interval disable_nccl_for_dp_synchronization? "
        "headless_client_handshake_address",
        _OWN_RANKS,
    ),
    **each(
        "data_parallel_hybrid_lb? data_parallel_external_lb? api_server_count renderer_num_workers "
        "disable_frontend_multiprocessing?",
        NoEffect("one router tokenizes and places all requests"),
    ),
    "data_parallel_multi_port_external_lb?": Refused("the router has one port; remove it"),
    **each(
        "data_parallel_supervisor_port dp_supervisor_probe_interval_s "
        "dp_supervisor_probe_timeout_s dp_supervisor_probe_failure_threshold",
        _DETAIL,
    ),
    **each(
        "enable_eplb? eplb_config expert_placement_strategy",
        NoEffect("each rank keeps an equal share of the experts for life"),
    ),
    **each(
        "enable_fault_tolerance? fault_tolerance_config watchdog_config",
        NoEffect("a worker that dies or stalls is always restarted, and its requests go on"),
    ),
    **each("numa_bind? numa_bind_nodes+ numa_bind_cpus+", NoEffect("ranks are not pinned")),
}

_SCHEDULING: Table = {
    "max_num_seqs": Maps("engine.maxBatchSize", positive),
    "max_num_batched_tokens": Maps("engine.maxBatchTokens", size),
    "max_num_inflight_kv_loads": Maps("engine.maxTransfers", positive),
    "max_num_queued_reqs": Maps("router.maxQueue", whole, "running requests do not count"),
    "max_num_queued_tokens": Refused("the queue is counted in requests; use --max-num-queued-reqs"),
    "max_num_active_seqs": Refused("a batch has one limit; give it as --max-num-seqs"),
    "max_num_scheduled_tokens": Refused(
        "a step has one limit; give it as --max-num-batched-tokens"
    ),
    "async_scheduling?": Maps("engine.overlap", boolean),
    "enforce_eager?": Maps("engine.cudaGraphs.enabled", opposite),
    "compilation_config.cudagraph_mode": Computed(
        lambda mode: (
            sets("engine.cudaGraphs.enabled", False)
            if word(mode) in ("none", "0")
            else _TUNING.judge(mode)
        ),
        "`NONE` is `engine.cudaGraphs.enabled: false`, and the others have no effect",
    ),
    **each(
        "cudagraph_capture_sizes+ max_cudagraph_capture_size cuda_graph_sizes+ "
        "max_seq_len_to_capture",
        NoEffect("graphs are recorded for batches up to --max-num-seqs"),
    ),
    "enable_chunked_prefill?": NoEffect(
        "a prompt beyond --max-num-batched-tokens is always chunked"
    ),
    "scheduling_policy": NoEffect("clients take turns, and a request's `priority` always counts"),
    **each(
        "long_prefill_token_threshold long_prefill_token_threshold_adaptive? "
        "max_num_partial_prefills max_long_partial_prefills pp_microbatch_min_tokens "
        "prefill_schedule_interval enable_prefill_hold? prefill_hold_ttft_weight "
        "prefill_hold_max_wait",
        NoEffect("a step takes as much of prompts as fits in engine.timeBetweenTokens"),
    ),
    **each(
        "scheduler_reserve_full_isl? watermark cache_aware_admission_window "
        "cache_aware_admission_threshold max_async_kv_loads_per_step async_scheduling_depth "
        "num_scheduler_steps",
        NoEffect("it tunes vLLM's own scheduler"),
    ),
    "stream_interval": NoEffect("tokens are streamed as they come"),
}


def _block_size(value: Any) -> Outcome:
    if positive(value) in (8, 16, 32, 64, 128, 256):
        return sets("engine.kvCache.blockSize", positive(value))
    return Outcome(KeyResult.NO_EFFECT, "blocks are 8 to 256 tokens, so the default is used")


def _connector(value: Any) -> Outcome:
    if name(value) in _HAND_OFF_CONNECTORS:
        return Outcome(
            KeyResult.MAPPED, "workers hand KV over, by engine.transport", {"split": True}
        )
    if name(value) in _OFFLOAD_CONNECTORS:
        return _HOST_TIER.judge(value)
    raise ValueError(
        "is not here; hand-offs need no connector, and for a larger cache there are "
        "engine.kvCache.hostTokens and engine.kvCache.disk"
    )


_HAND_OFF_CONNECTORS = (  # noqa: SIM905
    "NixlConnector NixlPullConnector NixlPushConnector MooncakeConnector MooncakePullConnector "
    "MoRIIOConnector P2pNcclConnector"
).split()
_OFFLOAD_CONNECTORS = ("OffloadingConnector", "SimpleCPUOffloadConnector")

_KV_CACHE: Table = {
    "gpu_memory_utilization": Maps(
        GPU_SHARE,
        number,
        "serving on a GPU turns it into the maxTokens that fit in that share of the GPU. An import "
        "does not know the GPU, so its spec takes more: the pool gets that share of what is left",
    ),
    "kv_cache_memory_bytes": Refused(
        "the pool is not sized in bytes; use --gpu-memory-utilization or --num-gpu-blocks-override"
    ),
    "num_gpu_blocks_override": Informs(
        "blocks", positive, "engine.kvCache.maxTokens is this many blocks"
    ),
    "block_size": Computed(
        _block_size, "`engine.kvCache.blockSize`, if it is a size that it takes"
    ),
    "enable_prefix_caching?": Maps("engine.kvCache.prefixReuse", boolean),
    "kv_cache_dtype": Choice(
        "engine.kvCache.dtype",
        {
            "auto": "auto",
            "bfloat16": "bfloat16",
            "float16": Instead("auto", "the cache follows the model"),
            "fp8": "fp8",
            "fp8_e4m3": "fp8",
            "fp8_ds_mla": Instead("fp8", "it is plain E4M3, with no scale for each tile"),
            "fp8_e5m2": Refused("the only 8-bit cache is E4M3; use fp8"),
        },
    ),
    "kv_cache_dtype_skip_layers+": Refused("all layers' caches have one precision; remove it"),
    "calculate_kv_scales?": Refused("an fp8 cache has the checkpoint's scales or none; remove it"),
    **each(
        "mamba_cache_dtype mamba_ssm_cache_dtype enable_mamba_cache_stochastic_rounding? "
        "mamba_cache_philox_rounds",
        NoEffect("recurrent state is always kept in float32"),
    ),
    **each(
        "prefix_caching_hash_algo prefix_cache_retention_interval prefix_match_unit "
        "kv_sharing_fast_prefill? swa_bounded_replay? mamba_block_size mamba_cache_mode "
        "enable_mamba_shared_prefix_checkpoint? replayssm_buffer_len use_replayssm? "
        "enable_extensible_kv_cache? disable_hybrid_kv_cache_manager?",
        NoEffect("it tunes vLLM's own cache manager"),
    ),
    **each("kv_offloading_size kv_offloading_backend swap_space", _HOST_TIER),
    "kv_events_config": NoEffect(
        "workers tell routers of their caches by themselves, and nobody else"
    ),
    "kv_transfer_config.kv_connector": Computed(
        _connector,
        f"In an import, these give both roles: {', '.join(_HAND_OFF_CONNECTORS)}. For these, "
        f"{_HOST_TIER.why}: {', '.join(_OFFLOAD_CONNECTORS)}. Any other is refused",
    ),
    "kv_transfer_config.kv_connector_module_path": Refused(_PLUG_IN),
    "kv_transfer_config.*": NoEffect("workers arrange each hand-off among themselves"),
}

_DRAFTING: Table = {
    "method": Choice(
        f"{_SPECULATION}.method",
        {
            **dict.fromkeys(
                ("mtp", "deepseek_mtp", "glm4_moe_mtp", "qwen3_next_mtp", "qwen3_5_mtp"), "mtp"
            ),
            "eagle3": "eagle3",
            "draft_model": "draft",
            **dict.fromkeys(("ngram", "ngram_gpu"), "ngram"),
            **dict.fromkeys(
                ("eagle", "medusa", "suffix", "dflash", "dspark"),
                Refused("there is no such drafter; use mtp, eagle3, draft_model or ngram"),
            ),
        },
    ),
    "num_speculative_tokens": Maps(f"{_SPECULATION}.draftTokens", positive),
    "model": Maps(f"{_SPECULATION}.model", name),
    "revision": Maps(f"{_SPECULATION}.revision", name),
    "subfolder": Refused("give the drafter's own folder as `model`"),
    "prompt_lookup_min": Maps(f"{_SPECULATION}.ngram.minMatch", positive),
    "prompt_lookup_max": Maps(f"{_SPECULATION}.ngram.maxMatch", positive),
    "rejection_sample_method": Refused(
        "drafts are verified exactly, so the figures would not compare; remove it",
        ("standard", "block"),
    ),
    **each(
        "enforce_eager draft_tensor_parallel_size draft_decode_context_parallel_size "
        "draft_enable_eplb quantization moe_backend attention_backend kv_cache_dtype max_model_len "
        "code_revision index_share_for_mtp_iteration draft_lm_head_quantization "
        "use_local_argmax_reduction parallel_drafting num_speculative_tokens_per_batch_size "
        "draft_load_config enable_adaptive_verification prefill_skip_draft_verification "
        "prefill_context_kv_only draft_sample_method draft_temperature_scale "
        "disable_padded_drafter_batch disable_by_batch_size",
        NoEffect("it tunes vLLM's own drafters, and no drafter changes a token here"),
    ),
    **each(
        "suffix_decoding_max_tree_depth suffix_decoding_max_cached_requests "
        "suffix_decoding_corpus_tokens suffix_decoding_max_spec_factor "
        "suffix_decoding_min_token_prob synthetic_acceptance_rates synthetic_acceptance_length "
        "dspark_draft_topk xpress_topc speculator_options fly_window_size fly_entropy_threshold "
        "fly_entropy_top_k",
        _DETAIL,
    ),
}


def _api_keys(value: Any) -> Outcome:
    # A ValueError would have the value printed before it.
    keys = [str(key) for key in (value if isinstance(value, list) else [value])]
    if not keys:
        return Outcome(KeyResult.REFUSED, "it is empty; put the key in quotes, or remove the line")
    if isinstance(value, bool) or not are_keys(keys):
        return Outcome(KeyResult.REFUSED, "a key is ASCII, with no space and no leading #")
    return Outcome(KeyResult.MAPPED, "security.apiKeys", {"api_keys": keys})


_API_KEYS = Computed(
    _api_keys, "`security.apiKeys`. An import names a Secret, and has no key in it"
)
_ADDRESS = "the router binds it, under `disagg vllm serve`"

_SERVER: Table = {
    "host": Informs("host", name, _ADDRESS),
    "port": Informs("port", values.port, _ADDRESS),
    "uds": Refused("the router listens on TCP; use --host and --port"),
    "root_path": Refused("routes have no prefix; have the proxy take it off"),
    "api_key+": _API_KEYS,
    "ssl_certfile": Informs("certificate", name, "security.tls"),
    "ssl_keyfile": Informs("private_key", name, "security.tls"),
    "enable_ssl_refresh?": NoEffect("a changed certificate is always read again"),
    "ssl_cert_reqs": Refused("clients show API keys, and no certificates; remove it", ("0",)),
    "ssl_ca_certs": _DETAIL,
    "ssl_ciphers": Refused("the ciphers are Python's defaults; remove it"),
    "allowed_origins": Maps("router.allowedOrigins", origins),
    "allow_credentials?": Refused("pages send an API key, and no cookies; remove it"),
    **each("allowed_methods allowed_headers", NoEffect("an allowed origin may use the whole API")),
    "shutdown_timeout": Maps("router.drainTimeout", seconds, unset=("0",)),
    **each(
        "return_tokens_as_token_ids? enable_force_include_usage? enable_per_request_metrics?",
        Refused(
            "a request asks for this itself, by return_tokens_as_token_ids, "
            "stream_options.include_usage or return_stats"
        ),
    ),
    "per_request_spec_decode_metrics": Refused("send return_stats in the request", ("none",)),
    **each(
        "enable_prompt_tokens_details? enable_tokenizer_info_endpoint? enable_request_id_headers? "
        "sse_keep_alive_interval",
        NoEffect("the router always does this"),
    ),
    **each("fingerprint_mode fingerprint_value", NoEffect("answers have no system_fingerprint")),
    **each(
        "max_tokenize_tokens h11_max_incomplete_event_size h11_max_header_count",
        NoEffect("the router has its own limits"),
    ),
    **each("disable_fastapi_docs? enable_offline_docs?", NoEffect("there is no /docs")),
}

_TELEMETRY: Table = {
    "otlp_traces_endpoint": Maps("tracing.endpoint", values.collector),
    **each(
        "enable_log_requests? disable_log_requests? enable_log_outputs? enable_log_deltas? "
        "max_log_len disable_uvicorn_access_log? disable_access_log_for_endpoints",
        _REQUEST_LOG,
    ),
    **each(
        "log_level uvicorn_log_level logging_config log_config_file log_error_stack?",
        NoEffect("`disagg --log-level` sets what is logged"),
    ),
    **each(
        "disable_log_stats? aggregate_engine_logging? show_hidden_metrics_for_version "
        "collect_detailed_traces+ kv_cache_metrics? kv_cache_metrics_sample "
        "custom_histogram_buckets cudagraph_metrics? enable_mfu_metrics? "
        "enable_logging_iteration_details? enable_server_load_tracking?",
        NoEffect("/metrics and traces always have the same figures"),
    ),
    **each(
        "profiler_config enable_layerwise_nvtx_tracing? jit_monitor_mode jit_monitor_verbose?",
        NoEffect("vLLM's profilers are not here"),
    ),
}

_KERNELS: Table = {
    **each(
        "attention_backend attention_config.* compilation_config.* kernel_config moe_backend "
        "linear_backend sparse_indexer_topk_backend ir_op_priority enable_flashinfer_autotune? "
        "monokernel? optimization_level performance_mode mamba_backend mamba_ssu_algorithm "
        "mamba_prefill_backend gdn_prefill_backend kda_prefill_backend kda_decode_backend "
        "all2all_backend all2all_timeout_seconds enable_dbo? ubatch_size dbo_schedule "
        "dbo_decode_token_threshold dbo_prefill_token_threshold enable_hc_sp? "
        "enable_batch_sharded_sampling? disable_custom_all_reduce? enable_cumem_allocator? "
        "use_fp64_gumbel? disable_cascade_attn? fail_on_environ_validation?",
        _TUNING,
    ),
    "attention_config.use_non_causal": Refused(_AS_CONFIGURED),
}

_MARKED: Table = {
    **_MODEL,
    **_LOADING,
    **_ADAPTERS,
    **_SAMPLING,
    **_CHAT,
    **_PARALLELISM,
    **_SCHEDULING,
    **_KV_CACHE,
    **{f"speculative_config.{key}": rule for key, rule in _DRAFTING.items()},
    **_SERVER,
    **_TELEMETRY,
    **_KERNELS,
}
FLAGS = Vocabulary(
    {key.rstrip("?+"): rule for key, rule in _MARKED.items()},
    spellings={
        "device_memory_utilization": "gpu_memory_utilization",
        "spec_method": "speculative_config.method",
        "spec_model": "speculative_config.model",
        "spec_tokens": "speculative_config.num_speculative_tokens",
        "structured_outputs_config.reasoning_parser": "reasoning_parser",
        "structured_outputs_config.reasoning_parser_plugin": "reasoning_parser_plugin",
        "reasoning_config.reasoning_parser": "reasoning_parser",
    },
    # YAML reads a key that starts with # or & as null, which must not leave the server open.
    when_null={"api_key": ("api_key", [])},
)
SWITCHES = {key[:-1] for key in _MARKED if key.endswith("?")}
LISTS = {key[:-1] for key in _MARKED if key.endswith("+")}
SHORT_FORMS = {
    "-tp": "tensor_parallel_size",
    "-pp": "pipeline_parallel_size",
    "-dp": "data_parallel_size",
    "-ep": "enable_expert_parallel",
    "-dcp": "decode_context_parallel_size",
    "-pcp": "prefill_context_parallel_size",
    "-n": "nnodes",
    "-r": "node_rank",
    "-dpn": "data_parallel_rank",
    "-dpr": "data_parallel_start_rank",
    "-dpl": "data_parallel_size_local",
    "-dpa": "data_parallel_address",
    "-dpp": "data_parallel_rpc_port",
    "-dpb": "data_parallel_backend",
    "-dph": "data_parallel_hybrid_lb",
    "-dpe": "data_parallel_external_lb",
    "-dpm": "data_parallel_multi_port_external_lb",
    "-asc": "api_server_count",
    "-q": "quantization",
    "-sc": "speculative_config",
    "-cc": "compilation_config",
    "-ac": "attention_config",
    "-dc": "diffusion_config",
    "-O": "optimization_level",
}

VARIABLES: Table = {
    "VLLM_API_KEY": _API_KEYS,
    **each("HF_TOKEN HUGGING_FACE_HUB_TOKEN", _HUB_TOKEN),
    "VLLM_SKIP_MODEL_NAME_VALIDATION": Switch("router.anyModel", True),
    "VLLM_HTTP_MAX_REQUEST_BODY_SIZE": Maps("router.maxBodyBytes", positive, unset=("0",)),
    "VLLM_ALLOW_LONG_MAX_MODEL_LEN": NoEffect("a length beyond the model's own is always refused"),
    "VLLM_CPU_KVCACHE_SPACE": NoEffect("the pool is sized in tokens, by engine.kvCache.maxTokens"),
    **each(
        "VLLM_USE_MODELSCOPE VLLM_MODEL_REDIRECT_PATH",
        Refused("a model's name is a Hugging Face id; give the folder of its files", ("0",)),
    ),
    "VLLM_BATCH_INVARIANT": Refused(
        "on a GPU, rounding depends on the batch; unset it. On the CPU it never does", ("0",)
    ),
    **each(
        "VLLM_ALLOW_RUNTIME_LORA_UPDATING VLLM_LORA_RESOLVER_*",
        Refused("no request loads an adapter; list them in --lora-modules", ("0",)),
    ),
    "VLLM_PLUGINS": Refused(_PLUG_IN),
    "VLLM_DP_SIZE": Refused("give it as --data-parallel-size", ("1",)),
    "VLLM_ENABLE_RESPONSES_API_STORE": Refused("no response is stored; unset it", ("0",)),
    **each(
        "VLLM_GPT_OSS_* VLLM_SYSTEM_START_DATE",
        Refused("a prompt is what the model's chat template makes; unset it", ("0",)),
    ),
    **each(
        "VLLM_HUMMING_ONLINE_QUANT_CONFIG VLLM_HUMMING_INPUT_QUANT_CONFIG "
        "VLLM_MOE_ROUTING_SIMULATION_STRATEGY",
        Refused("the model runs as its checkpoint has it; unset it"),
    ),
    "VLLM_*": NoEffect("only vLLM reads it"),
}
