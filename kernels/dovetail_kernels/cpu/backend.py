"""Puts the Numba back end together."""

from dovetail_kernels.composed.blocks import ComposedBlocks
from dovetail_kernels.cpu.attention.backend import CpuAttention
from dovetail_kernels.cpu.experts.backend import CpuExperts
from dovetail_kernels.cpu.linear.backend import CpuLinear
from dovetail_kernels.cpu.lora import CpuLora
from dovetail_kernels.cpu.recurrent.backend import CpuRecurrent
from dovetail_kernels.cpu.rowwise.backend import CpuRowwise
from dovetail_kernels.cpu.runtime.backend import CpuRuntime
from dovetail_kernels.cpu.runtime.collectives import cpu_collectives
from dovetail_kernels.cpu.sampling.backend import CpuSampling
from dovetail_kernels.cpu.sampling.comparisons import CpuComparisons
from dovetail_kernels.interface import Kernels, KVCacheDtype, Precision
from dovetail_kernels.interface.runtime import Rendezvous


def cpu_kernels(
    threads: int,
    precision: Precision = "fast",
    kv_cache_dtype: KVCacheDtype = "auto",
    rendezvous: Rendezvous | None = None,
) -> Kernels:
    runtime = CpuRuntime(threads)
    linear = CpuLinear(runtime, precision)
    rowwise = CpuRowwise(runtime)
    lora = CpuLora(runtime)
    return Kernels(
        runtime=runtime,
        linear=linear,
        attention=CpuAttention(runtime, precision, kv_cache_dtype),
        experts=CpuExperts(runtime, rowwise, lora),
        recurrent=CpuRecurrent(runtime),
        rowwise=rowwise,
        lora=lora,
        blocks=ComposedBlocks(linear, rowwise, lora),
        sampling=CpuSampling(runtime),
        comparisons=CpuComparisons(runtime),
        precision=precision,
        kv_cache_dtype=kv_cache_dtype,
        collectives=cpu_collectives(rendezvous, runtime) if rendezvous else None,
    )
