"""Puts the Triton back end together."""

import torch
import triton

from dovetail_kernels.gpu.arrivals import ArrivalCounters
from dovetail_kernels.gpu.attention.backend import TritonAttention
from dovetail_kernels.gpu.blocks import TritonBlocks
from dovetail_kernels.gpu.collectives import triton_collectives
from dovetail_kernels.gpu.experts.backend import TritonExperts
from dovetail_kernels.gpu.linear.backend import TritonLinear
from dovetail_kernels.gpu.lora import TritonLora
from dovetail_kernels.gpu.recurrent.backend import TritonRecurrent
from dovetail_kernels.gpu.rowwise.backend import TritonRowwise
from dovetail_kernels.gpu.runtime import TritonRuntime
from dovetail_kernels.gpu.sampling.backend import TritonSampling
from dovetail_kernels.gpu.sampling.comparisons import TorchComparisons
from dovetail_kernels.gpu.sampling.step import TritonStep
from dovetail_kernels.gpu.tuning.backend import TritonTuning
from dovetail_kernels.interface import Kernels, KVCacheDtype, Precision
from dovetail_kernels.interface.runtime import Rendezvous


def triton_kernels(
    device: torch.device,
    batch_invariant: bool = True,
    precision: Precision = "fast",
    tuning_dir: str | None = None,
    kv_cache_dtype: KVCacheDtype = "auto",
    rendezvous: Rendezvous | None = None,
) -> Kernels:
    """A row's results have the same bits whatever else is in its step.

    Without `batch_invariant`, dense float products go to cuBLAS, whose results do not.
    """
    if triton.knobs.runtime.interpret:
        from dovetail_kernels.gpu.interpreter import emulate_gpu  # It imports Numba.

        emulate_gpu()
    runtime = TritonRuntime(device)
    tuning = TritonTuning(runtime, tuning_dir)
    tuner = tuning.tuner
    counters = ArrivalCounters(device)

    linear = TritonLinear(device, tuner, counters, batch_invariant, precision)
    rowwise = TritonRowwise()
    lora = TritonLora(device)
    return Kernels(
        runtime=runtime,
        linear=linear,
        attention=TritonAttention(runtime, tuner, counters, kv_cache_dtype),
        experts=TritonExperts(linear, rowwise, lora, tuner, counters),
        recurrent=TritonRecurrent(device),
        rowwise=rowwise,
        lora=lora,
        blocks=TritonBlocks(linear, rowwise, lora),
        sampling=TritonSampling(device, linear),
        comparisons=TorchComparisons(),
        precision="precise",  # It has no fp32 activations to round, unless the weights are fp32.
        fp8_products=linear.fp8_products,
        step=TritonStep(linear, tuner, counters),
        tuning=tuning,
        kv_cache_dtype=kv_cache_dtype,
        collectives=triton_collectives(rendezvous, runtime) if rendezvous else None,
    )
