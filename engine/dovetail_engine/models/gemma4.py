"""Gemma 4: Gemma 3's layers, with wider heads in the full ones, and values that are normalised.

The 26B has experts beside each dense block. E2B and E4B have per-layer embeddings, and their last
layers read the keys and values of earlier ones.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor

from dovetail_engine.layers.attention import Attention, KeysAsValuesAttention, SharingAttention
from dovetail_engine.layers.causal_lm import CausalLM
from dovetail_engine.layers.config import ModelConfig, checked_heads
from dovetail_engine.layers.decoder import FeedForward, SandwichLayer
from dovetail_engine.layers.expert_layouts import take_experts
from dovetail_engine.layers.mlp import GatedMLP
from dovetail_engine.layers.module import ForwardContext
from dovetail_engine.layers.moe import Experts, SparseMoE
from dovetail_engine.layers.norm import ResidualStream, RMSNorm
from dovetail_engine.layers.per_layer_inputs import PerLayerBranch, PerLayerEmbedding
from dovetail_engine.layers.rope import Rope
from dovetail_engine.layers.weights import WeightLoader
from dovetail_engine.models import gemma3
from dovetail_engine.models.common import GGUFHeader, experts_from_gguf, sliding_windows
from dovetail_engine.protocol.errors import ModelError
from dovetail_kernels.interface.blocks import PendingNorm
from dovetail_kernels.interface.rowwise import GELU_TANH, Norm

GGUF_NAMES = gemma3.GGUF_NAMES | {
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
    "layer_output_scale.weight": "layer_scalar",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
    "ffn_gate_inp.weight": "router.proj.weight",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
    **{f"ffn_{p}_exps.weight": f"experts.{p}_proj" for p in ("gate", "up", "gate_up", "down")},
}


class _Plan(NamedTuple):
    configs: Sequence[ModelConfig]
    """Each layer's heads, rope and MLP width."""
    windows: Sequence[int | None]
    keys_as_values: bool
    """This holds for the full layers only."""
    sharing_layers: int
    per_layer_width: int
    experts: Experts | None
    logit_cap: float | None


class _DenseAndSparse(SparseMoE):
    """The sum of a dense block and the experts. They and the router each norm the stream anew."""

    _router_norm: Norm

    def __init__(self, layer: str, config: ModelConfig, experts: Experts) -> None:
        super().__init__(layer, config, experts)
        self.dense = GatedMLP(f"{layer}.mlp", config)
        self._eps = config.norm_eps
        self.after_dense = RMSNorm(f"{layer}.post_feedforward_layernorm_1", config)
        self.before = RMSNorm(f"{layer}.pre_feedforward_layernorm_2", config)
        self.after = RMSNorm(f"{layer}.post_feedforward_layernorm_2", config)

    @property
    def num_weights(self) -> int:
        return super().num_weights + self.dense.num_weights

    def weights_read(self, rows: int) -> float:
        return super().weights_read(rows) + self.dense.num_weights

    def load(self, loader: WeightLoader) -> None:
        for child in self.children():
            child.load(loader)
        name = f"{self.layer}.router"
        count = self.experts.count
        width = self.width
        weight = loader.vector(f"{name}.scale", width).mul_(width**-0.5)
        self._router_norm = Norm(weight, self._eps)
        scales = loader.vector(f"{name}.per_expert_scale", count)
        inner = self.experts.intermediate_size
        gate_up, down = take_experts(loader.source, self.layer, count, width, inner, self.own_rows)
        router = loader.pack_floats(f"{name}.proj.weight", count, width)
        self._pack(loader, router, gate_up, down, scales)

    def forward(self, context: ForwardContext, x: PendingNorm) -> Tensor:
        rowwise = context.kernels.rowwise
        dense = self.after_dense.forward(context, self.dense.forward(context, x, "dense"))
        routed = PendingNorm(x.x, self._router_norm, context.buffer("routed", self.width))
        logits = self.route(context, routed)
        rowwise.rms_norm(x.x, self.before.norm, x.out)
        sparse = self.after.forward(context, self.mix(context, x.out, logits))
        rowwise.scale(sparse, 1.0, dense)
        return sparse


class _Layer(SandwichLayer):
    _scalar: float

    def __init__(
        self,
        name: str,
        config: ModelConfig,
        attention: Attention,
        mlp: FeedForward,
        per_layer: PerLayerBranch | None,
    ) -> None:
        super().__init__(name, config, attention, mlp)
        self.per_layer = per_layer

    def load(self, loader: WeightLoader) -> None:
        super().load(loader)
        self._scalar = loader.constant(f"{self.name}.layer_scalar")

    def forward(self, context: ForwardContext, residual: ResidualStream, cache: Any) -> None:
        super().forward(context, residual, cache)
        if self.per_layer:
            residual.add(self.per_layer.forward(context, residual.rescale(1.0)))
        residual.rescale(self._scalar)


