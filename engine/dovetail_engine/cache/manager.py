"""The KV cache manager: it gives sequences pages, finds cached prefixes, and frees old pages."""

import hashlib
import secrets
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from dovetail_engine.cache.capacity import Capacity
from dovetail_engine.cache.page_pool import PagePool


class PageHashes(list[bytes]):
    """A chained hash for each full page of a sequence: of its tokens and all before them.

    The chain starts from the salt, and from the digests of the weights and of its adapter.
    `image_keys` names the images between two positions.
    """

    def __init__(
        self,
        salt: str,
        adapter: str = "",
        weights: str = "",
        image_keys: Callable[[int, int], bytes] | None = None,
    ) -> None:
        self._image_keys = image_keys
        self.private = False
        """Whether its pages stay out of the prefix cache."""
        self._root = f"{adapter} salt {salt}".encode()
        self._weights = weights
        self._variant = b""

    def use_weights(self, weights: str) -> None:
        self._weights = weights
        self.clear()

    def make_private(self) -> None:
        """Change to a chain that no other sequence has, since no other could compute its pages."""
        self.private = True
        self.use_weights(secrets.token_hex())

    def use_variant(self, name: str) -> None:
        """Change to another chain, for pages that hold other keys for the same tokens."""
        if (variant := f"{name} ".encode()) != self._variant:
            self._variant = variant
            self.clear()

    def catch_up(self, tokens: Sequence[int], page_size: int) -> None:
        for start in range(len(self) * page_size, len(tokens) - page_size + 1, page_size):
            parent = self[-1] if self else self._start()
            page = array("i", tokens[start : start + page_size])
            images = self._image_keys(start, start + page_size) if self._image_keys else b""
            self.append(hashlib.sha256(parent + page + images).digest())

    def _start(self) -> bytes:
        return hashlib.sha256(f"{self._weights} ".encode() + self._variant + self._root).digest()


@dataclass(slots=True)
class GroupPages:
    """The pages that a sequence holds for one group of layers, from its page number `first` on."""

    first: int
    pages: list[int] = field(default_factory=list)
    reserved: int = 0
    """How many more the pool has promised it."""

    @property
    def end(self) -> int:
        return self.first + len(self.pages)


@dataclass(slots=True)
class PageTable:
    """A running sequence's pages. The worker keeps a copy, in the row `slot` of its tables."""

    slot: int
    groups: list[GroupPages]
    covered: int
    """Every group has reserved the pages that it needs for this many tokens."""
    allocated: int = 0
    """The pages of this many tokens have been chosen."""
    is_new: bool = True
    """Whether the workers have yet to hear that the slot has changed hands."""
    updates: list[int] = field(default_factory=list)
    """The entries that the workers lack, in the form of `SchedulerOutput.page_updates`."""


