"""Who holds each KV page, and which full pages can be found again by their tokens."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Iterable, Sequence


def extend_hashes(hashes: list[bytes], tokens: Sequence[int], page_size: int, salt: str) -> None:
    """Add the hashes of newly full pages. Each covers its page, all before it, and the salt."""
    for start in range(len(hashes) * page_size, len(tokens) - page_size + 1, page_size):
        parent = hashes[-1] if hashes else hashlib.sha256(b"salt " + salt.encode()).digest()
        hashes.append(
            hashlib.sha256(parent + array("i", tokens[start : start + page_size])).digest()
        )


class PagePool:
    """A page that no one holds is blank, or else idle in the prefix cache until room is needed."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._holders = [0] * size
        self._blank = list(reversed(range(size)))  # The last freed goes first: it is committed.
        self._idle: OrderedDict[int, None] = OrderedDict()  # Least recently used first.
        self._page_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._idle)

    @property
    def usage(self) -> float:
        return 1 - self.free / self._size

    def find(self, hashes: Iterable[bytes]) -> list[int]:
        """The pages of the longest cached prefix."""
        pages = []
        for digest in hashes:
            if digest not in self._page_of:
                break
            pages.append(self._page_of[digest])
        return pages

    def free_beside(self, pages: Iterable[int]) -> int:
        """How many would be free once these cached pages were held."""
        return self.free - sum(page in self._idle for page in pages)

    def hold(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._holders[page] += 1
            self._idle.pop(page, None)

    def take(self, count: int) -> list[int]:
        pages = [self._blank.pop() if self._blank else self._evict() for _ in range(count)]
        self.hold(pages)
        return pages

    def publish(self, page: int, digest: bytes) -> None:
        """Offer a full page, which is never written again, to later sequences."""
        if self._page_of.setdefault(digest, page) == page:
            self._hash_of[page] = digest

    def give_back(self, pages: Sequence[int]) -> None:
        # Backwards, so that a sequence's end is evicted before the start that it depends on.
        for page in reversed(pages):
            self._holders[page] -= 1
            if self._holders[page] == 0 and page in self._hash_of:
                self._idle[page] = None
            elif self._holders[page] == 0:
                self._blank.append(page)

    def _evict(self) -> int:
        page, _ = self._idle.popitem(last=False)
        del self._page_of[self._hash_of.pop(page)]
        return page
