"""Tiny GGUF files, written by the gguf package from the checkpoints of `tests.tiny`."""

import json
import re
import shutil
from collections import defaultdict

import gguf
import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests import tiny

Kind = gguf.GGMLQuantizationType

# GGUF has no sliding windows for these architectures.
VARIANTS = {
    "llama": tiny.VARIANTS["llama"],
    "llama-biased": tiny.VARIANTS["llama-biased"],
    "mistral": (
        "mistral",
        {"sliding_window": None, "head_dim": 20, "rope_parameters": tiny.LINEAR},
    ),
    "qwen2": ("qwen2", {"rope_parameters": tiny.YARN}),
    "qwen3": tiny.VARIANTS["qwen3"],
    "smollm3": ("smollm3", {"num_hidden_layers": 5}),
}
MIXTURES = {
    "mixtral": ("mixtral", tiny.ROUTED),
    "qwen3_moe": tiny.MIXTURES["qwen3_moe"],
    "granitemoe": tiny.MIXTURES["granitemoe"],
}
_ARCHITECTURES = {"mistral": "llama", "mixtral": "llama", "qwen3_moe": "qwen3moe"}
WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1}
"""Every row holds a whole block of a K-quant."""

_HALVES = {"Q4_K": (0, 2), "Q5_K": (0, 2), "Q6_K": (208,), "Q3_K": (108,)}


