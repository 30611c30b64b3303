"""The buffer that host rows are copied to, once, and that pool actors read in place."""

import mmap
import os
import tempfile
import weakref

import torch


def _anonymous_file() -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create("dovetail-staging")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


class StagingBuffer:
    """Shared by its descriptor. It has no name, so it is gone when its last process is."""

    def __init__(self, rows: int, size: int, descriptor: int | None = None) -> None:
        self.descriptor = _anonymous_file() if descriptor is None else descriptor
        weakref.finalize(self, os.close, self.descriptor)
        if descriptor is None:
            os.ftruncate(self.descriptor, rows * size * 4)
        memory = mmap.mmap(self.descriptor, rows * size * 4)
        self.logits = torch.frombuffer(memory, dtype=torch.float32).view(rows, size)
