"""Qwen3.5 and 3.6: gated delta nets, with gated attention in every fourth layer."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from dovetail_engine.layers.attention import GatedAttention
from dovetail_engine.layers.causal_lm import CausalLM
from dovetail_engine.layers.config import ModelConfig
from dovetail_engine.layers.decoder import DecoderLayer, FeedForward
from dovetail_engine.layers.delta_net import GatedDeltaNet, check_shape
from dovetail_engine.layers.mlp import GatedMLP
from dovetail_engine.layers.mtp import MTP_LAYER, MultiTokenHead
from dovetail_engine.models.common import GGUFHeader
from dovetail_engine.protocol.errors import ModelError
from dovetail_kernels.interface.recurrent import DeltaShape

GGUF_NAMES = {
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
    "nextn.eh_proj": "fc",
    "nextn.enorm": "pre_fc_norm_embedding",
    "nextn.hnorm": "pre_fc_norm_hidden",
    "nextn.shared_head_norm": "norm",
}


class Hybrid(NamedTuple):
    recurrent: Sequence[bool]
    """Whether each layer is a delta net."""
    shape: DeltaShape
    inputs: Mapping[str, int]
    attention_bias: bool = False


def _inputs(shape: DeltaShape, fused_z: bool = False, fused_a: bool = False) -> dict[str, int]:
    qkv = shape.channels
    z = shape.out_width
    heads = shape.value_heads
    first = {"in_proj_qkv_z": qkv + z} if fused_z else {"in_proj_qkv": qkv, "in_proj_z": z}
    last = {"in_proj_b_a": 2 * heads} if fused_a else {"in_proj_b": heads, "in_proj_a": heads}
    return first | last


def hybrid_from_transformers(hf: Any) -> Hybrid:
    shape = DeltaShape(
        key_heads=hf.linear_num_key_heads,
        value_heads=hf.linear_num_value_heads,
        key_dim=hf.linear_key_head_dim,
        value_dim=hf.linear_value_head_dim,
    )
    check_shape(shape, hf.linear_conv_kernel_dim)
    recurrent = [kind == "linear_attention" for kind in hf.layer_types]
    return Hybrid(recurrent, shape, _inputs(shape), hf.attention_bias)


def hybrid_from_gguf(config: ModelConfig, header: GGUFHeader) -> Hybrid:
    """The converter reorders the value heads, and may fuse neighbouring projections."""
    value_heads = header.count("ssm.time_step_rank")
    shape = DeltaShape(
        key_heads=header.count("ssm.group_count"),
        value_heads=value_heads,
        key_dim=header.count("ssm.state_size"),
        value_dim=header.count("ssm.inner_size") // value_heads,
        tiled=True,
    )
    check_shape(shape, header.count("ssm.conv_kernel"))
    recurrent = [header.has_tensor(f"blk.{i}.ssm_a") for i in range(config.num_layers)]
    first = recurrent.index(True) if any(recurrent) else 0
    fused_z = header.has_tensor(f"blk.{first}.attn_qkv_gate.weight")
    fused_a = header.has_tensor(f"blk.{first}.ssm_beta_alpha.weight")
    return Hybrid(recurrent, shape, _inputs(shape, fused_z, fused_a))


def from_transformers(config: ModelConfig, hf: Any) -> CausalLM:
    return build(replace(config, norm_offset=1.0), hybrid_from_transformers(hf), _dense)


def from_gguf(config: ModelConfig, header: GGUFHeader) -> CausalLM:
    return build(config, hybrid_from_gguf(config, header), _dense)


def _dense(layer: str, config: ModelConfig) -> FeedForward:
    return GatedMLP(f"{layer}.mlp", config)


def build(
    config: ModelConfig, hybrid: Hybrid, mlp: Callable[[str, ModelConfig], FeedForward]
) -> CausalLM:
    def layer(name: str, recurrent: bool) -> DecoderLayer:
        if recurrent:
            delta_net = GatedDeltaNet(f"{name}.linear_attn", config, hybrid.shape, hybrid.inputs)
            return DecoderLayer(name, config, delta_net, mlp(name, config))
        attention = GatedAttention(f"{name}.self_attn", config, bias=hybrid.attention_bias)
        return DecoderLayer(name, config, attention, mlp(name, config))

    if all(hybrid.recurrent):
        raise ModelError("A model with no attention layer is not supported.")
    layers = [layer(f"model.layers.{i}", each) for i, each in enumerate(hybrid.recurrent)]
    return CausalLM(config, layers, mtp=MultiTokenHead(config, layer(MTP_LAYER, False)))
