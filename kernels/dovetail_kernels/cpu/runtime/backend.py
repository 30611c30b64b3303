"""The CPU as a device: launches run at once on a thread pool, or are recorded as a program."""

import functools
import time
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from dovetail_kernels import shapes
from dovetail_kernels.cpu.runtime.memory import Arena, Scratch
from dovetail_kernels.cpu.runtime.thread_pool import Launch, Program, ThreadPool


class CpuRuntime:
    """Weights and KV pages keep their dtype. Activations and sums are fp32.

    NumPy makes the copies, since torch's threads would go on spinning on the kernels' cores.
    """

    device = torch.device("cpu")
    pads_steps = False
    uploads_in_place = True

    def __init__(self, threads: int) -> None:
        self._pool = ThreadPool(threads)
        self._captured: list[Launch] | None = None
        self.threads = self._pool.threads
        self.arena = Arena()
        self.scratch = Scratch()

    def run(self, *launches: Launch) -> None:
        if self._captured is None:
            self._pool.run(Program(launches))
        else:
            self._captured += launches

    def capture(self, operations: Callable[[], object]) -> Callable[[], object]:
        self._captured = []
        try:
            operations()
            return functools.partial(
                self._pool.run, Program(self._captured).keep_alive(self._captured)
            )
        finally:
            self._captured = None

    def activation_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return torch.float32

    def upload(self, arrays: Sequence[np.ndarray]) -> list[Tensor]:
        return [torch.from_numpy(array) for array in arrays]

    def download(self, tensors: Sequence[Tensor]) -> list[np.ndarray]:
        return [tensor.numpy() for tensor in tensors]

    def start_download(self, tensors: Sequence[Tensor]) -> Callable[[], list[np.ndarray]]:
        return functools.partial(self.download, tensors)

    def pin(self, host: Tensor) -> None:
        pass

    def copy_to_host(self, rows: Tensor, host: Tensor) -> None:
        shapes.expect("The host's buffer", host, *rows.shape)
        np.copyto(host.numpy(), rows.numpy())

    def copy_rows(self, matrix: Tensor, rows: np.ndarray) -> Tensor:
        copied = shapes.with_padding(matrix).numpy().take(rows, 0)
        return torch.from_numpy(copied)[:, : matrix.shape[1]]

    def mark(self) -> float:
        return time.perf_counter()

    def seconds(self, start: float, end: float) -> float:
        return end - start
