"""The KV pages that no sequence holds."""


class PagePool:
    """The page freed last is reused first, so memory is committed only up to the peak load."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._free = list(reversed(range(size)))

    @property
    def free(self) -> int:
        return len(self._free)

    @property
    def usage(self) -> float:
        return 1 - self.free / self._size

    def take(self, count: int) -> list[int]:
        return [self._free.pop() for _ in range(count)]

    def give_back(self, pages: list[int]) -> None:
        self._free += reversed(pages)
