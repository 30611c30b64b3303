"""What a back end provides: a small protocol for each part, with the values that it takes."""

from dataclasses import dataclass
from typing import Literal

import torch

from dovetail_kernels.interface.attention import AttentionKernels
from dovetail_kernels.interface.blocks import BlockKernels
from dovetail_kernels.interface.comparisons import Comparisons
from dovetail_kernels.interface.experts import ExpertKernels
from dovetail_kernels.interface.linear import LinearKernels
from dovetail_kernels.interface.lora import LoraKernels
from dovetail_kernels.interface.recurrent import RecurrentKernels
from dovetail_kernels.interface.rowwise import RowwiseKernels
from dovetail_kernels.interface.runtime import Collectives, Runtime
from dovetail_kernels.interface.sampling import SamplingKernels
from dovetail_kernels.interface.step import StepKernels
from dovetail_kernels.interface.tuning import Tuning

Precision = Literal["fast", "precise"]
"""`fast` rounds fp32 activations to bf16, or to int8 in blocks, before it multiplies them."""

KVCacheDtype = Literal["auto", "fp8"]
"""`auto` keeps keys and values in the weights' type, and `fp8` as `kv_pages.py` describes."""


@dataclass(frozen=True)
class Kernels:
    """A back end. Operations write to `out`, so that a step can be captured and replayed.

    Activations are contiguous `[rows, width]` tensors of `runtime.activation_dtype`.
    """

    runtime: Runtime
    linear: LinearKernels
    attention: AttentionKernels
    experts: ExpertKernels
    recurrent: RecurrentKernels
    rowwise: RowwiseKernels
    lora: LoraKernels
    blocks: BlockKernels
    sampling: SamplingKernels
    comparisons: Comparisons
    precision: Precision
    step: StepKernels | None = None
    """A back end whose launches cost little needs none."""
    tuning: Tuning | None = None
    """None if the back end has no tiles to choose among."""
    collectives: Collectives | None = None
    """None unless this is one of several ranks."""
    fp8_products: bool = False
    """Whether 16-bit activations are rounded to FP8 before FP8 weights multiply them."""
    kv_cache_dtype: KVCacheDtype = "auto"

    @property
    def device(self) -> torch.device:
        return self.runtime.device
