"""Finds how much of a waiting sequence is in the prefix cache, or is about to be."""

from typing import NamedTuple

from dovetail_engine.cache.manager import KVCacheManager
from dovetail_engine.cache.states import StateManager
from dovetail_engine.core.sequence import Sequence


class CachedPrefix(NamedTuple):
    hashes: list[bytes]
    """Those of the pages that can be skipped."""
    paged: int
    """How many pages are cached, which is more if a recurrent state for them is not."""


class PrefixFinder:
    def __init__(
        self,
        cache: KVCacheManager,
        states: StateManager | None,
        running: list[Sequence],
        page_size: int,
        enabled: bool,
    ) -> None:
        """`running` is the scheduler's own list."""
        self._cache = cache
        self._states = states
        self._running = running
        self._page_size = page_size
        self._enabled = enabled

    def find(self, sequence: Sequence) -> CachedPrefix | None:
        """What is cached of a sequence, or None if more is about to be."""
        # The last token is always computed, for its logits, and scoring needs every row.
        if not self._enabled or sequence.answer.prompt_scores is not None:
            return CachedPrefix([], 0)
        hashes = self.hashes(sequence)[: (len(sequence.tokens) - 1) // self._page_size]
        hits = self._cache.cached_prefix(hashes)
        if hits < len(hashes) and self._is_coming(sequence, hits, hashes[hits]):
            return None
        usable = (
            self._cache.cached_prefix(hashes, self._states.has_snapshot) if self._states else hits
        )
        if usable < hits and self._snapshot_is_coming(sequence, hits, hashes[hits - 1]):
            return None
        return CachedPrefix(hashes[:usable], hits)

    def hashes(self, sequence: Sequence) -> list[bytes]:
        sequence.page_hashes.catch_up(sequence.tokens, self._page_size)
        return sequence.page_hashes

    def _is_coming(self, sequence: Sequence, index: int, digest: bytes) -> bool:
        """Whether a running sequence is about to fill this page. So `n` choices share a prompt."""
        end = (index + 1) * self._page_size
        return any(
            other.progress.computed < end and other.page_hashes[index : index + 1] == [digest]
            for other in self._running
            if other.priority <= sequence.priority
        )

    def _snapshot_is_coming(self, sequence: Sequence, pages: int, digest: bytes) -> bool:
        end = pages * self._page_size
        return any(
            other.progress.computed <= end and self.hashes(other)[pages - 1] == digest
            for other in self._running
            if other.priority <= sequence.priority
            if (states := other.allocation.states) and end in states.lasting
        )
