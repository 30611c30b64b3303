"""A cross-encoder's head, which an adapter can add to or replace."""

from collections.abc import Mapping

import torch
from torch import Tensor

from dovetail_engine.layers.linear import Linear
from dovetail_engine.layers.module import ForwardContext, Module
from dovetail_kernels.interface import Kernels
from dovetail_kernels.interface.blocks import PendingNorm
from dovetail_kernels.interface.linear import Weight


class ReplaceableLinear(Linear):
    """An adapter may bring a whole weight and bias for it, as PEFT's `modules_to_save` does."""

    def __init__(self, name: str, in_features: int, out_features: int) -> None:
        super().__init__(in_features, {name: out_features}, bias=True)
        self.name = name
        self._replacements: dict[int, Weight] = {}
        """By adapter slot."""

    def replace(
        self, kernels: Kernels, slot: int, tensors: Mapping[str, Tensor], dtype: torch.dtype
    ) -> None:
        """`tensors` are the whole ones of the adapter that now has the slot."""
        self._replacements.pop(slot, None)
        if f"{self.name}.weight" in tensors:
            weight, bias = (tensors[f"{self.name}.{part}"] for part in ("weight", "bias"))
            self._replacements[slot] = kernels.linear.pack(
                weight.to(dtype, copy=True), bias.to(dtype, copy=True)
            )

    def write(self, context: ForwardContext, x: Tensor | PendingNorm, out: Tensor) -> Tensor:
        super().write(context, x, out)
        x = x.out if isinstance(x, PendingNorm) else x
        for slot, weight in self._replacements.items():
            assert context.adapters is not None
            replaced = context.buffer("replaced", self.out_features, out.dtype)
            context.kernels.linear.matmul(x, weight, replaced)
            out.copy_(replaced.where(context.adapters[:, None] == slot, out))
        return out


class Classifier(Module):
    """`out(tanh(dense(x)))`, which is one fp32 logit for each row."""

    def __init__(self, dense: str, out: str, width: int) -> None:
        self.dense = ReplaceableLinear(dense, width, width)
        self.out = ReplaceableLinear(out, width, 1)

    def forward(self, context: ForwardContext, x: Tensor) -> Tensor:
        inner = self.dense.write(context, x, context.buffer("inner", x.shape[1], torch.float32))
        context.kernels.rowwise.softcap(inner, 1.0)
        return self.out.write(context, inner.to(x.dtype), context.buffer("logit", 1, torch.float32))
