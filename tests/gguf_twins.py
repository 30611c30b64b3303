"""GGUF twins of the hybrids, gpt-oss, Phi and Gemma, changed as llama.cpp's converter changes them.

`test_llama_cpp.py` runs the converter itself. These need only the gguf package.
"""

import math
import re

import gguf
import torch
import transformers
from safetensors.torch import load_file

from tests.gguf_files import tokenizer_metadata, write_file


def _qwen3_5(config, tensors):
    heads = config.linear_num_value_heads
    ratio = config.linear_num_value_heads // 2
    tiled = torch.arange(heads).view(-1, ratio).T.flatten()

    def reordered(tensor, skipped=0):
        by_head = tensor[skipped:].unflatten(0, (heads, -1))
        return torch.cat([tensor[:skipped], by_head[tiled].flatten(0, 1)])

    for name in list(tensors):
        tensor = tensors.pop(name)
        if re.search(r"in_proj_qkv|conv1d", name):
            tensor = reordered(tensor.squeeze(1), skipped=4 * config.linear_key_head_dim)
        elif re.search(r"in_proj_[zab]\.|A_log|dt_bias", name):
            tensor = reordered(-tensor.exp() if "A_log" in name else tensor)
        elif "out_proj" in name:
            tensor = reordered(tensor.T).T
        elif name.endswith("norm.weight") and "linear_attn" not in name:
            tensor = tensor + 1
        tensors[name.replace("dt_bias", "dt_proj.bias")] = tensor.squeeze(0)
    return {
        "ssm.conv_kernel": 4,
        "ssm.state_size": config.linear_key_head_dim,
        "ssm.group_count": 2,
        "ssm.time_step_rank": heads,
        "ssm.inner_size": heads * config.linear_value_head_dim,
        "rope.dimension_count": config.head_dim // 4,
        "expert_shared_feed_forward_length": getattr(
            config, "shared_expert_intermediate_size", None
        ),
    }


def _gpt_oss(config, tensors):
    for name in [name for name in tensors if "experts." in name]:
        tensor = tensors.pop(name)
        kind = "bias" if name.endswith("bias") else "weight"
        tensor = tensor.transpose(1, -1)
        parts = ["gate", "up"] if "gate_up" in name else ["down"]
        for first, part in enumerate(parts):
            tensors[f"blk.{name.split('.')[2]}.ffn_{part}_exps.{kind}"] = tensor[
                :, first :: len(parts)
            ]
    return {
        "expert_feed_forward_length": config.intermediate_size,
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": 8.0,
        "rope.scaling.original_context_length": 64,
    }


def _phi3(config, tensors):
    for kind in ("short", "long"):
        tensors[f"rope_factors_{kind}.weight"] = torch.tensor(
            config.rope_parameters[f"{kind}_factor"]
        )
    trained = config.original_max_position_embeddings
    gain = math.sqrt(1 + math.log(config.max_position_embeddings / trained, trained))
    scaling = {"original_context_length": trained, "attn_factor": gain}
    return {"rope.dimension_count": 6} | {f"rope.scaling.{k}": v for k, v in scaling.items()}


def _gemma3(config, tensors):
    tensors |= {name: tensor + 1 for name, tensor in tensors.items() if "norm" in name}
    return {"rope.scaling.type": "linear", "rope.scaling.factor": 8.0}


def _gemma4(config, tensors):
    layers = [config.per_layer_config[index] for index in range(config.num_hidden_layers)]
    tensors["rope_freqs.weight"] = torch.tensor([1.0] * 4 + [1e30] * 12)
    scales = {"router.scale": "ffn_gate_inp", "router.per_expert_scale": "ffn_down_exps"}
    for index in range(len(layers)):
        for name, module in scales.items() if config.enable_moe_block else ():
            tensors[f"blk.{index}.{module}.scale"] = tensors.pop(f"model.layers.{index}.{name}")
    widths = (tensors[f"model.layers.{i}.mlp.up_proj.weight"] for i in range(len(layers)))
    return {
        "attention.key_length_swa": layers[0].head_dim,
        "attention.head_count_kv": [layer.num_key_value_heads for layer in layers],
        "attention.sliding_window_pattern": ["sliding" in kind for kind in config.layer_types],
        "attention.shared_kv_layers": config.num_kv_shared_layers,
        "feed_forward_length": [*map(len, widths)],
        "embedding_length_per_layer_input": config.hidden_size_per_layer_input,
    }


_FAMILIES = {
    "qwen3_5_text": ("qwen35", _qwen3_5),
    "qwen3_5_moe_text": ("qwen35moe", _qwen3_5),
    "gpt_oss": ("gpt-oss", _gpt_oss),
    "phi3": ("phi3", _phi3),
    "gemma3_text": ("gemma3", _gemma3),
    "gemma4_text": ("gemma4", _gemma4),
}


def save_gguf(folder):
    """Write `model.gguf` beside a checkpoint whose experts are stacked."""
    config = transformers.AutoConfig.from_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    (arch, change) = _FAMILIES[config.model_type]
    count = config.num_hidden_layers
    last = config.per_layer_config[count - 1] if arch == "gemma4" else config

    def given(*names):
        return next(filter(None, (getattr(last, name, None) for name in names)), None)

    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    keys = {
        "block_count": count,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": given("intermediate_size"),
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": last.num_key_value_heads,
        "attention.key_length": given("head_dim"),
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "attention.sliding_window": given("sliding_window"),
        "rope.freq_base": float(rope["rope_theta"]),
        "expert_count": given("num_experts"),
        "expert_used_count": given("num_experts_per_tok", "top_k_experts"),
        "expert_feed_forward_length": given("moe_intermediate_size"),
        "final_logit_softcapping": given("final_logit_softcapping"),
    } | change(config, tensors)
    layout = {name: each for each, name in gguf.MODEL_ARCH_NAMES.items()}[arch]
    names = gguf.get_tensor_name_map(layout, count)
    stored = {}
    for name, tensor in tensors.items():
        whole = name + ".weight" * bool(re.search(r"(_proj|sinks|layer_scalar)$", name))
        renamed = names.get_name(whole, try_suffixes=(".weight", ".bias")) or name
        stored[renamed] = tensor.contiguous().numpy(), "F32"
    metadata = {f"{arch}.{key}": value for key, value in keys.items()}
    return write_file(
        folder / "model.gguf", arch, metadata | tokenizer_metadata(folder, config), stored
    )
