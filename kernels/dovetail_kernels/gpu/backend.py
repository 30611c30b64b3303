"""Puts the Triton back end together."""

import torch

from dovetail_kernels.composed.blocks import ComposedBlocks
from dovetail_kernels.gpu.attention.backend import TritonAttention
from dovetail_kernels.gpu.experts.backend import TritonExperts
from dovetail_kernels.gpu.linear.backend import TritonLinear
from dovetail_kernels.gpu.lora import TritonLora
from dovetail_kernels.gpu.recurrent.backend import TritonRecurrent
from dovetail_kernels.gpu.rowwise.backend import TritonRowwise
from dovetail_kernels.gpu.runtime import TritonRuntime
from dovetail_kernels.gpu.sampling.backend import TritonSampling
from dovetail_kernels.interface import Kernels


def triton_kernels(device: torch.device, batch_invariant: bool = False) -> Kernels:
    """With `batch_invariant`, a row's results have the same bits whatever else is in its step."""
    runtime = TritonRuntime(device)
    linear = TritonLinear(device, batch_invariant)
    rowwise = TritonRowwise()
    lora = TritonLora(device)
    return Kernels(
        runtime=runtime,
        linear=linear,
        attention=TritonAttention(runtime, batch_invariant),
        experts=TritonExperts(rowwise, lora, batch_invariant),
        recurrent=TritonRecurrent(device),
        rowwise=rowwise,
        lora=lora,
        blocks=ComposedBlocks(linear, rowwise, lora),
        sampling=TritonSampling(device, linear),
        precision="precise",  # Activations are multiplied in the type that they are kept in.
    )
