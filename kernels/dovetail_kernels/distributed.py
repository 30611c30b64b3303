"""Collectives through `torch.distributed`: NCCL between GPUs, and gloo between processors."""

import itertools
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, distributed
from torch.nn import functional

from dovetail_kernels import shapes
from dovetail_kernels.interface.runtime import Bounds, Rendezvous

_TIMEOUT = timedelta(minutes=30)  # A rank may still be compiling. The step timeout finds a hang.


def _open_store(rendezvous: Rendezvous) -> Any:
    if rendezvous.file is not None:
        # The store opens this path at each use, so the descriptor is never closed.
        return distributed.FileStore(f"/proc/self/fd/{rendezvous.file}", rendezvous.size)
    assert rendezvous.store_address is not None
    return distributed.TCPStore(
        *rendezvous.store_address,
        world_size=rendezvous.size,
        is_master=rendezvous.rank == 0,
        master_listen_fd=rendezvous.store_socket,  # Its own would be on all interfaces.
    )


def _new_group(rendezvous: Rendezvous, device: torch.device) -> Any:
    """It is not torch's default group, which the program that holds an engine may be using."""
    c10d: Any = distributed
    store = _open_store(rendezvous)
    if device.type == "cuda":
        options = c10d.ProcessGroupNCCL.Options()
        options._timeout = _TIMEOUT
        return c10d.ProcessGroupNCCL(store, rendezvous.rank, rendezvous.size, options)
    options = c10d.ProcessGroupGloo._Options()
    options._timeout = _TIMEOUT
    options._devices = [c10d.ProcessGroupGloo.create_device(hostname=rendezvous.host)]
    return c10d.ProcessGroupGloo(store, rendezvous.rank, rendezvous.size, options)


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.view(-1).view(torch.uint8)


class TorchCollectives:
    """On a GPU, waiting for a collective only orders the streams, so a graph can hold it."""

    def __init__(self, rendezvous: Rendezvous, device: torch.device) -> None:
        self._rank = rendezvous.rank
        self._size = rendezvous.size
        self._group = _new_group(rendezvous, device)
        self._seconds = 0.0

    def gather(self, part: Tensor, bounds: Bounds, out: Tensor) -> None:
        shapes.gather(part, bounds, self._rank, out)
        widths = [end - start for start, end in itertools.pairwise(bounds)]
        if padding := max(widths) - part.shape[1]:
            part = functional.pad(part, (0, padding))
        parts = zip(self._all_gather(part), widths, strict=True)
        torch.cat([each[:, :width] for each, width in parts], dim=1, out=out)

    def local_ids(self, ids: Tensor, bounds: Bounds, out: Tensor) -> None:
        first, end = bounds[self._rank : self._rank + 2]
        torch.clamp(ids - first, 0, end - first - 1, out=out)

    def gather_rows(self, part: Tensor, ids: Tensor, bounds: Bounds, out: Tensor) -> None:
        shapes.gather_rows(part, ids, out)
        first, *others = self._all_gather(part)
        out.copy_(first)
        for rows, start in zip(others, bounds[1:-1], strict=True):
            torch.where(ids[:, None] >= start, rows, out, out=out)

    def broadcast(self, x: Tensor) -> None:
        self._run(lambda: self._group.broadcast([_bytes(x)]))

    def seconds(self) -> Callable[[], float]:
        return lambda: self._seconds

    def abort(self) -> None:
        self._group.abort()

    def _all_gather(self, part: Tensor) -> Tensor:
        parts = part.new_empty(self._size, *part.shape)
        self._run(lambda: self._group._allgather_base(_bytes(parts), _bytes(part.contiguous())))
        return parts

    def _run(self, start: Callable[[], Any]) -> None:
        started = time.perf_counter()
        start().wait()
        self._seconds += time.perf_counter() - started