def random_blocks(kind, rows, depth, random, size=0.05):
    """Random bytes, but for the fp16 scales, which give weights of about this size."""
    block, block_bytes = gguf.GGML_QUANT_SIZES[Kind[kind]]
    blocks = random.integers(0, 256, (rows * depth // block, block_bytes), np.uint8)
    if kind == "MXFP4":
        blocks[:, 0] = round(126 + np.log2(size)) - blocks[:, 0] % 3
        return blocks.reshape(rows, -1)
    halves = blocks.view(np.float16)
    places = [place // 2 for place in _HALVES.get(kind, (0,))]
    halves[:, places] = 1
    size /= np.sqrt(np.square(gguf.dequantize(blocks, Kind[kind])).mean())
    halves[:, places] = random.normal(0, size, (len(blocks), len(places)))
    return blocks.reshape(rows, -1)


def save_twin(folder, variant, dtype=torch.float32, **shape):
    kind, options = (VARIANTS | MIXTURES | tiny.HYBRIDS | tiny.OTHERS)[variant]
    return tiny.save_random(folder, kind, options | shape, dtype)


def _metadata(folder, config, arch):
    rope = config.rope_parameters
    keys = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": getattr(config, "head_dim", None),
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "rope.freq_base": float(rope["rope_theta"]),
        "expert_count": getattr(config, "num_local_experts", None),
        "expert_used_count": getattr(config, "num_experts_per_tok", None),
        "expert_feed_forward_length": getattr(config, "moe_intermediate_size", None),
        "embedding_scale": getattr(config, "embedding_multiplier", None),
        "attention.scale": getattr(config, "attention_multiplier", None),
        "residual_scale": getattr(config, "residual_multiplier", None),
        "logit_scale": getattr(config, "logits_scaling", None),
    }
    if rope["rope_type"] in ("linear", "yarn"):
        keys["rope.scaling.type"] = rope["rope_type"]
        keys["rope.scaling.factor"] = rope["factor"]
        keys["rope.scaling.original_context_length"] = rope.get("original_max_position_embeddings")
    return {f"{arch}.{key}": value for key, value in keys.items()} | tokenizer_metadata(
        folder, config
    )


def tokenizer_metadata(folder, config):
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    ids = tokenizer["model"]["vocab"] | {a["content"]: a["id"] for a in tokenizer["added_tokens"]}
    padding = [f"[PAD{token}]" for token in range(len(ids), config.vocab_size)]
    kinds = {a["id"]: 3 if a["special"] else 4 for a in tokenizer["added_tokens"]}
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": sorted(ids, key=ids.get) + padding,
        "tokenizer.ggml.token_type": [kinds.get(t, 1) for t in range(len(ids))]
        + [5] * len(padding),
        "tokenizer.ggml.merges": [" ".join(pair) for pair in tokenizer["model"]["merges"]],
        "tokenizer.ggml.eos_token_id": 1,
        "tokenizer.chat_template": tiny.TEMPLATE,
    }


def _llama3_divisors(config):
    plain = config.rope_parameters["rope_theta"] ** -(
        np.arange(0, config.head_dim, 2) / config.head_dim
    )
    slowed, _ = transformers.modeling_rope_utils.ROPE_INIT_FUNCTIONS["llama3"](config)
    return (plain / slowed.numpy()).astype(np.float32)


def _expert_matrices(name, weight):
    """The experts' matrices in a tensor, as views, each after its stack's name and its index."""
    if found := re.search(r"layers\.(\d+)\.\w+\.experts\.(\d+)\.([a-z\d]+)", name):
        part = {"w1": "gate", "w3": "up", "w2": "down"}.get(found[3], found[3])
        return [(f"blk.{found[1]}.ffn_{part}_exps.weight", int(found[2]), weight)]
    if found := re.search(r"layers\.(\d+)\.\w+\.(input|output)_linear", name):
        parts = ["gate", "up"] if found[2] == "input" else ["down"]
        return [
            (f"blk.{found[1]}.ffn_{part}_exps.weight", expert, matrix)
            for part, stack in zip(parts, weight.chunk(len(parts), dim=1), strict=True)
            for expert, matrix in enumerate(stack)
        ]
    return []


def write_file(path, arch, metadata, tensors, **splitting):
    """`tensors` maps a name to its array and type. A key or tensor that is None is left out."""
    writer = gguf.GGUFWriter(path, arch, **splitting)
    for key, value in metadata.items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, stored in tensors.items():
        if stored is not None:
            writer.add_tensor(name, stored[0], raw_dtype=Kind[stored[1]])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def convert(twin, target, kinds="F32", metadata=(), tensors=(), arch=None, **splitting):
    """Write `target/model.gguf`, and beside it a checkpoint of the weights that it holds.

    `kinds` is the type of all matrices, or a type for each module, such as `attn_q`.
    """
    shutil.copytree(twin, target, dirs_exist_ok=True)
    config = transformers.AutoConfig.from_pretrained(twin)
    random = np.random.default_rng(0)
    family = _ARCHITECTURES.get(config.model_type, config.model_type)
    layout = {name: each for each, name in gguf.MODEL_ARCH_NAMES.items()}[family]
    names = gguf.get_tensor_name_map(layout, config.num_hidden_layers)
    heads = {"attn_q": config.num_attention_heads, "attn_k": config.num_key_value_heads}
    weights = {name: t.float() for name, t in load_file(twin / "model.safetensors").items()}
    stored = {}
    stacks = defaultdict(dict)

    def store(renamed, weight):
        """The bytes and the type of a tensor, and the values that they hold."""
        module = renamed.split(".")[-2]
        order = np.arange(len(weight))
        if module in heads and not family.startswith("qwen"):
            order = order.reshape(heads[module], 2, -1).swapaxes(1, 2).ravel()
        floats = weight.ndim == 1 or module == "ffn_gate_inp"
        kind = "F32" if floats else kinds if isinstance(kinds, str) else kinds[module]
        if kind.endswith("_K"):  # The package decodes these, but cannot make them.
            raw = random_blocks(kind, *weight.shape, random)
        else:
            raw = gguf.quantize(weight.numpy(), Kind[kind])
        return (raw[order], kind), torch.tensor(gguf.dequantize(raw, Kind[kind]))

    for name, weight in weights.items():
        if parts := _expert_matrices(name, weight):
            for renamed, expert, matrix in parts:
                stacks[renamed][expert], values = store(renamed, matrix)
                matrix.copy_(values)
        else:
            renamed = names.get_name(name, try_suffixes=(".weight", ".bias"))
            stored[renamed], weights[name] = store(renamed, weight)
    for renamed, stack in stacks.items():
        stored[renamed] = np.stack([stack[expert][0] for expert in sorted(stack)]), stack[0][1]
    save_file(weights, target / "model.safetensors", {"format": "pt"})
    if config.rope_parameters["rope_type"] == "llama3":
        stored["rope_freqs.weight"] = _llama3_divisors(config), "F32"
    keys = _metadata(twin, config, family) | dict(metadata)
    return write_file(
        target / "model.gguf", arch or family, keys, stored | dict(tensors), **splitting
    )
