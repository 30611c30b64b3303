"""The name that each of a GGUF file's tensors has in transformers."""

import re

from dovetail_engine.loader.gguf.files import GGUFFiles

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
    "ffn_gate_shexp": "mlp.shared_expert.gate_proj",
    "ffn_up_shexp": "mlp.shared_expert.up_proj",
    "ffn_down_shexp": "mlp.shared_expert.down_proj",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "attn_qkv_gate": "linear_attn.in_proj_qkv_z",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_beta_alpha": "linear_attn.in_proj_b_a",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_a": "linear_attn.rates",
    "ssm_dt.bias": "linear_attn.dt_bias",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
    **{
        f"ffn_{part}_exps.weight": f"mlp.experts.{part}_proj"
        for part in ("gate", "up", "gate_up", "down")
    },
}
_IN_MTP = {
    "nextn.eh_proj": "fc",
    "nextn.enorm": "pre_fc_norm_embedding",
    "nextn.hnorm": "pre_fc_norm_hidden",
    "nextn.shared_head_norm": "norm",
}


def _translated(name: str, names: dict[str, str]) -> str:
    """A key of `names` is a whole name, or a module's, which keeps its `.weight` or `.bias`."""
    module, dot, kind = name.rpartition(".")
    return names.get(name) or f"{names.get(module, module)}{dot}{kind}"


def renamed(name: str, files: GGUFFiles) -> str:
    if not (block := re.fullmatch(r"blk\.(\d+)\.(.*)", name)):
        return _translated(name, _OUTER)
    index, inner = int(block[1]), _translated(block[2], _IN_LAYER)
    if not files.num_layers <= index < files.count("block_count"):
        return f"model.layers.{index}.{inner}"
    if inner.startswith("nextn."):
        return f"mtp.{_translated(inner, _IN_MTP)}"
    return f"mtp.layers.{index - files.num_layers}.{inner}"
