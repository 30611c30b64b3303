"""The CPU as a device: launches run on a thread pool at once, or are recorded as a program."""

import functools
import time
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from dovetail_kernels import shapes
from dovetail_kernels.cpu.runtime.memory import Arena, Scratch
from dovetail_kernels.cpu.runtime.program import Launch, Program
from dovetail_kernels.cpu.runtime.thread_pool import Started, ThreadPool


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
        self._before_last_call: list[Callable[[], object]] = []
        """While capturing: what a replay does before the launches in `_captured`."""
        self._waits_for_replays = True
        self.threads = self._pool.threads
        self.arena = Arena()
        self.scratch = Scratch()

    def run(self, *launches: Launch) -> None:
        if self._captured is None:
            self._pool.run(Program(launches))
        else:
            self._captured += launches

    def call(self, function: Callable[[], object]) -> None:
        """Run Python in its turn among the launches. A capture is cut in two there."""
        if self._captured is None:
            self._pool.wait()
            function()
        else:
            program = Program(self._captured).keep_alive(self._captured)
            self._before_last_call += [functools.partial(self._pool.run, program), function]
            self._captured = []

    def capture(self, operations: Callable[[], object]) -> Callable[[], object]:
        self._captured = []
        try:
            operations()
            program = Program(self._captured).keep_alive(self._captured)
            return functools.partial(self._replay, self._before_last_call, program)
        finally:
            self._captured = None
            self._before_last_call = []

    def start(self, replay: Callable[[], object]) -> None:
        """The workers begin, and the calling thread joins them when it next needs the device."""
        self._waits_for_replays = self.threads == 1
        try:
            replay()
        finally:
            self._waits_for_replays = True

    def _replay(self, before: list[Callable[[], object]], program: Program) -> None:
        for part in before:
            part()
        self._pool.run(program, self._waits_for_replays)

    def activation_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return torch.float32

    def upload(self, arrays: Sequence[np.ndarray]) -> list[Tensor]:
        self._pool.wait()
        return [torch.from_numpy(array) for array in arrays]

    def upload_into(self, array: np.ndarray, buffer: Tensor) -> None:
        self._pool.wait()
        buffer.numpy()[: len(array)] = array

    def download(self, tensors: Sequence[Tensor]) -> list[np.ndarray]:
        self._pool.wait()
        return [tensor.numpy() for tensor in tensors]

    def start_download(self, tensors: Sequence[Tensor]) -> Callable[[], list[np.ndarray]]:
        arrays = self.download(tensors)
        return lambda: arrays

    def pin(self, host: Tensor) -> None:
        pass

    def copy_to_host(self, rows: Tensor, host: Tensor) -> None:
        self._pool.wait()
        shapes.expect("The host's buffer", host, *rows.shape)
        np.copyto(host.numpy(), rows.numpy())

    def copy_rows(self, matrix: Tensor, rows: np.ndarray) -> Tensor:
        self._pool.wait()
        copied = shapes.with_padding(matrix).numpy().take(rows, 0)
        return torch.from_numpy(copied)[:, : matrix.shape[1]]

    def mark(self) -> float | Started:
        return self._pool.started or time.monotonic()

    def seconds(self, start: float | Started, end: float | Started) -> float:
        if end is self._pool.started:
            self._pool.wait()
        first, last = (each if isinstance(each, float) else each.ended_at for each in (start, end))
        return max(last - first, 0.0)
