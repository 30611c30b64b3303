"""The name that each of a GGUF file's tensors has in transformers."""

import re

from dovetail_engine.loader.gguf.files import GGUFFiles

ROPE_TENSORS = "rope_freqs", "rope_factors_short", "rope_factors_long"
"""These are part of the config."""

_OUTER = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_IN_LAYER = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "ffn_norm": "post_attention_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
    "ffn_gate_inp": "mlp.gate",
    **{
        f"ffn_{part}_exps.weight": f"mlp.experts.{part}_proj"
        for part in ("gate", "up", "gate_up", "down")
    },
}


def _translated(name: str, names: dict[str, str]) -> str:
    """A key of `names` is a whole name, or a module's, which keeps its `.weight` or `.bias`."""
    module, dot, kind = name.rpartition(".")
    return names.get(name) or f"{names.get(module, module)}{dot}{kind}"


def renamed(name: str, files: GGUFFiles) -> str:
    family_names = getattr(files.family.module, "GGUF_NAMES", {})
    if not (block := re.fullmatch(r"blk\.(\d+)\.(.*)", name)):
        return _translated(name, _OUTER | family_names)
    index = int(block[1])
    inner = _translated(block[2], _IN_LAYER | family_names)
    if not files.num_layers <= index < files.count("block_count"):
        return f"model.layers.{index}.{inner}"
    if block[2].startswith("nextn."):
        return f"mtp.{inner}"
    return f"mtp.layers.{index - files.num_layers}.{inner}"
