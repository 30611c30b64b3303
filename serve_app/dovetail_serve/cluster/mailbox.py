"""A queue on an event loop, whose reader takes everything that is ready at once."""

import asyncio
import contextlib
from typing import Generic, TypeVar

T = TypeVar("T")


class Mailbox(Generic[T]):
    def __init__(self) -> None:
        self._items: list[T] = []
        self._failure: Exception | None = None
        self._ready, self._urgent = asyncio.Event(), asyncio.Event()

    def __len__(self) -> int:
        return len(self._items)

    def post(self, *items: T, urgent: bool = False) -> None:
        self._items += items
        self._ready.set()
        if urgent:
            self._urgent.set()

    def fail(self, failure: Exception) -> None:
        """Make `collect` raise, once it has given out what was posted."""
        self._failure = failure
        self.post(urgent=True)

    async def wait_for_urgent(self, seconds: float) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._urgent.wait()

    async def collect(self, timeout_s: float | None = None) -> list[T]:
        """Wait for items and take them all. The list is empty only if the time runs out."""
        while not self._items:
            if self._failure:
                raise self._failure
            self._ready.clear()
            try:
                async with asyncio.timeout(timeout_s):
                    await self._ready.wait()
            except TimeoutError:
                break
        items, self._items = self._items, []
        self._urgent.clear()
        return items
