"""Memory for weights and pages: zeroed, committed on first touch, in huge pages where possible."""

import contextlib
import math
import mmap

import torch
from torch import Tensor

_SLAB = 256 << 20
_HUGE_PAGE = 2 << 20
_STAGGER = 317 << 12  # The golden section of a huge page, whose multiples spread evenly over one.


class Arena:
    """Allocates tensors from large mappings. A mapping is freed when its last tensor is freed."""

    def __init__(self) -> None:
        self._free = memoryview(b"")
        self._phase = 0
        """Where in a huge page the next staggered tensor is to start."""

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype, staggered: bool = False) -> Tensor:
        """`staggered` tensors that fill at one pace come to their next huge pages in turn."""
        count = math.prod(shape)
        size = -(-count * dtype.itemsize // 64) * 64
        phase = 0
        if staggered and size > _HUGE_PAGE:
            size += (_STAGGER - size) % _HUGE_PAGE
            phase = self._phase
            self._phase = (phase + _STAGGER) % _HUGE_PAGE
        if size > len(self._free):
            # Linux starts a mapping on a huge page if its length is a whole number of them.
            length = -(-max(phase + size, _SLAB) // _HUGE_PAGE) * _HUGE_PAGE
            slab = mmap.mmap(-1, length, flags=mmap.MAP_PRIVATE)
            with contextlib.suppress(AttributeError, OSError):
                slab.madvise(mmap.MADV_HUGEPAGE)
            self._free = memoryview(slab)[phase:]
        piece = self._free[:size]
        self._free = self._free[size:]
        return torch.frombuffer(piece, dtype=dtype, count=count).view(shape)


def reserve(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """A tensor of which little will ever be written, so it is committed in small pages."""
    pages = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):
        pages.madvise(mmap.MADV_NOHUGEPAGE)
    return torch.frombuffer(pages, dtype=dtype).view(shape)


class Scratch:
    """Memory that one operation after another writes and then reads."""

    def __init__(self) -> None:
        self._bytes = torch.empty(0, dtype=torch.uint8)

    def take(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if len(self._bytes) < size:
            self._bytes = torch.empty(2 * size, dtype=torch.uint8)
        return self._bytes[:size].view(dtype).view(shape)