def from_transformers(config: ModelConfig, hf: Any) -> CausalLM:
    rope = gemma3.sliding_rope(config, hf)
    windows = sliding_windows(hf)
    if hf.attention_bias:
        raise ModelError("Gemma 4 with attention_bias is not supported.")

    def of_layer(index: int) -> ModelConfig:
        layer_config = hf.per_layer_config[index]
        shares = index >= len(windows) - hf.num_kv_shared_layers
        return replace(
            config,
            heads=checked_heads(
                config.heads.query, layer_config.num_key_value_heads, layer_config.head_dim
            ),
            rope=rope if windows[index] else config.rope,
            intermediate_size=hf.intermediate_size
            * (2 if hf.use_double_wide_mlp and shares else 1),
        )

    experts = None
    if getattr(hf, "enable_moe_block", False):
        experts = Experts(hf.num_experts, hf.top_k_experts, hf.moe_intermediate_size)
    plan = _Plan(
        [*map(of_layer, range(config.num_layers))],
        windows,
        hf.attention_k_eq_v,
        hf.num_kv_shared_layers,
        getattr(hf, "hidden_size_per_layer_input", 0) or 0,
        experts,
        hf.final_logit_softcapping,
    )
    return _build(config, plan)


def from_gguf(config: ModelConfig, header: GGUFHeader) -> CausalLM:
    count = config.num_layers
    window = header.count("attention.sliding_window")
    if not (slides := header.flags("attention.sliding_window_pattern", count)) or all(slides):
        raise ModelError("This Gemma 4 file does not say which of its layers are full.")
    kv_heads = header.counts("attention.head_count_kv", count)
    inner = header.counts("feed_forward_length", count)
    dims = config.heads.dim, header.count("attention.key_length_swa")
    ropes = config.rope, Rope(header.number("rope.freq_base_swa", 10_000.0))
    configs = [
        replace(
            config,
            heads=checked_heads(config.heads.query, kv_heads[i], dims[sliding]),
            rope=ropes[sliding],
            intermediate_size=inner[i],
        )
        for i, sliding in enumerate(slides)
    ]
    experts = None
    if header.optional_count("expert_count"):
        experts = experts_from_gguf(header, header.count("expert_feed_forward_length"))
    plan = _Plan(
        configs,
        [window if sliding else None for sliding in slides],
        not header.has_tensor(f"blk.{slides.index(False)}.attn_v.weight"),
        header.optional_count("attention.shared_kv_layers"),
        header.optional_count("embedding_length_per_layer_input"),
        experts,
        header.number("final_logit_softcapping", 0.0),
    )
    return _build(config, plan)


def _attention(name: str, index: int, plan: _Plan) -> Attention:
    config = plan.configs[index]
    window = plan.windows[index]
    own_cache = len(plan.windows) - plan.sharing_layers
    settings: dict[str, Any] = {"qk_norm": True, "value_norm": True, "window": window, "scale": 1.0}
    if index < own_cache:
        kind = KeysAsValuesAttention if plan.keys_as_values and not window else Attention
        return kind(name, config, **settings)
    if not (alike := [i for i in range(own_cache) if plan.windows[i] == window]):
        raise ModelError(f"Layer {index} shares keys and values, and no layer of its kind has any.")
    return SharingAttention(name, config, alike[-1], window=window, scale=1.0)


def _build(config: ModelConfig, plan: _Plan) -> CausalLM:
    width = plan.per_layer_width
    layers = []
    for index, layer_config in enumerate(replace(each, gating=GELU_TANH) for each in plan.configs):
        name = f"model.layers.{index}"
        experts = plan.experts
        mlp = (
            _DenseAndSparse(name, layer_config, experts)
            if experts
            else GatedMLP(f"{name}.mlp", layer_config)
        )
        attention = _attention(f"{name}.self_attn", index, plan)
        per_layer = PerLayerBranch(name, index, layer_config, width) if width else None
        layers.append(_Layer(name, layer_config, attention, mlp, per_layer))
    root = gemma3.rounded_root(config.hidden_size, config.dtype)
    per_layer_root = gemma3.rounded_root(width, config.dtype)
    return CausalLM(
        config,
        layers,
        embedding_scale=root,
        logit_cap=plan.logit_cap,
        per_layer=PerLayerEmbedding(config, width, per_layer_root) if width else None,
    )
