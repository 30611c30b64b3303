"""NCCL's collectives, timed by the GPU's own clock, since no Python runs inside a graph."""

import contextlib
import ipaddress
import itertools
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from dovetail_kernels.distributed import TorchCollectives
from dovetail_kernels.gpu.runtime import TritonRuntime
from dovetail_kernels.interface.runtime import Collectives, Rendezvous

_INTERFACE = "NCCL_SOCKET_IFNAME"
_TIMED_EVERY = 17
"""Timing one takes two launches. A layer has four, so each kind gets its turn."""


@triton.jit
def _add_clock_kernel(total_ptr: tl.tensor, SIGN: tl.constexpr) -> None:
    """`total += SIGN * now`, in nanoseconds."""
    tl.store(total_ptr, tl.load(total_ptr) + SIGN * tl.extra.cuda.globaltimer())


def add_clock(total: Tensor, sign: int) -> None:
    _add_clock_kernel[(1,)](total, SIGN=sign, num_warps=1)


@contextlib.contextmanager
def listening_on(host: str) -> Iterator[None]:
    """Keep NCCL on loopback if `host` is there. It reads the variable when it first connects."""
    if not ipaddress.ip_address(host).is_loopback:
        yield
        return
    before = os.environ.get(_INTERFACE)
    os.environ[_INTERFACE] = "lo"
    try:
        yield
    finally:
        del os.environ[_INTERFACE]
        os.environ.update({} if before is None else {_INTERFACE: before})


class NcclCollectives(TorchCollectives):
    """Its seconds are an estimate, from a sample of the calls."""

    def __init__(self, rendezvous: Rendezvous, runtime: TritonRuntime) -> None:
        super().__init__(rendezvous, runtime.device)
        self._runtime = runtime
        self._calls = itertools.count()
        self._nanoseconds = torch.zeros(1, dtype=torch.int64, device=runtime.device)
        # This connects the ranks and compiles the clock. Neither can be captured.
        with listening_on(rendezvous.host):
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
