"""A GPU as a device: pinned transfers, events and CUDA graphs."""

import contextlib
import itertools
import logging
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dovetail_kernels import shapes

log = logging.getLogger(__name__)

_ALIGNMENT = 16  # Triton compiles a kernel anew for a pointer that is aligned to less.


class TritonRuntime:
    """Activations have the weights' dtype. A CPU needs the interpreter."""

    pads_steps = True
    uploads_in_place = False

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._on_gpu = device.type == "cuda"
        self._graphs: weakref.WeakSet[torch.cuda.CUDAGraph] = weakref.WeakSet()
        self._side_stream = torch.cuda.Stream(device) if self._on_gpu else None
        self.multiprocessors = 1
        if self._on_gpu:
            self.multiprocessors = torch.cuda.get_device_properties(device).multi_processor_count

    def activation_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return dtype

    def upload(self, arrays: Sequence[np.ndarray]) -> list[Tensor]:
        sizes = [-(-array.nbytes // _ALIGNMENT) * _ALIGNMENT for array in arrays]
        *starts, total = itertools.accumulate(sizes, initial=0)
        # torch reuses a pinned block only once the copy that reads it has finished.
        staged = torch.empty(total, dtype=torch.uint8, pin_memory=self._on_gpu)
        for array, start in zip(arrays, starts, strict=True):
            staged.numpy()[start : start + array.nbytes] = array.ravel().view(np.uint8)
        moved = staged.to(self.device, non_blocking=True)
        return [
            moved[start : start + a.nbytes].view(getattr(torch, a.dtype.name)).view(a.shape)
            for a, start in zip(arrays, starts, strict=True)
        ]

    def upload_into(self, array: np.ndarray, buffer: Tensor) -> None:
        staged = torch.empty(len(array), dtype=buffer.dtype, pin_memory=self._on_gpu)
        staged.numpy()[:] = array
        buffer[: len(array)].copy_(staged, non_blocking=True)

    def download(self, tensors: Sequence[Tensor]) -> list[np.ndarray]:
        return self.start_download(tensors)()

    def start_download(self, tensors: Sequence[Tensor]) -> Callable[[], list[np.ndarray]]:
        pieces = [tensor.flatten().view(torch.uint8) for tensor in tensors]
        joined = torch.cat(pieces) if len(pieces) > 1 else pieces[0]
        staged = torch.empty(len(joined), dtype=torch.uint8, pin_memory=self._on_gpu)
        staged.copy_(joined, non_blocking=True)
        copied = self.mark()

        def finish() -> list[np.ndarray]:
            if self._on_gpu:
                copied.synchronize()
            ends = np.cumsum([tensor.nbytes for tensor in tensors])
            parts = np.split(staged.numpy(), ends[:-1])
            return [
                part.view(str(tensor.dtype).removeprefix("torch.")).reshape(tensor.shape)
                for part, tensor in zip(parts, tensors, strict=True)
            ]

        return finish

    def pin(self, host: Tensor) -> None:
        if self._on_gpu:
            runtime = torch.cuda.cudart()
            if int(runtime.cudaHostRegister(host.data_ptr(), host.nbytes, 0)) == 0:
                weakref.finalize(host, runtime.cudaHostUnregister, host.data_ptr()).atexit = False
                return
            # CUDA reports the failure again at the next launch, so a dummy launch clears it.
            with contextlib.suppress(RuntimeError):
                torch.ones(1, device=self.device)
            log.warning("The staging buffer could not be pinned, so copies to it will be slower.")

    def copy_to_host(self, rows: Tensor, host: Tensor) -> None:
        shapes.expect("The host's buffer", host, *rows.shape)
        host.copy_(rows, non_blocking=True)

    def copy_rows(self, matrix: Tensor, rows: np.ndarray) -> Tensor:
        (indices,) = self.upload([rows])
        return shapes.with_padding(matrix).index_select(0, indices)[:, : matrix.shape[1]]

    def mark(self) -> Any:
        if not self._on_gpu:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def seconds(self, start: Any, end: Any) -> float:
        if not self._on_gpu:
            return end - start
        end.synchronize()
        return start.elapsed_time(end) / 1000

    def capture(self, operations: Callable[[], object]) -> Callable[[], object]:
        side = self._side_stream
        if side is None:
            return operations
        # A warm-up run compiles the kernels and initialises cuBLAS. Neither can be captured.
        side.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(side):
                operations()
        finally:
            torch.cuda.current_stream().wait_stream(side)
        # Graphs never run at once and leave nothing in their scratch memory, so they share it.
        graph = torch.cuda.CUDAGraph()
        sibling = next(iter(self._graphs), None)
        pool = sibling.pool() if sibling else None
        # If ending the capture fails, torch leaves `side` current. The outer context undoes that.
        with (
            torch.cuda.stream(torch.cuda.current_stream()),
            torch.cuda.graph(graph, pool, side, capture_error_mode="thread_local"),
        ):
            operations()
        self._graphs.add(graph)
        return graph.replay

    def start(self, replay: Callable[[], object]) -> None:
        replay()
