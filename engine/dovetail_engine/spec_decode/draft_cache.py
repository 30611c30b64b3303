"""Where a drafting model keeps its keys and values, and the steps that it runs on them."""

from dataclasses import dataclass, field
from typing import Protocol

from dovetail_engine.cache.allocation import Allocation
from dovetail_engine.cache.capacity import Capacity
from dovetail_engine.cache.manager import KVCacheManager, PageHashes, PageTable
from dovetail_engine.cache.states import SequenceStates, StateManager
from dovetail_engine.protocol.cells import PREVIOUS, TokenCells
from dovetail_engine.protocol.sampling import SamplingMetadata
from dovetail_engine.protocol.step import SchedulerOutput, last_token_of


class Running(Protocol):
    """What drafting needs of a running sequence."""

    tokens: list[int]
    allocation: Allocation
    page_hashes: PageHashes

    @property
    def generated(self) -> int: ...

    @property
    def awaited(self) -> int: ...

    @property
    def planned_length(self) -> int: ...

    @property
    def behind(self) -> int: ...

    def metadata(self, position: int) -> SamplingMetadata: ...


class DraftCache(Protocol):
    def schedule(
        self, sequence: Running, draft: list[int], step: SchedulerOutput, room: int
    ) -> bool:
        """Add up to `room` rows. True if the last then gives the token after `draft`."""

    def confirm(self, sequence: Running, end: int) -> None:
        """The passes that drafted on the device reached `end`, and a step has verified them."""

    def release(self, sequence: Running) -> None:
        """The sequence is about to lose its slot."""


def _has_pages(cache: KVCacheManager, table: PageTable, end: int, step: SchedulerOutput) -> bool:
    """Take pages for `end` tokens, if they are free, and add the table's updates to the step."""
    if end > table.allocated:
        if cache.missing(table, end) > cache.pool.free:
            return False
        cache.reserve(table, end)
        if end > table.covered:
            return False
        cache.allocate(table, end)
        step.page_updates.fromlist(table.updates)
    return True


def _add_rows(step: SchedulerOutput, sequence: Running, start: int, tokens: list[int]) -> None:
    if sequence.awaited > 1:
        step.inexact.append(len(step.slots))
    step.slots.append(sequence.allocation.table.slot)
    step.starts.append(start)
    step.counts.append(len(tokens))
    step.tokens.fromlist(tokens)


def _last_token(sequence: Running) -> int:
    slot = sequence.allocation.table.slot
    return last_token_of(slot) if sequence.awaited else sequence.tokens[-1]


class SharedCache:
    """A multi-token head has a layer in the model's own pages, which each step keeps filled."""

    def __init__(self, cache: KVCacheManager) -> None:
        self._cache = cache

    def schedule(
        self, sequence: Running, draft: list[int], step: SchedulerOutput, room: int
    ) -> bool:
        allocation = sequence.allocation
        table = allocation.table
        last = sequence.planned_length - 1
        if table.is_new or sequence.behind != 1:
            return False
        allocated = table.allocated
        if not _has_pages(self._cache, table, last + len(draft) + 1, step):
            return False
        # A pass may fail and be done without, so the model's step sends the new pages again.
        table.allocated = allocated
        _add_rows(step, sequence, last + len(draft), draft[-1:] or [_last_token(sequence)])
        if allocation.long_rope:
            step.long_rope.append(table.slot)
        assert allocation.states is not None
        state = allocation.states.target
        step.states.extend((last, last, state, state))
        return True

    def confirm(self, sequence: Running, end: int) -> None:
        pass

    def release(self, sequence: Running) -> None:
        pass


@dataclass(slots=True)
class _Follower:
    """A sequence as the draft model has it: `confirmed` known tokens, and then `guessed`."""

    table: PageTable
    states: SequenceStates | None
    confirmed: int
    published: int
    """How many of its pages have been offered to the prefix cache."""
    long_rope: bool
    guessed: list[int] = field(default_factory=list)


