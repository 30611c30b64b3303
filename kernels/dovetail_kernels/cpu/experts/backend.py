"""The steps of `PermutedExperts` on the CPU."""

from torch import Tensor

from dovetail_kernels import shapes
from dovetail_kernels.composed.experts import PermutedExperts, Routing
from dovetail_kernels.cpu.experts import routing as router
from dovetail_kernels.cpu.linear import matmul
from dovetail_kernels.cpu.linear.weight import PanelWeight
from dovetail_kernels.cpu.runtime.backend import CpuRuntime
from dovetail_kernels.interface.linear import Weight
from dovetail_kernels.interface.lora import LoraKernels
from dovetail_kernels.interface.rowwise import RowwiseKernels


class CpuExperts(PermutedExperts):
    def __init__(self, runtime: CpuRuntime, rowwise: RowwiseKernels, lora: LoraKernels) -> None:
        super().__init__(rowwise, lora)
        self._runtime = runtime

    def route(
        self,
        logits: Tensor,
        positions: Tensor,
        renormalise: bool,
        out: Routing,
        scales: Tensor | None = None,
        adapters: Tensor | None = None,
    ) -> None:
        out.check_logits(logits, positions, adapters)
        self._runtime.run(*router.route(logits, positions, renormalise, out, scales, adapters))

    def permute(self, x: Tensor, routing: Routing, out: Tensor) -> None:
        routing.check_copies(x, out)
        self._runtime.run(router.permute(x, routing, out))

    def grouped_matmul(self, x: Tensor, stack: Weight, routing: Routing, out: Tensor) -> None:
        stack = shapes.narrow(stack, PanelWeight)
        routing.check_product(x, stack, len(stack.data), out)
        rounding, inputs = matmul.round_inputs(x, stack, self._runtime.scratch)
        threads = self._runtime.threads
        self._runtime.run(
            *rounding, matmul.grouped_linear(inputs, stack, routing.starts, out, threads)
        )

    def combine(self, x: Tensor, routing: Routing, out: Tensor) -> None:
        routing.check_copies(out, x)
        self._runtime.run(router.combine(x, routing, out))
