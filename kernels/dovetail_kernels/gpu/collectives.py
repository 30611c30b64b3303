"""NCCL's collectives, timed by the GPU's own clock, since no Python runs inside a graph."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from dovetail_kernels.distributed import TorchCollectives
from dovetail_kernels.gpu.runtime import TritonRuntime
from dovetail_kernels.interface.runtime import Collectives, Rendezvous

_TIMED_EVERY = 17
"""Timing one takes two launches. A layer has four, so each kind gets its turn."""


@triton.jit
def _add_clock_kernel(total_ptr: tl.tensor, SIGN: tl.constexpr) -> None:
    """`total += SIGN * now`, in nanoseconds."""
    tl.store(total_ptr, tl.load(total_ptr) + SIGN * tl.extra.cuda.globaltimer())


def add_clock(total: Tensor, sign: int) -> None:
    _add_clock_kernel[(1,)](total, SIGN=sign, num_warps=1)


class NcclCollectives(TorchCollectives):
    """Its seconds are an estimate, from a sample of the calls."""

    def __init__(self, rendezvous: Rendezvous, runtime: TritonRuntime) -> None:
        super().__init__(rendezvous, runtime.device)
        self._runtime = runtime
        self._calls = itertools.count()
        self._nanoseconds = torch.zeros(1, dtype=torch.int64, device=runtime.device)
        # This connects the ranks and compiles the clock. Neither can be captured.
        self.broadcast(torch.zeros_like(self._nanoseconds))
        self._nanoseconds.zero_()

    def seconds(self) -> Callable[[], float]:
        download = self._runtime.start_download([self._nanoseconds])
        return lambda: int(download()[0][0]) * _TIMED_EVERY / 1e9

    def _run(self, start: Callable[[], Any]) -> None:
        timed = next(self._calls) % _TIMED_EVERY == 0
        if timed:
            add_clock(self._nanoseconds, -1)
        start().wait()
        if timed:
            add_clock(self._nanoseconds, 1)


def triton_collectives(rendezvous: Rendezvous, runtime: TritonRuntime) -> Collectives:
    if runtime.device.type == "cuda":
        return NcclCollectives(rendezvous, runtime)
    return TorchCollectives(rendezvous, runtime.device)
