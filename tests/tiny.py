"""Tiny random checkpoints, saved by transformers, that need no network."""

import copy
import json
import re
import shutil

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from dovetail_engine.models.registry import WRAPPERS

TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "<|start|>assistant\n"
)

SHAPE = {
    "vocab_size": 307,
    "hidden_size": 48,
    "intermediate_size": 70,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "initializer_range": 0.15,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": 1,
}
STRETCHED = {"rope_theta": 500.0, "factor": 8.0, "original_max_position_embeddings": 64}
LLAMA3 = STRETCHED | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = STRETCHED | {"rope_type": "yarn"}
LINEAR = {"rope_type": "linear", "rope_theta": 500.0, "factor": 3.0}
SLIDING = {"use_sliding_window": True, "sliding_window": 9}

VARIANTS = {
    "llama": ("llama", {"tie_word_embeddings": True}),
    "llama-biased": (
        "llama",
        {"attention_bias": True, "mlp_bias": True, "rope_parameters": LLAMA3},
    ),
    "mistral": ("mistral", {"sliding_window": 11, "head_dim": 20, "rope_parameters": LINEAR}),
    "qwen2": ("qwen2", SLIDING | {"max_window_layers": 1, "rope_parameters": YARN}),
    "qwen3": ("qwen3", {"head_dim": 32, "tie_word_embeddings": True, "num_key_value_heads": 1}),
    "smollm3": ("smollm3", SLIDING | {"no_rope_layer_interval": 2, "num_key_value_heads": 4}),
}

ROUTED = {"num_local_experts": 5, "num_experts_per_tok": 3}
QWEN3_ROUTED = ROUTED | {"moe_intermediate_size": 22, "head_dim": 16}
GRANITE = {
    "embedding_multiplier": 12.0,
    "attention_multiplier": 0.11,
    "residual_multiplier": 0.22,
    "logits_scaling": 3.0,
    "attention_bias": True,
    "tie_word_embeddings": True,
}
MIXTURES = {
    "mixtral": ("mixtral", ROUTED | {"sliding_window": 11}),
    "qwen3_moe": ("qwen3_moe", QWEN3_ROUTED | {"norm_topk_prob": True}),
    "qwen3_moe-partly-dense": (
        "qwen3_moe",
        QWEN3_ROUTED | {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [1]},
    ),
    "granitemoe": ("granitemoe", ROUTED | GRANITE),
}

DELTA = {
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention", "linear_attention", "full_attention", "linear_attention"],
    "head_dim": 24,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 12,
    "linear_value_head_dim": 8,
}
SHARED = {"num_experts": 5, "num_experts_per_tok": 3, "moe_intermediate_size": 22}
HYBRIDS = {
    "qwen3_5": ("qwen3_5_text", DELTA | {"tie_word_embeddings": True}),
    "qwen3_5_moe": ("qwen3_5_moe_text", DELTA | SHARED | {"shared_expert_intermediate_size": 26}),
}

LONGROPE = {"rope_type": "longrope", "rope_theta": 500.0, "partial_rotary_factor": 0.5}
LONGROPE |= {"short_factor": [1.0, 1.3, 1.9], "long_factor": [1.5, 4.0, 9.0]}
GEMMA = {"sliding_window": 9, "head_dim": 16, "num_hidden_layers": 4, "tie_word_embeddings": True}
GEMMA4 = GEMMA | {
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "global_head_dim": 32,
    "final_logit_softcapping": 2.5,
}
NO_PER_LAYER = {"hidden_size_per_layer_input": 0}
KEYS_AS_VALUES = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
OTHERS = {
    "gpt_oss": (
        "gpt_oss",
        ROUTED
        | {"sliding_window": 9, "head_dim": 16, "intermediate_size": 64, "hidden_size": 64}
        | {"rope_parameters": YARN | {"truncate": False}, "initializer_range": 0.3},
    ),
    "phi3": (
        "phi3",
        {"rope_parameters": LONGROPE, "original_max_position_embeddings": 16, "sliding_window": 11},
    ),
    "gemma3": (
        "gemma3_text",
        GEMMA
        | {"num_hidden_layers": 6, "query_pre_attn_scalar": 11}
        | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "rope_theta": 900.0},
    ),
    "gemma4": (
        "gemma4_text",
        GEMMA4
        | {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 307}
        | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True},
    ),
    "gemma4-experts": (
        "gemma4_text",
        GEMMA4
        | NO_PER_LAYER
        | KEYS_AS_VALUES
        | {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 3}
        | {"moe_intermediate_size": 22},
    ),
    "gemma4-unified": ("gemma4_unified_text", GEMMA4 | KEYS_AS_VALUES | {"head_dim": 32}),
}
MTP_NORMS = "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"

