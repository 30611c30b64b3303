"""The recurrent layers on the CPU."""

from torch import Tensor

from dovetail_kernels import shapes
from dovetail_kernels.cpu.recurrent import delta_net, shift
from dovetail_kernels.cpu.runtime.backend import CpuRuntime
from dovetail_kernels.interface.recurrent import DeltaShape, DeltaStates, DeltaWeights, StateBatch


class CpuRecurrent:
    def __init__(self, runtime: CpuRuntime) -> None:
        self._runtime = runtime

    def new_states(self, count: int, shape: DeltaShape) -> DeltaStates:
        return delta_net.new_states(self._runtime.arena, count, shape)

    def delta_net(
        self,
        projected: Tensor,
        weights: DeltaWeights,
        batch: StateBatch,
        states: DeltaStates,
        scratch: Tensor,
        out: Tensor,
    ) -> None:
        shapes.delta_net(projected, weights, batch, states.shape, scratch, out)
        self._runtime.run(*delta_net.delta_net(projected, weights, batch, states, scratch, out))

    def shift(self, x: Tensor, batch: StateBatch, history: Tensor, out: Tensor) -> None:
        shapes.shift(x, batch, history, out)
        self._runtime.run(shift.shift(x, batch, history, out))
