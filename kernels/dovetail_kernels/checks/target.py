"""The back end that is checked, and the sizes of the checks' inputs."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from dovetail_kernels.interface import Kernels
from dovetail_kernels.interface.runtime import ForwardBatch
from dovetail_kernels.quantised import Scheme
from dovetail_kernels.reference.attention import through_fp8
from dovetail_kernels.reference.linear import round_inputs, round_to_fp8

Pairs = Iterator[tuple[Tensor, Tensor]]
"""Pairs of a kernel's actual result and the expected one."""

# No size is a multiple of a vector, a tile or a page.
ROWS = 7
WIDTH = 70
SIZE = 1099
INNER = 45
TOKENS = 37
CONTEXT = 133  # A GPU splits a decode row's context of this length.
EPS = 0.5  # A norm's `eps` is large, so that a missing one shows even in bf16.


@dataclass
class _UnpaddedBatch:
    """A `ForwardBatch` whose buffers start as garbage, and are not used again."""

    positions: Tensor
    dtype: torch.dtype
    adapters: Tensor | None = None

    def buffer(self, name: str, width: int, dtype: torch.dtype | None = None) -> Tensor:
        return self.positions.new_full((len(self.positions), width), 99, dtype=dtype or self.dtype)


@dataclass(frozen=True)
class CheckTarget:
    """A back end and the type of its weights. Inputs are made on the host, for the reference."""

    kernels: Kernels
    dtype: torch.dtype

    @property
    def activation_dtype(self) -> torch.dtype:
        return self.kernels.runtime.activation_dtype(self.dtype)

    @property
    def rounds_to_bf16(self) -> bool:
        """Whether fp32 activations are rounded before weights, keys or values multiply them."""
        return self.kernels.precision == "fast" and self.dtype == torch.bfloat16

    @property
    def has_fp8_cache(self) -> bool:
        return self.kernels.kv_cache_dtype == "fp8"

    @property
    def rounds_attention(self) -> bool:
        """A CPU multiplies by an FP8 cache in fp32, under either precision."""
        return self.rounds_to_bf16 and not self.has_fp8_cache

    def as_cached(self, x: Tensor, scales: Tensor | None = None) -> Tensor:
        """Keys or values as attention multiplies by them. `scales` are a checkpoint's."""
        return self.as_kept(through_fp8(x, scales)) if self.has_fp8_cache else x.to(self.dtype)

    def as_kept(self, x: Tensor) -> Tensor:
        """The values as they are stored between two operations."""
        return x.to(self.activation_dtype)

    def as_multiplied(self, x: Tensor, scheme: Scheme | None = None) -> Tensor:
        """The rows as they are multiplied by float weights, or by those of a scheme."""
        kept = self.as_kept(x)
        in_fp8 = self.kernels.fp8_products and kept.itemsize == 2
        if in_fp8 and scheme and scheme.code == "e4m3":
            return round_to_fp8(kept, scheme.group)
        fast = self.kernels.precision == "fast"
        return round_inputs(kept, scheme or self.dtype) if fast else kept

    def activations(self, *shape: int) -> Tensor:
        return self.as_kept(torch.randn(shape))

    def batch(self, rows: int) -> ForwardBatch:
        positions = self.put(torch.arange(rows, dtype=torch.int32))
        return _UnpaddedBatch(positions, self.activation_dtype)

    def matrix(self, rows: int, columns: int) -> Tensor:
        return (torch.randn(rows, columns) / columns**0.5).to(self.dtype)

    def put(self, tensor: Tensor) -> Tensor:
        """A copy on the back end's device."""
        return tensor.to(self.kernels.device, copy=True)

    def blank(self, *shape: int) -> Tensor:
        """Room for a result. A value that a kernel leaves unwritten stays NaN."""
        return self.put(torch.full(shape, torch.nan, dtype=self.activation_dtype))
