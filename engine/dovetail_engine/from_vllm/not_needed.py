"""vLLM's flags that are not needed, whatever their value. None of them guards anything."""

from dovetail_engine.from_vllm.verdicts import Flag, NotNeeded, flags


def _because(reason: str, **names: str) -> dict[str, Flag]:
    return flags(lambda value, all_values: NotNeeded(reason), **names)


NOT_NEEDED = {
    **_because(
        "no code from a model's repository is ever run.",
        switches="trust_remote_code",
        options="code_revision",
    ),
    **_because(
        "tool calls are always parsed, in the format of the chat template.",
        switches="enable_auto_tool_choice",
        options="tool_call_parser",
    ),
    **_because(
        "reasoning is always parsed, in the format of the chat template.",
        switches="enable_reasoning",
        options="reasoning_parser",
    ),
    **_because(
        "structured output is always on, and has one back end.",
        switches="guided_decoding_disable_fallback",
        options="guided_decoding_backend",
    ),
    **_because(
        "there is no shared random state. To repeat an answer, give its request a seed.",
        options="seed",
    ),
    **_because(
        "`lora_modules`, `lora_dir` or `weight_update_dir` turns LoRA on.", switches="enable_lora"
    ),
    **_because(
        "`max_loras` and `max_lora_rank` alone size the adapters' memory.",
        switches="fully_sharded_loras specialize_active_lora",
        options="max_cpu_loras lora_extra_vocab_size max_lora_cls_labels",
    ),
    **_because(
        "prefill is always chunked, and `max_batch_tokens` bounds a step.",
        switches="enable_chunked_prefill long_prefill_token_threshold_adaptive",
        options="""
            long_prefill_token_threshold max_long_partial_prefills max_num_partial_prefills
            max_num_scheduled_tokens prefill_schedule_interval
        """,
    ),
    **_because("a request's priority is always honoured.", options="scheduling_policy"),
    **_because("each token is sent as soon as it is made.", options="stream_interval"),
    **_because(
        "the length of a draft follows how many of its tokens are accepted.",
        options="""
            spec_tokens num_speculative_tokens ngram_prompt_lookup_max ngram_prompt_lookup_min
            num_lookahead_slots
        """,
    ),
    **_because(
        "a draft model is whole on the first rank.",
        options="speculative_draft_tensor_parallel_size",
    ),
    **_because(
        "Dovetail has a scheduler and a KV cache of its own, and swaps nothing out.",
        switches="""
            disable_async_output_proc disable_hybrid_kv_cache_manager enable_extensible_kv_cache
            enable_mamba_shared_prefix_checkpoint kv_sharing_fast_prefill
            multi_step_stream_outputs scheduler_reserve_full_isl swa_bounded_replay use_replayssm
            use_v2_block_manager
        """,
        options="""
            block_size kv_offloading_backend mamba_block_size mamba_cache_mode max_num_active_seqs
            num_scheduler_steps offload_backend offload_num_in_group offload_prefetch_step
            performance_mode preemption_mode prefix_cache_retention_interval
            prefix_caching_hash_algo prefix_match_unit replayssm_buffer_len
            scheduler_delay_factor swap_space watermark
        """,
    ),
    **_because(
        "an FP8 cache has the checkpoint's scales, or else works one out for each token and head.",
        switches="calculate_kv_scales",
    ),
    **_because(
        "Dovetail has kernels of its own, and does not use torch.compile.",
        switches="""
            disable_cascade_attn enable_flashinfer_autotune enforce_eager monokernel
            use_fp64_gumbel enable_cumem_allocator enable_mamba_cache_stochastic_rounding
        """,
        options="""
            attention_backend attention_config compilation_config gdn_prefill_backend
            ir_op_priority kda_decode_backend kda_prefill_backend kernel_config linear_backend
            mamba_backend mamba_cache_philox_rounds mamba_ssu_algorithm
            max_cudagraph_capture_size max_seq_len_to_capture moe_backend optimization_level
            sparse_indexer_topk_backend
        """,
        lists="cudagraph_capture_sizes cuda_graph_sizes",
    ),
    **_because(
        "Ray starts, connects and restarts the replicas, stages and ranks.",
        switches="""
            dcp_q_replicate disable_custom_all_reduce disable_frontend_multiprocessing
            disable_nccl_for_dp_synchronization enable_batch_sharded_sampling enable_dbo
            enable_ep_weight_filter enable_fault_tolerance enable_hc_sp enable_shm_tensor_arena
            engine_use_ray worker_use_ray numa_bind
        """,
        options="""
            all2all_backend cp_kv_cache_interleave_size cpu_distributed_timeout_seconds
            data_parallel_address data_parallel_backend data_parallel_rpc_port
            data_parallel_supervisor_port dbo_decode_token_threshold dbo_prefill_token_threshold
            dcp_comm_backend dcp_kv_cache_interleave_size distributed_executor_backend
            distributed_timeout_seconds dp_supervisor_probe_failure_threshold
            dp_supervisor_probe_interval_s dp_supervisor_probe_timeout_s dp_sync_interval
            elastic_ep_max_dp_size eplb_config expert_placement_strategy fault_tolerance_config
            master_addr master_port shm_tensor_arena_slot_mb shm_tensor_arena_slots ubatch_size
            watchdog_config renderer_num_workers tokenizer_pool_size tokenizer_pool_type
        """,
        lists="numa_bind_cpus numa_bind_nodes",
    ),
    **_because(
        "Dovetail has one loader, which reads only the files that it needs.",
        switches="allow_deprecated_quantization use_tqdm_on_load",
        options="""
            max_parallel_loading_workers model_loader_extra_config pt_load_map_location
            safetensors_load_strategy safetensors_prefetch_block_size
            safetensors_prefetch_num_threads
        """,
        lists="ignore_patterns",
    ),
    **_because(
        "a vision tower runs on Dovetail's own kernels, scheduler and cache.",
        switches="""
            disable_chunked_mm_input disable_mm_preprocessor_cache mm_device_do_normalize
            skip_mm_profiling
        """,
        options="""
            mm_encoder_attn_backend mm_encoder_attn_dtype mm_encoder_fp8_scale_path
            mm_encoder_fp8_scale_save_margin mm_encoder_fp8_scale_save_path mm_encoder_tp_mode
            mm_hasher_algorithm mm_ipc_gpu_memory_gb mm_processor_cache_gb mm_processor_cache_type
            mm_processor_device mm_shm_cache_max_object_size_mb mm_tensor_ipc
        """,
    ),
    **_because(
        "an image is always prepared as the model's own files say. For fewer tokens, set "
        "max_image_tokens, or send it with a detail of low.",
        options="media_io_kwargs mm_processor_kwargs",
    ),
    **_because(
        "an adapter's tensors for a vision tower are always applied.",
        switches="enable_tower_connector_lora",
    ),
    **_because("images always keep their place in the text.", switches="interleave_mm_strings"),
    **_because(
        "no file is ever read for a client, so images must be sent as data URLs.",
        options="allowed_local_media_path",
    ),
    **_because("no video is served.", options="video_pruning_method video_pruning_rate"),
    **_because(
        "each request is logged as one line, without its prompt or its answer.",
        switches="""
            aggregate_engine_logging disable_log_requests disable_log_stats
            disable_uvicorn_access_log enable_log_deltas enable_log_requests
            enable_logging_iteration_details fail_on_environ_validation jit_monitor_verbose
            log_error_stack
        """,
        options="""
            disable_access_log_for_endpoints jit_monitor_mode log_config_file log_level
            logging_config max_log_len uvicorn_log_level
        """,
    ),
    **_because(
        "/metrics always serves Dovetail's own metrics.",
        switches="""
            cudagraph_metrics enable_mfu_metrics enable_mm_processor_stats
            enable_server_load_tracking kv_cache_metrics
        """,
        options="custom_histogram_buckets kv_cache_metrics_sample show_hidden_metrics_for_version",
    ),
    **_because(
        "replies always count the cached tokens, and carry X-Request-Id.",
        switches="enable_prompt_tokens_details enable_request_id_headers",
    ),
    **_because("/docs loads nothing from other sites.", switches="enable_offline_docs"),
    **_because(
        "Dovetail lacks the feature that this tunes.",
        switches="""
            cohere_is_reasoning_model enable_flash_late_interaction enable_nccl_comm_suspend
            sleep_mode_offload_cudagraph
        """,
        options="cohere_format sleep_mode_backend",
        lists="sleep_preserve_parameter_names",
    ),
}
