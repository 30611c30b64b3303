"""Collectives on a CPU: in shared memory on one machine, and through gloo between machines."""

from collections.abc import Callable

import torch
from torch import Tensor

from dovetail_kernels import shapes
from dovetail_kernels.cpu.runtime import gather
from dovetail_kernels.cpu.runtime.backend import CpuRuntime
from dovetail_kernels.cpu.runtime.gather import Contribution, SharedBuffers
from dovetail_kernels.distributed import TorchCollectives
from dovetail_kernels.interface.runtime import Bounds, Collectives, Rendezvous


class SharedMemoryCollectives:
    """Each is a launch like any other, so a step stays one program."""

    def __init__(self, rendezvous: Rendezvous, runtime: CpuRuntime) -> None:
        assert rendezvous.file is not None
        self._rank = rendezvous.rank
        self._runtime = runtime
        self._shared = SharedBuffers(rendezvous.file, rendezvous.size)
        self._words = self._shared.words.numpy()

    def gather(self, part: Tensor, bounds: Bounds, out: Tensor) -> None:
        shapes.gather(part, bounds, self._rank, out)
        self._run(Contribution(part.view(torch.uint8), bounds[self._rank] * out.itemsize), out)

    def local_ids(self, ids: Tensor, bounds: Bounds, out: Tensor) -> None:
        shapes.expect("The local ids", out, len(ids))
        self._runtime.run(gather.local_ids(ids, self._own(bounds), out))

    def gather_rows(self, part: Tensor, ids: Tensor, bounds: Bounds, out: Tensor) -> None:
        shapes.gather_rows(part, ids, out)
        self._run(Contribution(part.view(torch.uint8), ids=ids, own_ids=self._own(bounds)), out)

    def broadcast(self, x: Tensor) -> None:
        part = x.view(torch.uint8)
        self._run(Contribution(part[:, :0] if self._rank else part), x)

    def seconds(self) -> Callable[[], float]:
        return lambda: int(self._words[gather.MICROSECONDS]) / 1e6

    def abort(self) -> None:
        self._words[gather.ABORTED] = 1

    def _own(self, bounds: Bounds) -> range:
        return range(bounds[self._rank], bounds[self._rank + 1])

    def _run(self, own: Contribution, out: Tensor) -> None:
        runtime = self._runtime
        runtime.run(*gather.gather(self._shared, own, out.view(torch.uint8), runtime.threads))


class GlooCollectives:
    """Each is a call to torch, between two programs."""

    def __init__(self, rendezvous: Rendezvous, runtime: CpuRuntime) -> None:
        self._call = runtime.call
        self._gloo = TorchCollectives(rendezvous, runtime.device)

    def gather(self, part: Tensor, bounds: Bounds, out: Tensor) -> None:
        self._call(lambda: self._gloo.gather(part, bounds, out))

    def local_ids(self, ids: Tensor, bounds: Bounds, out: Tensor) -> None:
        self._call(lambda: self._gloo.local_ids(ids, bounds, out))

    def gather_rows(self, part: Tensor, ids: Tensor, bounds: Bounds, out: Tensor) -> None:
        self._call(lambda: self._gloo.gather_rows(part, ids, bounds, out))

    def broadcast(self, x: Tensor) -> None:
        self._call(lambda: self._gloo.broadcast(x))

    def seconds(self) -> Callable[[], float]:
        return self._gloo.seconds()

    def abort(self) -> None:
        self._gloo.abort()


def cpu_collectives(rendezvous: Rendezvous, runtime: CpuRuntime) -> Collectives:
    if rendezvous.shares_memory:
        return SharedMemoryCollectives(rendezvous, runtime)
    return GlooCollectives(rendezvous, runtime)