DEEP = {"llama-deep": ("llama", {"num_hidden_layers": 5, "tie_word_embeddings": True})}
"""Layers enough for three stages."""


def save_tokenizer(folder):
    """Byte-level BPE with 300 ids, so the model's last seven are padding."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=298,
        special_tokens=["<|start|>", "<|end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    text = "the quick brown fox jumps over the lazy dog while the assistant and user think aloud"
    backend.train_from_iterator([text], trainer)
    backend.add_tokens(["<think>", "</think>"])
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|end|>", chat_template=TEMPLATE
    ).save_pretrained(folder)


def save_model(folder, variant, **saving):
    return save_random(folder, *(VARIANTS | MIXTURES | HYBRIDS | OTHERS | DEEP)[variant], **saving)


def save_random(folder, kind, options, dtype=torch.float32, **saving):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **copy.deepcopy(SHAPE | options))
    model = transformers.AutoModelForCausalLM.from_config(config)
    unsettle(model)
    model.to(dtype).save_pretrained(folder, **saving)
    save_tokenizer(folder)
    return folder


def unsettle(model):
    """Move a new model's vectors and scalars off the values that they start with."""
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):  # At its usual size, a state forgets within a token or two.
            parameter.data -= 5
        if parameter.ndim == 1 or name.endswith("bias"):  # Neutral values would hide them.
            parameter.data += 0.3 * torch.randn_like(parameter)
    for name, buffer in model.named_buffers():
        if name.endswith("layer_scalar"):
            buffer.uniform_(0.5, 1.5)


def add_mtp(folder):
    """Give a Qwen3.5 checkpoint a multi-token head, whose layer is like its attention layer."""
    tensors = load_file(folder / "model.safetensors")
    generator = torch.Generator().manual_seed(1)
    width = len(tensors["model.norm.weight"])
    shapes = {f"{name}.weight": (width,) for name in MTP_NORMS} | {"fc.weight": (width, 2 * width)}
    for name, tensor in tensors.items():
        if name.startswith("model.layers.2."):
            shapes[name.replace("model.layers.2.", "layers.0.")] = tensor.shape
    head = {f"mtp.{n}": 0.15 * torch.randn(s, generator=generator) for n, s in shapes.items()}
    save_file(tensors | head, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text()) | {"mtp_num_hidden_layers": 1}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def save_multimodal(folder, text_model, prefix="model.language_model.", extra=()):
    """The published layout of a family whose checkpoints also hold a vision tower."""
    shutil.copytree(text_model, folder, dirs_exist_ok=True)
    inner = json.loads((folder / "config.json").read_text())
    wrapper = next(each for each in WRAPPERS if each.text_type == inner["model_type"])
    outer = {key: inner.pop(key) for key in ("dtype", "tie_word_embeddings", "architectures")}
    outer |= {"architectures": [wrapper.architecture], "text_config": inner}
    outer |= {"model_type": wrapper.model_type}
    (folder / "config.json").write_text(json.dumps(outer))
    tensors = load_file(folder / "model.safetensors")
    renamed = {re.sub(r"^model\.(language_model\.)?", prefix, k): v for k, v in tensors.items()}
    save_file(renamed | dict(extra), folder / "model.safetensors", {"format": "pt"})
    return folder


def transformers_logits(folder, tokens, dtype=torch.float32):
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=dtype, attn_implementation="eager", experts_implementation="eager"
    )
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0].float()