class OwnCache:
    """A draft model reads a sequence only once it is asked to draft, a chunk in each step."""

    def __init__(self, capacity: Capacity, cells: TokenCells, prefix_cache: bool) -> None:
        self.cache = KVCacheManager(capacity)
        self._capacity = capacity
        self._cells = cells
        self.states = StateManager(capacity, prefix_cache=False) if capacity.states else None
        self._prefix_cache = prefix_cache and not self.states
        self._followers: dict[Running, _Follower] = {}

    def schedule(
        self, sequence: Running, draft: list[int], step: SchedulerOutput, room: int
    ) -> bool:
        known = len(sequence.tokens)
        length = sequence.planned_length
        if length + len(draft) > self._capacity.max_model_len:
            return False
        long_rope = 0 < self._capacity.short_window < known
        if (follower := self._followers.get(sequence)) and follower.long_rope != long_rope:
            self.release(sequence)
        if not (follower := self._followers.get(sequence) or self._admit(sequence, long_rope)):
            return False
        if draft:
            start = length + len(draft) - 1
            tokens = draft[-1:]
        elif sequence.awaited > 1:
            # If all of the draft in flight is accepted, no pass has read its last token.
            start = length - 2
            tokens = [~self._cells.at(PREVIOUS, follower.table.slot), _last_token(sequence)]
        else:
            self._keep_right_guesses(sequence, follower)
            start = follower.confirmed
            tokens = sequence.tokens[start : start + room]
            if sequence.awaited and len(tokens) < room:
                tokens.append(_last_token(sequence))
        span = range(start, start + len(tokens))
        if len(span) > room or not _has_pages(self.cache, follower.table, span.stop, step):
            return False
        follower.table.updates.clear()
        if self.states and follower.states:
            self.states.schedule(follower.states, span, known, [], 0, step)
        _add_rows(step, sequence, start, tokens)
        if long_rope:
            step.long_rope.append(follower.table.slot)
        if draft:
            follower.guessed += tokens
        elif start < known:
            self._advance(sequence, follower, min(span.stop, known))
        return span.stop >= length

    def confirm(self, sequence: Running, end: int) -> None:
        if follower := self._followers.get(sequence):
            follower.guessed = []
            self._advance(sequence, follower, min(end, len(sequence.tokens) - 1))
            self.cache.free_unneeded(follower.table, follower.confirmed)

    def release(self, sequence: Running) -> None:
        if follower := self._followers.pop(sequence, None):
            self.cache.free(follower.table)
            if self.states and follower.states:
                self.states.free(follower.states)

    def _admit(self, sequence: Running, long_rope: bool) -> _Follower | None:
        known = len(sequence.tokens)
        size = self._capacity.page_size
        hashes = sequence.page_hashes[: (known - 1) // size] if self._prefix_cache else []
        prefix = hashes[: self.cache.cached_prefix(hashes)]
        if sequence.awaited > 1 or (self.states and not self.states.pool.free):
            return None
        if (table := self.cache.admit(sequence.allocation.table.slot, prefix, known)) is None:
            return None
        self.cache.reserve(table, known)
        states = self.states.admit([], 0, 0) if self.states else None
        self._followers[sequence] = follower = _Follower(
            table, states, confirmed=len(prefix) * size, published=len(prefix), long_rope=long_rope
        )
        return follower

    def _keep_right_guesses(self, sequence: Running, follower: _Follower) -> None:
        """The last known token is always run, for its logits."""
        last = len(sequence.tokens) - 1
        end = min(follower.confirmed, last)
        guessed = follower.guessed
        follower.guessed = []
        for token in guessed:
            if end == last or token != sequence.tokens[end]:
                break
            end += 1
        self._advance(sequence, follower, end)
        self.cache.free_unneeded(follower.table, end)

    def _advance(self, sequence: Running, follower: _Follower, end: int) -> None:
        size = self._capacity.page_size
        if self._prefix_cache:
            sequence.page_hashes.catch_up(sequence.tokens, size)
            full = min(end, len(sequence.tokens) - 1) // size
            self.cache.publish(
                follower.table, sequence.page_hashes, range(follower.published, full)
            )
            follower.published = full
        follower.confirmed = end
