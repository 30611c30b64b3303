"""vLLM's flags that cannot be honoured, unless their value asks for nothing."""

from collections.abc import Collection, Mapping
from typing import Any

from dovetail_engine.from_vllm.values import json_or_text
from dovetail_engine.from_vllm.verdicts import (
    ALREADY_SO,
    Arity,
    Flag,
    Refused,
    Rule,
    Verdict,
    flags,
)

_NOTHING: tuple[object, ...] = (False, 0, {}, [])


def _unless(harmless: Collection[object], reason: str) -> Rule:
    def rule(value: Any, all_values: Mapping[str, Any]) -> Verdict:
        return ALREADY_SO if json_or_text(value) in harmless else Refused(reason)

    return rule


def _because(reason: str, unless: Collection[object] = _NOTHING, **names: str) -> dict[str, Flag]:
    return flags(_unless(unless, reason), **names)


_HF_TOKEN = _unless((True, False), "the token is read from the variable HF_TOKEN.")

REFUSED = {
    **_because(
        "there is no context parallelism. To split a model, use `tensor_parallel_size`.",
        unless=(1,),
        options="decode_context_parallel_size prefill_context_parallel_size",
    ),
    **_because(
        "to use several machines, start a Ray cluster and join it with --address.",
        unless=(1,),
        options="nnodes",
    ),
    **_because(
        "one command starts every replica. Join a Ray cluster with --address.",
        switches="""
            data_parallel_external_lb data_parallel_hybrid_lb
            data_parallel_multi_port_external_lb headless
        """,
        options="data_parallel_rank data_parallel_start_rank node_rank",
    ),
    **_because("experts are not spread over devices.", switches="enable_elastic_ep enable_eplb"),
    **_because("choose GPUs with CUDA_VISIBLE_DEVICES.", unless=(), options="device_ids"),
    **_because(
        "the model's config.json is never overridden. Edit a copy of the model's folder.",
        switches="disable_sliding_window",
        options="hf_overrides rope_scaling rope_theta model_class_overrides engram_config",
    ),
    **_because(
        "the model's own files say how it pools. Edit a copy of the model's folder.",
        options="pooler_config override_pooler_config",
    ),
    **_because(
        "no model is converted. An embedder or a reranker needs no flag.",
        unless=("auto", "none"),
        options="convert",
    ),
    **_because(
        "only Dovetail's own model code is run.", unless=("auto", "vllm"), options="model_impl"
    ),
    **_because(
        "only transformers' files are read. If the model has those too, leave it out.",
        unless=("auto", "hf", "slow"),
        options="tokenizer_mode config_format",
    ),
    **_because(
        "only safetensors in transformers' layout and GGUF are read. They need no flag.",
        unless=("auto", "hf", "safetensors", "gguf", "fastsafetensors", "instanttensor"),
        options="load_format",
    ),
    **_because("the tokenizer is always loaded.", switches="skip_tokenizer_init tokens_only"),
    **_because("set the variable HF_HUB_CACHE to that folder.", options="download_dir"),
    "hf_token": Flag(_HF_TOKEN, Arity.ANY),
    **_because(
        "a checkpoint says how it is quantised. For float weights, see `quantize`.",
        options="quantization_config quantization_param_path",
    ),
    **_because(
        "`dtype` alone sets the types of the weights and the caches.",
        unless=("auto",),
        options="lora_dtype mamba_cache_dtype",
    ),
    **_because(
        "recurrent states are kept in float32.",
        unless=("auto", "float32"),
        options="mamba_ssm_cache_dtype",
    ),
    **_because("size the KV cache with `kv_cache_gb`.", options="num_gpu_blocks_override"),
    **_because(
        "nothing is offloaded. To save memory, use `quantize`, `tensor_parallel_size` or `stages`.",
        options="cpu_offload_gb kv_offloading_size offload_group_size",
        lists="cpu_offload_params offload_params",
    ),
    **_because(
        "the KV cache stays in its replica.",
        options="kv_transfer_config kv_events_config ec_transfer_config ec_manager_config",
    ),
    **_because(
        "an adapter is applied whole, as PEFT applies it.",
        switches="enable_lora_bias enable_mixed_moe_lora_format enable_moe_shared_loras",
        lists="lora_target_modules long_lora_scaling_factors",
    ),
    **_because(
        "a model takes only text and images' files, and writes only text.",
        switches="enable_mm_embeds enable_prompt_embeds mm_encoder_only",
        options="diffusion_config",
    ),
    **_because(
        "an adapter applies only to the requests that name it.",
        options="default_mm_loras",
    ),
    **_because(
        "vLLM's plug-ins are not run. Tool calls and reasoning need none.",
        options="tool_parser_plugin reasoning_parser_plugin",
    ),
    **_because(
        "vLLM's plug-ins are not run.",
        unless=("auto", {}, []),
        options="""
            additional_config io_processor_plugin logits_processor_pattern middleware
            scheduler_cls worker_cls worker_extension_cls
        """,
    ),
    **_because("the server runs no tools itself.", options="tool_server"),
    **_because(
        "the model always sees a request's tools. Leave them out of the request.",
        switches="exclude_tools_when_tool_choice_none",
    ),
    **_because(
        "a request cannot bring a template. Use `chat_template`.",
        switches="trust_request_chat_template",
    ),
    **_because(
        "a template gets each message's content as text.",
        unless=("auto", "string"),
        options="chat_template_content_format",
    ),
    **_because("answers are the assistant's.", unless=("assistant",), options="response_role"),
    **_because(
        "the chat template gives the markers of a thought, and `thinking_budget` its length.",
        options="reasoning_config reasoning_effort_budgets",
    ),
    **_because(
        "a schema is enforced as the request wrote it.",
        switches="""
            guided_decoding_disable_additional_properties guided_decoding_disable_any_whitespace
        """,
    ),
    **_because("answers are not watermarked.", options="watermark_config"),
    **_because(
        "a stream reports usage when its request sets stream_options.include_usage.",
        switches="enable_force_include_usage",
    ),
    **_because(
        "replies cannot carry that.",
        switches="enable_per_request_metrics enable_return_routed_experts",
        options="aux_output_config",
    ),
    **_because(
        "a request asks for that with its own field return_tokens_as_token_ids.",
        switches="return_tokens_as_token_ids",
    ),
    **_because(
        "replies cannot carry that. See /metrics.",
        unless=("none",),
        options="per_request_spec_decode_metrics",
    ),
    **_because(
        "system_fingerprint is always the hash that answers are checked by.",
        unless=("full", "hash"),
        options="fingerprint_mode fingerprint_value",
    ),
    **_because(
        "Dovetail has no such mode or route.",
        switches="""
            checkpoint_prepare_on_startup enable_sleep_mode enable_tokenizer_info_endpoint
            enable_trace_replay grpc omni
        """,
    ),
    **_because(
        "weights do not travel over NCCL. See `weight_update_dir`.",
        options="weight_transfer_config",
    ),
    **_because("answers are not logged. See `trace_file`.", switches="enable_log_outputs"),
    **_because(
        "there is no tracing or profiling. See /metrics.",
        switches="enable_layerwise_nvtx_tracing ray_workers_use_nsight",
        options="otlp_traces_endpoint profiler_config",
        lists="collect_detailed_traces",
    ),
    **_because(
        "the server speaks plain HTTP. Put a proxy that does TLS in front of it.",
        switches="enable_ssl_refresh",
        options="ssl_ca_certs ssl_cert_reqs ssl_certfile ssl_ciphers ssl_keyfile",
    ),
    **_because("the server listens on `host` and `port` only.", options="uds"),
    **_because(
        "have the proxy strip the prefix, and leave it out.", unless=("/",), options="root_path"
    ),
    **_because(
        "the pages of `cors_origins` may use any route and any header.",
        unless=(["*"], "*"),
        options="allowed_headers allowed_methods",
    ),
    **_because("pages of other origins cannot send cookies.", switches="allow_credentials"),
    **_because("/docs is always served. Hide it at a proxy.", switches="disable_fastapi_docs"),
    **_because(
        "limit headers at a proxy.", options="h11_max_header_count h11_max_incomplete_event_size"
    ),
    **_because("an idle stream sends nothing.", options="sse_keep_alive_interval"),
    **_because(
        "the queue is bounded in sequences, by `max_queued_requests`.",
        options="max_num_queued_tokens",
    ),
}
