"""`mix` on a CPU, on copies of the rows that are sorted by expert."""

from torch import Tensor

from dovetail_kernels import shapes
from dovetail_kernels.cpu.experts import routing as router
from dovetail_kernels.cpu.experts.sorted_copies import Routing
from dovetail_kernels.cpu.linear import matmul
from dovetail_kernels.cpu.linear.weight import PanelWeight
from dovetail_kernels.cpu.runtime.backend import CpuRuntime
from dovetail_kernels.interface.blocks import GatedWeights, PackedLinear
from dovetail_kernels.interface.experts import Gate
from dovetail_kernels.interface.linear import Weight
from dovetail_kernels.interface.lora import LoraKernels
from dovetail_kernels.interface.rowwise import RowwiseKernels
from dovetail_kernels.interface.runtime import ForwardBatch


class CpuExperts:
    def __init__(self, runtime: CpuRuntime, rowwise: RowwiseKernels, lora: LoraKernels) -> None:
        self._runtime = runtime
        self._rowwise = rowwise
        self._lora = lora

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

        copies = for_copies("expert_rows", x.shape[1])
        gate_up = for_copies("expert_gate_up", sum(experts.gate_up.widths))
        gated = for_copies("expert_gated", gate_up.shape[1] // 2)
        adapters = batch.adapters if experts.down.lora else None
        routing = Routing.in_buffers(batch, gate.top_k, logits.shape[1], adapters is not None)

        self.route(logits, batch.positions, gate.renormalise, routing, gate.scales, adapters)
        self.permute(x, routing, copies)
        self._project(copies, experts.gate_up, routing, gate_up)
        self._rowwise.glu(gate_up, gated, experts.gating)
        results = for_copies("expert_rows", out.shape[1])
        self._project(experts.down_input(gated), experts.down, routing, results)
        self.combine(results, routing, out)

    def _project(self, x: Tensor, linear: PackedLinear, routing: Routing, out: Tensor) -> None:
        for stack, columns in zip(linear.weights, out.split(linear.widths, dim=1), strict=True):
            self.grouped_matmul(x, stack, routing, columns)
        if linear.lora and routing.lora_entries is not None:
            self._lora.add(x, linear.lora, routing.lora_entries, out)

    def route(
        self,
        logits: Tensor,
        positions: Tensor,
        renormalise: bool,
        out: Routing,
        scales: Tensor | None = None,
        adapters: Tensor | None = None,
    ) -> None:
        """Choose each row's experts as `Gate` says, unless its position is -1.

        With each row's int32 slot in `adapters`, the place of each copy in `out.lora_entries` gets
        `slot * experts + expert`, or -1 if the slot is -1.
        """
        out.check_logits(logits, positions, adapters)
        self._runtime.run(*router.route(logits, positions, renormalise, out, scales, adapters))

    def permute(self, x: Tensor, routing: Routing, out: Tensor) -> None:
        """Copy each row to its places. `out` has `rows * top_k` rows."""
        routing.check_copies(x, out)
        self._runtime.run(router.permute(x, routing, out))

    def grouped_matmul(self, x: Tensor, stack: Weight, routing: Routing, out: Tensor) -> None:
        """`matmul` on permuted rows, each by its expert's matrix. Unused experts are not read."""
        stack = shapes.narrow(stack, PanelWeight)
        routing.check_product(x, stack, len(stack.data), out)
        rounding, inputs = matmul.round_inputs(x, stack, self._runtime.scratch)
        threads = self._runtime.threads
        self._runtime.run(
            *rounding, matmul.grouped_linear(inputs, stack, routing.starts, out, threads)
        )

    def combine(self, x: Tensor, routing: Routing, out: Tensor) -> None:
        """Undo `permute`: a row is the weighted sum of its copies, in ascending order of expert."""
        routing.check_copies(out, x)
        self._runtime.run(router.combine(x, routing, out))
