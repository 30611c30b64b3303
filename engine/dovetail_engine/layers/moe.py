"""The sparse mixture of experts, whose rows are grouped so that each expert is read once a step."""

import itertools
from dataclasses import dataclass

import torch
from torch import Tensor

from dovetail_engine.layers.config import ModelConfig
from dovetail_engine.layers.expert_layouts import find_router, take_experts
from dovetail_engine.layers.lora import Lora
from dovetail_engine.layers.mlp import GatedMLP
from dovetail_engine.layers.module import ForwardContext, Module
from dovetail_engine.layers.norm import HIDDEN
from dovetail_engine.layers.weights import Stack, WeightLoader
from dovetail_engine.protocol.errors import ModelError
from dovetail_kernels.interface import Routing, Weight


@dataclass(frozen=True)
class Experts:
    count: int
    top_k: int
    intermediate_size: int
    renormalise: bool = True
    """Whether the weights of a row's `top_k` experts are scaled to add up to one."""

    def __post_init__(self) -> None:
        if not 0 < self.top_k <= self.count:
            raise ModelError(f"A token cannot be routed to {self.top_k} of {self.count} experts.")

    def weights(self, width: int) -> int:
        return self.count * width * (3 * self.intermediate_size + 1)


class SparseMoE(Module):
    """A router sends each row to `top_k` experts, each a gated block, and mixes what they give."""

    _router: Weight
    _gate_up: list[Weight]
    _down: list[Weight]

    def __init__(self, layer: str, config: ModelConfig, experts: Experts) -> None:
        """`layer` is the decoder layer's name. The names inside it are read from the checkpoint."""
        self.layer = layer
        self.width = config.hidden_size
        self.experts = experts
        self._gating = config.gating
        self.scales: Tensor | None = None
        """If set, each expert's weight is multiplied by its own."""
        expert = f"{layer}.experts.{{}}"
        inner = experts.intermediate_size
        halves = {f"{expert}.gate_proj": inner, f"{expert}.up_proj": inner}
        self._router_lora = Lora(self.width, {f"{layer}.router": experts.count})
        self.gate_up_lora = Lora(self.width, halves, experts.count)
        self._down_lora = Lora(inner, {f"{expert}.down_proj": self.width}, experts.count)

    @property
    def num_weights(self) -> int:
        return self.experts.weights(self.width)

    def weights_read(self, rows: int) -> float:
        """This takes the rows to choose their experts evenly and independently."""
        unused = (1 - self.experts.top_k / self.experts.count) ** rows
        return self.experts.weights(self.width) * (1 - unused)

    def load(self, loader: WeightLoader) -> None:
        count = self.experts.count
        inner = self.experts.intermediate_size
        block, router = find_router(loader.source, self.layer)
        stacks = take_experts(loader.source, block, count, self.width, inner)
        self.pack(loader, loader.pack_floats(router, count, self.width), *stacks)

    def pack(
        self, loader: WeightLoader, router: Weight, gate_up: list[Stack], down: list[Stack]
    ) -> None:
        self._router = router
        self._gate_up = _pack(loader, gate_up)
        self._down = _pack(loader, down)

    def forward(self, context: ForwardContext, x: Tensor) -> Tensor:
        return self.mix(context, x, x)

    def mix(self, context: ForwardContext, x: Tensor, routed: Tensor) -> Tensor:
        """The router reads `routed`, and the experts read `x`."""
        kernels = context.kernels
        top_k = self.experts.top_k
        inner = self.experts.intermediate_size
        copies, gate_up, gated = (
            context.buffer(f"expert_{name}", top_k * width).view(-1, width)
            for name, width in [("rows", self.width), ("gate_up", 2 * inner), ("gated", inner)]
        )
        routing = self._route(context, routed)
        kernels.permute(x, routing, copies)
        _project(context, copies, self._gate_up, routing, gate_up)
        self.gate_up_lora.add(kernels, copies, routing.lora_entries, gate_up)
        kernels.glu(gate_up, gated, self._gating)
        _project(context, gated, self._down, routing, copies)
        self._down_lora.add(kernels, gated, routing.lora_entries, copies)
        kernels.combine(copies, routing, out := context.buffer(HIDDEN, self.width))
        return out

    def _route(self, context: ForwardContext, x: Tensor) -> Routing:
        count = self.experts.count
        top_k = self.experts.top_k
        adapters = context.adapters if self._down_lora.stack else None
        entries = None
        if adapters is not None:
            entries = context.buffer("expert_lora_entries", top_k, torch.int32).view(-1)
        routing = Routing(
            experts=context.buffer("expert_ids", top_k, torch.int32),
            weights=context.buffer("expert_weights", top_k, torch.float32),
            places=context.buffer("expert_places", top_k, torch.int32),
            starts=context.buffer("expert_starts", count + 1, torch.int32)[0],
            lora_entries=entries,
        )
        logits = context.buffer("router_logits", count, torch.float32)
        context.kernels.linear(x, self._router, logits)
        self._router_lora.add(context.kernels, x, context.adapters, logits)
        context.kernels.route(
            logits, context.positions, self.experts.renormalise, routing, self.scales, adapters
        )
        return routing


class SharedExpertMoE(Module):
    """A mixture, plus a dense block of `intermediate_size` that is scaled by a gate's sigmoid."""

    _gate: Weight

    def __init__(self, layer: str, config: ModelConfig, experts: Experts) -> None:
        self._name = f"{layer}.mlp.shared_expert"
        self._width = config.hidden_size
        self.routed = SparseMoE(layer, config, experts)
        self.shared = GatedMLP(self._name, config)
        self._gate_lora = Lora(self._width, {f"{self._name}_gate": 1})

    def load(self, loader: WeightLoader) -> None:
        super().load(loader)
        self._gate = loader.pack_floats(f"{self._name}_gate.weight", 1, self._width)

    def forward(self, context: ForwardContext, x: Tensor) -> Tensor:
        gates = context.buffer("shared_gates", 1, torch.float32)
        context.kernels.linear(x, self._gate, gates)
        self._gate_lora.add(context.kernels, x, context.adapters, gates)
        shared = self.shared.forward(context, x, "shared_expert")
        out = self.routed.forward(context, x)
        context.kernels.sigmoid_gate(shared, gates, out, add=out)
        return out


def _pack(loader: WeightLoader, stacks: list[Stack]) -> list[Weight]:
    """A checkpoint may store the projections in different formats. Only like ones are fused."""
    if any(
        matrix.method != stack.matrices[0].method for stack in stacks for matrix in stack.matrices
    ):
        raise ModelError("The experts of one layer are stored in different formats.")
    runs = itertools.groupby(stacks, lambda stack: stack.matrices[0].method)
    return [loader.pack_stack([*alike]) for _, alike in runs]


def _project(
    context: ForwardContext, x: Tensor, stacks: list[Weight], routing: Routing, out: Tensor
) -> None:
    parts = out.split([stack.out_features for stack in stacks], dim=1)
    for stack, part in zip(stacks, parts, strict=True):
        context.kernels.grouped_linear(x, stack, routing, part)
