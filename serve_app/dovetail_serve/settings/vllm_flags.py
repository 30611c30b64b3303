"""What to tell someone who gives a flag of vLLM's that Dovetail lacks, or names otherwise."""

_ADVICE = {
    "tensor_parallel_size tp": "There is no tensor parallelism. To split a model, use `stages`.",
    "pipeline_parallel_size pp": "Use `stages`.",
    "data_parallel_size dp": "Use `min_replicas` and `max_replicas`.",
    "api_server_count asc": "Use `ingress_replicas`.",
    "distributed_executor_backend": "Leave it out: replicas and stages always run on Ray.",
    "max_num_seqs": "Use `max_batch_size`.",
    "max_num_batched_tokens": "Use `max_batch_tokens`.",
    "enable_chunked_prefill": "Prefill is always chunked. `max_batch_tokens` bounds a step.",
    "enable_prefix_caching": "Use `prefix_cache`, which is on by default.",
    "kv_cache_memory_bytes num_gpu_blocks_override": "Use `kv_cache_gb`, in GiB.",
    "kv_cache_dtype": "`dtype` sets the type of both the weights and the KV cache.",
    "block_size": "Leave it out: the page size is fixed.",
    "swap_space cpu_offload_gb": "Nothing is offloaded. To save memory, use `quantize`.",
    "quantization q": "Use `quantize`, or name a GGUF file as the model.",
    "speculative_config speculative_model num_speculative_tokens": (
        "Use `speculation` and `draft_model`."
    ),
    "allowed_origins": "Use `cors_origins`.",
    "enable_auto_tool_choice tool_call_parser": (
        "Leave it out: tool calls are always on, in the format of the chat template."
    ),
    "reasoning_parser enable_reasoning": (
        "Leave it out: reasoning is always parsed, in the format of the chat template."
    ),
    "structured_outputs_config guided_decoding_backend": (
        "Leave it out: structured output is always on."
    ),
    "trust_remote_code": "Leave it out: no code from a model's repository is ever run.",
    "tokenizer tokenizer_mode tokenizer_revision": "Leave it out: the model's tokenizer is used.",
    "load_format config_format": "Leave it out: the format is found from the model's files.",
    "generation_config override_generation_config": (
        "The model's generation_config.json gives the defaults, and a request overrides them."
    ),
    "download_dir": "Set the variable HF_HOME.",
    "hf_token": "Set the variable HF_TOKEN.",
    "seed": "Give a seed in each request.",
    "enforce_eager compilation_config": "Leave it out: torch.compile is not used.",
    "disable_log_requests enable_log_requests disable_log_stats uvicorn_log_level": (
        "Leave it out: each request is logged as one line, without its prompt."
    ),
    "ssl_keyfile ssl_certfile ssl_ca_certs": "Put a proxy that does TLS in front of the server.",
    "enable_lora": "Leave it out: `lora_modules` or `lora_dir` turns LoRA on.",
    "max_cpu_loras": "Leave it out: only `max_loras` adapters are kept in memory.",
    "task runner convert pooler_config": "Leave it out: the model's own files say what it is for.",
    "scheduling_policy": "Leave it out: a request's priority is always honoured.",
    "limit_mm_per_prompt mm_processor_kwargs": "Leave it out: only text is supported.",
}

ADVICE = {name: advice for names, advice in _ADVICE.items() for name in names.split()}
"""By vLLM's name, with underscores. Dovetail's own settings stand between backticks."""
