"""The device itself: transfers, time marks, captures, and gathering from other ranks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor


class ForwardBatch(Protocol):
    """The rows of one forward pass, for an operation that needs room for partial results."""

    positions: Tensor
    """int32 `[rows]`. A row of padding has -1."""
    adapters: Tensor | None
    """int32 `[rows]`: each row's adapter slot, or -1."""

    def buffer(self, name: str, width: int, dtype: torch.dtype | None = None) -> Tensor:
        """`[rows, width]`, at an address that never changes. By default it holds activations."""


class Runtime(Protocol):
    device: torch.device
    pads_steps: bool
    """Whether steps are padded to a few row counts, because each capture is costly."""
    uploads_in_place: bool
    """Whether `upload` gives views of its arrays, so that a replay sees what they hold by then."""

    def activation_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """The type of activations, for weights of `dtype`."""

    def upload(self, arrays: Sequence[np.ndarray]) -> list[Tensor]:
        """Copy contiguous arrays to the device in one transfer, without waiting for the device."""

    def upload_into(self, array: np.ndarray, buffer: Tensor) -> None:
        """`upload` a flat array to the start of a buffer of its type, which a capture may read."""

    def download(self, tensors: Sequence[Tensor]) -> list[np.ndarray]:
        """Copy small tensors to the host in one transfer."""

    def start_download(self, tensors: Sequence[Tensor]) -> Callable[[], list[np.ndarray]]:
        """Queue a `download`. The function returned waits for it, and for no later work."""

    def pin(self, host: Tensor) -> None:
        """Pin a host tensor's memory for as long as it lives, which speeds up copies to it."""

    def copy_to_host(self, rows: Tensor, host: Tensor) -> None:
        """Queue a copy of rows into a host tensor. Wait for a later `mark` before reading it."""

    def copy_rows(self, matrix: Tensor, rows: np.ndarray) -> Tensor:
        """A copy of the rows at these int64 places, with the row stride of `matrix`."""

    def mark(self) -> Any:
        """Record the moment at which the device finishes the work queued so far."""

    def seconds(self, start: Any, end: Any) -> float:
        """Wait for the `end` mark, and return the seconds between the two marks."""

    def capture(self, operations: Callable[[], object]) -> Callable[[], object]:
        """Record the decoder's operations that a function calls, to replay on the same tensors.

        Capturing may also run the function. A back end that cannot record returns the function.
        """

    def start(self, replay: Callable[[], object]) -> None:
        """Call what `capture` gave, and return without waiting for it if the device can.

        Kernels and transfers follow it in order. Nothing else may touch its tensors before one of
        those, or before a wait for a later `mark`.
        """


Bounds = tuple[int, ...]
"""Rank `r` has the places from `bounds[r]` up to `bounds[r + 1]`."""


@dataclass(frozen=True, kw_only=True)
class Rendezvous:
    """How one rank's back end finds those of the others. It takes over the descriptors."""

    rank: int
    size: int
    host: str
    """The address at which the others reach this rank. Nothing listens on any other."""
    shares_memory: bool
    """Whether all ranks are on one machine."""
    file: int | None = None
    """The descriptor of an empty file that all ranks have open, if they can."""
    store_address: tuple[str, int] | None = None
    """Without that file: where the first rank keeps the store of `torch.distributed`."""
    store_socket: int | None = None
    """On the first rank: the descriptor of a socket that is bound to that address."""


class Collectives(Protocol):
    """Copies between the ranks of a tensor-parallel group. None does any arithmetic on values.

    Every rank makes the same calls in the same order, and each can be captured. Tensors have two
    dimensions, and may be some of the columns of wider ones.
    """

    def gather(self, part: Tensor, bounds: Bounds, out: Tensor) -> None:
        """An all-gather: each rank's `part` becomes its columns of `out`."""

    def local_ids(self, ids: Tensor, bounds: Bounds, out: Tensor) -> None:
        """The place of each int32 id among this rank's own. Another rank's gets the nearest."""

    def gather_rows(self, part: Tensor, ids: Tensor, bounds: Bounds, out: Tensor) -> None:
        """Each row of `out` becomes that row of `part` on the rank that has the row's id."""

    def broadcast(self, x: Tensor) -> None:
        """Replace a contiguous tensor with the first rank's."""

    def seconds(self) -> Callable[[], float]:
        """Queue a reading of the time that all calls so far have taken, with their waits."""

    def abort(self) -> None:
        """Stop waiting for the others. Any thread may call this, and no later result is valid."""
