"""A weight as the GPU kernels keep it, and the rows that it multiplies."""

import functools
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
import triton
from torch import Tensor

from dovetail_kernels.gpu.linear.layout import RowLayout, row_layout
from dovetail_kernels.interface.linear import Weight
from dovetail_kernels.quantised import Scheme

_UNSPLIT_N = 32768  # A weight with this many output features has tiles enough without a split.
_SPAN_MULTIPLE = 512


def type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@dataclass(frozen=True, kw_only=True)
class TritonWeight(Weight):
    data: Tensor
    """A row of floats or of packed bytes for each output. A stack has the experts first."""
    bias: Tensor | None
    scheme: Scheme | None
    order: Tensor | None
    """As in `Quantised`."""
    whole_rows: int
    """The row count of the whole matrix, which fixes the order of each sum."""

    @functools.cached_property
    def layout(self) -> RowLayout | None:
        return row_layout(self.scheme, self.in_features) if self.scheme else None

    @functools.cached_property
    def span(self) -> int | None:
        """The length of the spans that K is cut into, of which the last may be shorter.

        Quantised weights need tiles of 64 outputs or more, so a narrow one fills a GPU only if K
        is split. Float weights take narrower tiles instead, and are summed in one run.
        """
        num_spans = triton.cdiv(_UNSPLIT_N, self.whole_rows)
        span = triton.cdiv(self.in_features, num_spans * _SPAN_MULTIPLE) * _SPAN_MULTIPLE
        return span if self.scheme and span < self.in_features else None

    @functools.cached_property
    def format_name(self) -> str:
        """A short name that differs whenever the kernels do."""
        scheme = self.scheme
        if scheme is None:
            return type_name(self.data.dtype)
        integer = f"uint{scheme.bits}" if scheme.offset else f"int{scheme.bits}"
        code = integer if scheme.code == "integer" else scheme.code
        return f"{code}/{scheme.group}/{scheme.block}/{scheme.scale_bytes}"


class MatmulInput(NamedTuple):
    """Rows as a product reads them: in the order of the weight's columns, and perhaps in FP8."""

    values: Tensor  # [rows, K]
    scales: Tensor | None = None  # fp32 [rows, K / group], with FP8 values

    @classmethod
    def random(cls, rows: int, weight: TritonWeight, dtype: torch.dtype) -> Self:
        """A sample whose values are of `dtype`. It leaves torch's own generator as it is."""
        device = weight.data.device
        generator = None if device.type == "meta" else torch.Generator(device).manual_seed(rows)
        values = torch.randn(rows, weight.in_features, generator=generator, device=device)
        if weight.scheme is None or dtype != torch.float8_e4m3fn:
            return cls(values.to(dtype))
        scales = values[:, :: weight.scheme.group].abs().contiguous()
        return cls(values.to(dtype), scales)
