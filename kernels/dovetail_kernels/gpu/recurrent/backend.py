"""The recurrent layers on a GPU."""

import torch
from torch import Tensor

from dovetail_kernels import shapes
from dovetail_kernels.gpu.recurrent import delta_net, shift
from dovetail_kernels.interface.recurrent import DeltaShape, DeltaStates, DeltaWeights, StateBatch


class TritonRecurrent:
    def __init__(self, device: torch.device) -> None:
        self._device = device

    def new_states(self, count: int, shape: DeltaShape) -> DeltaStates:
        return delta_net.new_states(count, shape, self._device)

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
        delta_net.delta_net(projected, weights, batch, states, scratch, out)

    def shift(self, x: Tensor, batch: StateBatch, history: Tensor, out: Tensor) -> None:
        shapes.shift(x, batch, history, out)
        shift.shift(x, batch, history, out)
