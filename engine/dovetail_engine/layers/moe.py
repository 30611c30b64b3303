"""The sparse mixture of experts, and its router."""

import itertools
from dataclasses import dataclass

import torch
from torch import Tensor

from dovetail_engine.layers.config import ModelConfig
from dovetail_engine.layers.expert_layouts import ExpertRows, find_router, take_experts
from dovetail_engine.layers.lora import Lora
from dovetail_engine.layers.mlp import GatedMLP, gate_and_up_rows, gathering
from dovetail_engine.layers.module import ForwardContext, Module
from dovetail_engine.layers.norm import HIDDEN
from dovetail_engine.layers.share import Share
from dovetail_engine.layers.stored_rows import StoredRows
from dovetail_engine.layers.weights import Stack, WeightLoader
from dovetail_engine.protocol.errors import ModelError
from dovetail_kernels.interface.blocks import GatedWeights, PackedLinear, PendingNorm
from dovetail_kernels.interface.experts import Gate
from dovetail_kernels.interface.linear import Weight
from dovetail_kernels.interface.runtime import Bounds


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
    _gate: Gate
    _gate_up: tuple[Weight, ...]
    _down: tuple[Weight, ...]

    def __init__(self, layer: str, config: ModelConfig, experts: Experts) -> None:
        """`layer` is the decoder layer's name. The names inside it are read from the checkpoint."""
        self.layer = layer
        self.width = config.hidden_size
        self.experts = experts
        self._gating = config.gating
        expert = f"{layer}.experts.{{}}"
        down = {f"{expert}.down_proj": self.width}
        self._router_lora = Lora(self.width, {f"{layer}.router": experts.count})
        self._gate_up_lora = Lora(self.width, self._gate_and_up(expert), experts.count)
        self._down_lora = Lora(experts.intermediate_size, down, experts.count)
        self.own_rows = ExpertRows()
        self._inner_bounds: Bounds | None = None
        self._outer_bounds: Bounds | None = None

    def _gate_and_up(self, expert: str) -> list[StoredRows]:
        """Where an adapter stores an expert's first two projections."""
        inner = self.experts.intermediate_size
        return [StoredRows(f"{expert}.gate_proj", inner), StoredRows(f"{expert}.up_proj", inner)]

    @property
    def num_weights(self) -> int:
        return self.experts.weights(self.width)

    def weights_read(self, rows: int) -> float:
        """This takes the rows to choose their experts evenly and independently."""
        unused = (1 - self.experts.top_k / self.experts.count) ** rows
        return self.experts.weights(self.width) * (1 - unused)

    def can_split(self, size: int) -> bool:
        return min(self.experts.intermediate_size, self.width) >= size and super().can_split(size)

    def split(self, share: Share) -> None:
        """Each rank has the whole router and some rows of every expert, so all are equally busy."""
        super().split(share)
        inner = self.experts.intermediate_size
        own_inner = share.rows(inner)
        own_outer = share.rows(self.width)
        self.own_rows = ExpertRows(own_inner, own_outer)
        self._inner_bounds = share.bounds(inner)
        self._outer_bounds = share.bounds(self.width)
        self._gate_up_lora = self._gate_up_lora.narrowed(gate_and_up_rows(own_inner, inner))
        self._down_lora = self._down_lora.narrowed(own_outer)

    def load(self, loader: WeightLoader) -> None:
        count = self.experts.count
        inner = self.experts.intermediate_size
        block, router = find_router(loader.source, self.layer)
        gate_up, down = take_experts(loader.source, block, count, self.width, inner, self.own_rows)
        self._pack(loader, loader.pack_floats(router, count, self.width), gate_up, down)

    def _pack(
        self,
        loader: WeightLoader,
        router: Weight,
        gate_up: list[Stack],
        down: list[Stack],
        scales: Tensor | None = None,
    ) -> None:
        self._router = router
        self._gate = Gate(self.experts.top_k, self.experts.renormalise, scales)
        self._gate_up = _pack_stacks(loader, gate_up)
        self._down = _pack_stacks(loader, down)

    def forward(self, context: ForwardContext, x: PendingNorm) -> Tensor:
        logits = self.route(context, x)
        return self.mix(context, x.out, logits)

    def route(self, context: ForwardContext, x: Tensor | PendingNorm) -> Tensor:
        """The router's logits."""
        router = PackedLinear((self._router,), self._router_lora.stack)
        logits = context.buffer("router_logits", self.experts.count, torch.float32)
        context.project(x, router, logits)
        return logits

    def mix(self, context: ForwardContext, x: Tensor, logits: Tensor) -> Tensor:
        weights = GatedWeights(
            gate_up=PackedLinear(self._gate_up, self._gate_up_lora.stack),
            down=PackedLinear(self._down, self._down_lora.stack),
            gating=self._gating,
            gather=gathering(context, self._inner_bounds),
        )
        out = context.buffer(HIDDEN, self.width)
        part = context.own_columns(out, sum(weights.down.widths))
        context.kernels.experts.mix(x, logits, self._gate, weights, context, part)
        return context.gather(part, self._outer_bounds, out)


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

    def forward(self, context: ForwardContext, x: PendingNorm) -> Tensor:
        shared = self.shared.forward(context, x, "shared_expert")
        gates = context.buffer("shared_gates", 1, torch.float32)
        context.project(x.out, PackedLinear((self._gate,), self._gate_lora.stack), gates)
        out = self.routed.mix(context, x.out, self.routed.route(context, x.out))
        context.kernels.rowwise.sigmoid_gate(shared, gates, out, add=out)
        return out


def _pack_stacks(loader: WeightLoader, stacks: list[Stack]) -> tuple[Weight, ...]:
    """A checkpoint may store the projections in different formats. Only like ones are fused."""
    if any(
        matrix.method != stack.matrices[0].method for stack in stacks for matrix in stack.matrices
    ):
        raise ModelError("The experts of one layer are stored in different formats.")
    runs = itertools.groupby(stacks, lambda stack: stack.matrices[0].method)
    return tuple(loader.pack_stack([*alike]) for _, alike in runs)
