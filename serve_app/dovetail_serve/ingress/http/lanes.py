"""The threads that work on bodies. A small body never waits behind a large one."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from dovetail_serve.ingress.errors import ApiError
from dovetail_serve.ingress.http.image_memory import MAX_HELD_BYTES, ImageMemory
from dovetail_serve.ingress.limits import MAX_BODY_BYTES

MAX_WAITING_BYTES = 256 << 20

_THREADS_BY_SIZE = {32 << 10: 4, 1 << 20: 4, MAX_BODY_BYTES: 1}
"""The largest bodies go one at a time, which bounds the memory that their objects take."""

_FETCHING_THREADS = 16

T = TypeVar("T")


class Lane:
    def __init__(self, threads: int, max_waiting_bytes: int = MAX_WAITING_BYTES) -> None:
        self._max_waiting_bytes = max_waiting_bytes
        self._threads = ThreadPoolExecutor(threads, "body")
        self._waiting_bytes = 0

    async def run(self, work: Callable[[bytes], T], body: bytes) -> T:
        if self._waiting_bytes + len(body) > self._max_waiting_bytes:
            message = "Too many bodies of this size are waiting to be read. Try again."
            raise ApiError(429, message, code="queue_full")
        self._waiting_bytes += len(body)
        body_holder = [body]
        try:
            loop = asyncio.get_running_loop()
            return await loop.run_in_executor(self._threads, lambda: work(body_holder[0]))
        finally:
            self._waiting_bytes -= len(body)
            body_holder.clear()  # If the client has left, its job stays queued without the body.


class Lanes:
    def __init__(self) -> None:
        self._lanes = {size: Lane(threads) for size, threads in _THREADS_BY_SIZE.items()}
        self.largest = Lane(1, MAX_HELD_BYTES)
        """For the bodies that are over the usual limit, because they hold images."""
        self.fetching = Lane(_FETCHING_THREADS)
        """For those whose images come from other hosts, which may be slow."""
        self.image_memory = ImageMemory()

    async def run(self, work: Callable[[bytes], T], body: bytes) -> T:
        fitting = (lane for size, lane in self._lanes.items() if len(body) <= size)
        return await next(fitting, self.largest).run(work, body)
