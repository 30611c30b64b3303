"""Bounds the memory that requests' images take in an ingress."""

import contextlib
from collections.abc import Iterator

from dovetail_serve.ingress.errors import ApiError

MAX_HELD_BYTES = 1 << 30
SMALL_BYTES = 4 << 20
"""A request with no more than this is not counted, so that large ones cannot shut it out."""


class ImageMemory:
    """Images are held until their answer ends, since a failover sends them again."""

    def __init__(self) -> None:
        self.held_bytes = 0

    @contextlib.contextmanager
    def reservation(self) -> Iterator["Reservation"]:
        reservation = Reservation(self)
        try:
            yield reservation
        finally:
            self.held_bytes -= reservation.size


class Reservation:
    """One request's share. Only the event loop may use it."""

    def __init__(self, memory: ImageMemory) -> None:
        self._memory = memory
        self.size = 0

    def grow_to(self, size: int) -> None:
        if size <= max(self.size, SMALL_BYTES):
            return
        if self._memory.held_bytes + size - self.size > MAX_HELD_BYTES:
            message = "The server holds as many large images as it has room for. Try again."
            raise ApiError(429, message, code="queue_full")
        self._memory.held_bytes += size - self.size
        self.size = size
