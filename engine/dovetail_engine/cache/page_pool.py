"""A pool of KV pages or of recurrent states: reference counts, and the prefix cache's index."""

from collections import Counter, OrderedDict
from collections.abc import Hashable, Iterable, Sequence


class PagePool:
    """A page that no sequence holds is blank, or waits in the prefix cache until room is needed."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._references = [0] * size
        # The page freed last is reused first, since its memory is already committed.
        self._blank = list(reversed(range(size)))
        self._evictable: OrderedDict[int, None] = OrderedDict()  # Least recently used first.
        self._page_of: dict[Hashable, int] = {}
        self._key_of: dict[int, Hashable] = {}
        self.reserved = 0
        """How many pages are promised to running sequences, and not yet allocated."""

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._evictable) - self.reserved

    @property
    def usage(self) -> float:
        return 1 - self.free / self._size

    def find(self, key: Hashable) -> int | None:
        return self._page_of.get(key)

    def free_beside(self, pages: Iterable[int]) -> int:
        """How many pages would be free once these cached ones were held."""
        return self.free - sum(page in self._evictable for page in pages)

    def count_freed(self, pages: Iterable[int]) -> int:
        """How many pages would come free if these references to them were released."""
        return sum(self._references[page] == count for page, count in Counter(pages).items())

    def hold(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._references[page] += 1
            self._evictable.pop(page, None)

    def allocate(self, count: int) -> list[int]:
        """Take pages that were reserved."""
        self.reserved -= count
        pages = [self._blank.pop() if self._blank else self._evict() for _ in range(count)]
        self.hold(pages)
        return pages

    def publish(self, page: int, key: Hashable) -> None:
        """Offer a full page, which is never written again, to later sequences."""
        if self._page_of.setdefault(key, page) == page:
            self._key_of[page] = key

    def forget(self, key: Hashable) -> None:
        """Take a page out of the prefix cache, if it is there."""
        if (page := self._page_of.pop(key, None)) is not None:
            del self._key_of[page]
            if page in self._evictable:
                del self._evictable[page]
                self._blank.append(page)

    def forget_all(self) -> None:
        for key in [*self._page_of]:
            self.forget(key)

    def release(self, pages: Sequence[int]) -> None:
        # Going backwards evicts a sequence's end before the start that it depends on.
        for page in reversed(pages):
            self._references[page] -= 1
            if self._references[page] == 0 and page in self._key_of:
                self._evictable[page] = None
            elif self._references[page] == 0:
                self._blank.append(page)

    def _evict(self) -> int:
        page, _ = self._evictable.popitem(last=False)
        del self._page_of[self._key_of.pop(page)]
        return page