class KVCacheManager:
    """Each group's cache spec decides which of a sequence's pages are needed, and nothing else."""

    def __init__(self, capacity: Capacity) -> None:
        self.pool = PagePool(capacity.pages)
        self._capacity = capacity
        self._specs = capacity.groups
        length = capacity.max_model_len
        self._limits = [capacity.group_pages(spec, length) for spec in self._specs]
        self.frees_pages = any(spec.first_needed(length) for spec in self._specs)

    def cached_prefix(
        self, hashes: Sequence[bytes], can_end: Callable[[bytes], bool] | None = None
    ) -> int:
        """The most pages of these that can be skipped, since all that is read after them is cached.

        Full attention needs every page of a prefix, and a sliding window only the last few.
        `can_end` is a further test of the last page's hash.
        """
        longest = 0
        last_miss = [-1] * len(self._specs)
        at_the_end = self._first_pages(len(hashes) * self._capacity.page_size)
        for index, digest in enumerate(hashes):
            for number, first in enumerate(at_the_end):
                if self.pool.find((number, digest)) is None:
                    if index >= first:  # Every longer prefix needs this page too.
                        return longest
                    last_miss[number] = index
            needed = self._first_pages((index + 1) * self._capacity.page_size)
            cached = all(miss < first for miss, first in zip(last_miss, needed, strict=True))
            if cached and (can_end is None or can_end(digest)):
                longest = index + 1
        return longest

    def admit(self, slot: int, prefix: Sequence[bytes], tokens: int) -> PageTable | None:
        """A table that starts with a cached prefix's pages, if there is room for `tokens` in it."""
        table, shared = self._table_for(slot, prefix)
        if self.missing(table, tokens) > self.pool.free_beside(shared):
            return None
        self.pool.hold(shared)
        for number, group in enumerate(table.groups):
            self._note(table, number, group.first)
        return table

    def would_admit(self, prefix: Sequence[bytes], tokens: int, freed: list[PageTable]) -> bool:
        """Whether `admit` would succeed once these tables were freed."""
        table, shared = self._table_for(0, prefix)
        groups = [group for each in freed for group in each.groups]
        kept = set(shared)
        pages = (page for group in groups for page in group.pages if page not in kept)
        gained = self.pool.count_freed(pages) + sum(group.reserved for group in groups)
        return self.missing(table, tokens) <= self.pool.free_beside(shared) + gained

    def missing(self, table: PageTable, tokens: int) -> int:
        """How many pages `reserve` would take from the pool."""
        return sum(self._shortfalls(table, tokens))

    def reserve(self, table: PageTable, tokens: int) -> None:
        """Reserve pages for `tokens`. A sliding group gets only those that one step can reach."""
        for group, count in zip(table.groups, self._shortfalls(table, tokens), strict=True):
            group.reserved += count
            self.pool.reserved += count
        pages = min(group.end + group.reserved for group in table.groups)
        table.covered = pages * self._capacity.page_size

    def allocate(self, table: PageTable, tokens: int) -> None:
        """Choose the reserved pages that a step is about to write, up to `tokens`.

        Choosing late keeps cached pages for longer, and has a CPU commit the cache's memory in
        order. A page far ahead would fault in a huge page for every layer, all in one step.
        """
        wanted = self._capacity.pages_for(tokens)
        for number, group in enumerate(table.groups):
            if (count := wanted - group.end) > 0:
                group.reserved -= count
                group.pages += self.pool.allocate(count)
                self._note(table, number, wanted - count)
        table.allocated = wanted * self._capacity.page_size

    def publish(self, table: PageTable, hashes: Sequence[bytes], pages: range) -> None:
        """Enter pages that have just been filled in the prefix cache."""
        for number, group in enumerate(table.groups):
            for index in pages:
                self.pool.publish(group.pages[index - group.first], (number, hashes[index]))

    def free_unneeded(self, table: PageTable, computed: int) -> None:
        """Free the pages that lie behind a window. No step in flight may be reading them."""
        for group, first in zip(table.groups, self._first_pages(computed), strict=True):
            if first > group.first:
                self.pool.release(group.pages[: first - group.first])
                group.pages = group.pages[first - group.first :]
                group.first = first

    def free(self, table: PageTable) -> None:
        self.pool.reserved -= sum(group.reserved for group in table.groups)
        # In order of position, so that all groups keep the same prefix for the longest.
        places = [pair for group in table.groups for pair in enumerate(group.pages, group.first)]
        self.pool.release([page for _, page in sorted(places)])

    def _table_for(self, slot: int, prefix: Sequence[bytes]) -> tuple[PageTable, list[int]]:
        """A table of a cached prefix's pages, and those pages, which are not yet held."""
        cached = len(prefix) * self._capacity.page_size
        table = PageTable(slot, [GroupPages(first) for first in self._first_pages(cached)], cached)
        for number, group in enumerate(table.groups):
            hits = (self.pool.find((number, digest)) for digest in prefix[group.first :])
            group.pages = [page for page in hits if page is not None]
        return table, [page for group in table.groups for page in group.pages]

    def _first_pages(self, position: int) -> list[int]:
        return [spec.first_needed(position) // self._capacity.page_size for spec in self._specs]

    def _shortfalls(self, table: PageTable, tokens: int) -> list[int]:
        wanted = self._capacity.pages_for(tokens)
        return [
            max(min(wanted, group.first + limit) - group.end - group.reserved, 0)
            for group, limit in zip(table.groups, self._limits, strict=True)
        ]

    def _note(self, table: PageTable, number: int, start: int) -> None:
        """Add a group's pages from `start` on to the entries that the workers lack."""
        group = table.groups[number]
        for index in range(start, group.end):
            table.updates += number, table.slot, index, group.pages[index - group.first]
