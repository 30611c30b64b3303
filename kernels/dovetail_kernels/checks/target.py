"""The back end that is checked, and the sizes of the checks' inputs."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from dovetail_kernels.interface import Kernels

Pairs = Iterator[tuple[Tensor, Tensor]]
"""Pairs of a kernel's actual result and the expected one."""

# No size is a multiple of a vector, a tile or a page.
ROWS = 7
WIDTH = 70
SIZE = 1099
TOKENS = 37
CONTEXT = 133  # A GPU splits a decode row's context of this length.
EPS = 0.5  # A norm's `eps` is large, so that a missing one shows even in bf16.


@dataclass(frozen=True)
class CheckTarget:
    """A back end and the type of its weights. Inputs are made on the host, for the reference."""

    kernels: Kernels
    dtype: torch.dtype

    def activations(self, *shape: int) -> Tensor:
        return torch.randn(shape).to(self.kernels.activation_dtype(self.dtype))

    def matrix(self, rows: int, columns: int) -> Tensor:
        return (torch.randn(rows, columns) / columns**0.5).to(self.dtype)

    def put(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.kernels.device, copy=True)

    def blank(self, *shape: int) -> Tensor:
        return self.put(self.activations(*shape).fill_(torch.nan))
