"""The steps of `PermutedExperts` on a GPU."""

from torch import Tensor

from dovetail_kernels import shapes
from dovetail_kernels.composed.experts import PermutedExperts, Routing
from dovetail_kernels.gpu.experts import routing as router
from dovetail_kernels.gpu.experts.grouped import GroupedDispatch
from dovetail_kernels.gpu.linear.weight import TritonWeight
from dovetail_kernels.interface.linear import Weight
from dovetail_kernels.interface.lora import LoraKernels
from dovetail_kernels.interface.rowwise import RowwiseKernels


class TritonExperts(PermutedExperts):
    def __init__(self, rowwise: RowwiseKernels, lora: LoraKernels, batch_invariant: bool) -> None:
        super().__init__(rowwise, lora)
        self._dispatch = GroupedDispatch(batch_invariant)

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
        router.route(logits, positions, renormalise, out, scales, adapters)

    def permute(self, x: Tensor, routing: Routing, out: Tensor) -> None:
        routing.check_copies(x, out)
        router.permute(x, routing, out)

    def grouped_matmul(self, x: Tensor, stack: Weight, routing: Routing, out: Tensor) -> None:
        stack = shapes.narrow(stack, TritonWeight)
        routing.check_product(x, stack, len(stack.data), out)
        self._dispatch.matmul(x, stack, routing.starts, out)

    def combine(self, x: Tensor, routing: Routing, out: Tensor) -> None:
        routing.check_copies(out, x)
        router.combine(x, routing, out)
