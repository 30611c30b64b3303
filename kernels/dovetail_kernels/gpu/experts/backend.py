"""`mix` on a GPU: the routing, one product with its activation, and one with each row's sum."""

from torch import Tensor

from dovetail_kernels import shapes
from dovetail_kernels.gpu.arrivals import ArrivalCounters
from dovetail_kernels.gpu.chip import current_chip
from dovetail_kernels.gpu.experts.adapters import copy_for_adapters
from dovetail_kernels.gpu.experts.combine import combine
from dovetail_kernels.gpu.experts.matmul import ExpertProduct, expert_matmul
from dovetail_kernels.gpu.experts.problem import ExpertProblem
from dovetail_kernels.gpu.experts.routing import RoutedRows
from dovetail_kernels.gpu.linear.backend import TritonLinear
from dovetail_kernels.gpu.linear.problem import MatmulProblem
from dovetail_kernels.gpu.linear.weight import TritonWeight
from dovetail_kernels.gpu.tuning.tuner import Tuner
from dovetail_kernels.interface.blocks import GatedWeights, PackedLinear
from dovetail_kernels.interface.experts import Gate
from dovetail_kernels.interface.linear import Weight
from dovetail_kernels.interface.lora import LoraKernels
from dovetail_kernels.interface.rowwise import Gating, RowwiseKernels
from dovetail_kernels.interface.runtime import ForwardBatch


class TritonExperts:
    """What it fuses has the bits of the separate launches, which adapters need."""

    def __init__(
        self,
        linear: TritonLinear,
        rowwise: RowwiseKernels,
        lora: LoraKernels,
        tuner: Tuner,
        counters: ArrivalCounters,
    ) -> None:
        self._linear = linear
        self._rowwise = rowwise
        self._lora = lora
        self._tuner = tuner
        self._counters = counters
        self._chip = current_chip()

    def mix(
        self,
        x: Tensor,
        logits: Tensor,
        gate: Gate,
        experts: GatedWeights,
        batch: ForwardBatch,
        out: Tensor,
    ) -> None:
        def for_copies(name: str, width: int) -> Tensor:
            return batch.buffer(name, gate.top_k * width).view(-1, width)

        shapes.mix(x, logits, gate, experts, batch, out)
        routed = RoutedRows(logits, batch.positions, gate, self._counters)
        gate_up, down, gating, _ = experts
        adapters = batch.adapters if down.lora else None
        gated = for_copies("expert_gated", sum(gate_up.widths) // 2)
        copies = for_copies("expert_rows", x.shape[1])

        entries = None
        if adapters is None and len(gate_up.weights) == 1:
            self._multiply(x, gate_up.weights[0], routed, gated, is_first=True, gating=gating)
        else:
            projected = for_copies("expert_gate_up", sum(gate_up.widths))
            self._project(x, gate_up, routed, projected, is_first=True)
            if adapters is not None:
                entries = copy_for_adapters(x, adapters, routed, copies)
            self._adapt(copies, gate_up, entries, projected)
            self._rowwise.glu(projected, gated, gating)

        gated = experts.down_input(gated)
        results = for_copies("expert_rows", out.shape[1])
        if adapters is None and len(down.weights) == 1:
            self._multiply(gated, down.weights[0], routed, results, is_first=False, combined=out)
        else:
            self._project(gated, down, routed, results, is_first=False)
            self._adapt(gated, down, entries, results)
            combine(results, routed, out)

    def _project(
        self, x: Tensor, linear: PackedLinear, routed: RoutedRows, out: Tensor, is_first: bool
    ) -> None:
        for stack, columns in zip(linear.weights, out.split(linear.widths, dim=1), strict=True):
            self._multiply(x, stack, routed, columns, is_first)

    def _adapt(
        self, x: Tensor, linear: PackedLinear, entries: Tensor | None, totals: Tensor
    ) -> None:
        if linear.lora and entries is not None:
            self._lora.add(x, linear.lora, entries, totals)

    def _multiply(
        self,
        x: Tensor,
        stack: Weight,
        routed: RoutedRows,
        out: Tensor,
        is_first: bool,
        gating: Gating | None = None,
        combined: Tensor | None = None,
    ) -> None:
        stack = shapes.narrow(stack, TritonWeight)
        shapes.expect("The logits", routed.logits, routed.num_rows, len(stack.data))
        inputs = self._linear.input_for(x, stack)
        problem = ExpertProblem(
            matmul=MatmulProblem.of(inputs, stack, gating, out, self._chip),
            gate=routed.gate,
            is_first=is_first,
            combines=combined is not None,
        )
        tile = self._tuner.tile(problem, routed.num_rows)
        expert_matmul(inputs, ExpertProduct(stack, is_first, gating), routed, out, tile, combined)
