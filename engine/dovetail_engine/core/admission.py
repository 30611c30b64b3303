"""Decides which sequences run: it gives them slots and pages, and takes those back."""

import bisect
import functools
from collections import Counter
from collections.abc import Callable

from dovetail_engine.cache.allocation import NO_ALLOCATION, Allocation
from dovetail_engine.cache.capacity import Capacity
from dovetail_engine.cache.manager import KVCacheManager
from dovetail_engine.cache.states import StateManager
from dovetail_engine.core.adapter_slots import AdapterSlots
from dovetail_engine.core.long_rope import LongRope
from dovetail_engine.core.prefixes import CachedPrefix, PrefixFinder
from dovetail_engine.core.request_queue import RequestQueue
from dovetail_engine.core.sequence import Sequence, priority_of
from dovetail_engine.telemetry.metrics import EngineMetrics


class Admission:
    """A lower priority value goes first, and displaces higher ones if that lets it in.

    Within a priority, requests are served in order of arrival, but none can keep the others out.
    Slots and pages go first to the request with the fewest running sequences, and are taken from
    the one with the most.
    """

    def __init__(
        self,
        capacity: Capacity,
        cache: KVCacheManager,
        *,
        prefix_cache: bool,
        metrics: EngineMetrics,
        on_admit: Callable[[Sequence, int], None],
        on_release: Callable[[Sequence], None],
    ) -> None:
        """`on_admit` is also told how many of the sequence's tokens are in the prefix cache."""
        self.cache = cache
        self.states = StateManager(capacity, prefix_cache) if capacity.states else None
        self.adapters = AdapterSlots(capacity.max_loras)
        self.long_rope = LongRope(capacity.short_window) if capacity.short_window else None
        self.running: list[Sequence] = []
        """These are in order of priority, and then of admission."""
        self.waiting = RequestQueue()
        self.free_slots = list(reversed(range(capacity.max_batch_size)))
        self.prefixes = PrefixFinder(
            self.cache, self.states, self.running, capacity.page_size, prefix_cache
        )
        self.verifying = 0
        """How many of the running sequences have an answer to check."""
        self.victim_in_flight = False
        """This is set when a preemption has to wait for a step to end."""
        self._shares = Counter[str]()  # How many running sequences each request has.
        self._page_size = capacity.page_size
        self._metrics = metrics
        self._on_admit = on_admit
        self._on_release = on_release

    def find_pages(self, short: list[Sequence]) -> set[Sequence]:
        """Give these sequences pages, and then admit others. Returns those that went without."""
        # Making room for one of them can preempt another.
        stalled = {s for s in short if s.allocation is not NO_ALLOCATION and not self._make_room(s)}
        if self.waiting:
            self._admit_waiting(before=min(map(priority_of, stalled), default=None))
        return stalled

    def release(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self._shares[sequence.request.id] -= 1
        if not self._shares[sequence.request.id]:
            del self._shares[sequence.request.id]
        self._on_release(sequence)
        allocation = sequence.allocation
        self.cache.free(allocation.table)
        if self.states and allocation.states:
            self.states.free(allocation.states)
        self.adapters.release(sequence)
        self.verifying -= sequence.answer.expected is not None
        self.free_slots.append(allocation.table.slot)
        sequence.allocation = NO_ALLOCATION

    def requeue(self, sequence: Sequence) -> None:
        """Send a running sequence back to the front of the queue, to be computed again."""
        self.release(sequence)
        self.waiting.add_first(sequence)

    def _admit_waiting(self, before: int | None) -> None:
        """With `before`, only sequences that are more urgent than that are admitted."""
        skipped: set[str] = set()  # These wait for a prefix or an adapter. Later ones may pass.
        adapters_full = False
        while sequence := self.waiting.peek(self._shares, skipped):
            outranks = bool(self.running) and self.running[-1].priority > sequence.priority
            displaces = self._has_a_richer_peer(sequence)
            if before is not None and sequence.priority >= before:
                return
            if not (outranks or self.free_slots or displaces):
                return
            if not (outranks or adapters_full) and len(skipped) > len(self.free_slots):
                return
            if self.long_rope:
                self.long_rope.choose_hashes(sequence)
            # No adapter passes one that waits for a slot, or that slot might never come free.
            behind_an_adapter = adapters_full and sequence.adapter
            if behind_an_adapter or (prefix := self.prefixes.find(sequence)) is None:
                skipped.add(sequence.request.id)
            elif self._admit(sequence, prefix):
                continue
            elif outranks and (victims := self._victims_for(sequence, prefix)):
                if not self._preempt(*victims):
                    return
            elif not self.adapters.has_room(sequence):
                adapters_full = True
                skipped.add(sequence.request.id)
            elif not (displaces and self._preempt(self._next_victim())):
                return

    def _has_a_richer_peer(self, sequence: Sequence) -> bool:
        """Whether its request would still have fewer sequences than another of its priority."""
        shares = self._shares
        share = shares[sequence.request.id] + 1
        if share >= max(shares.values(), default=0):
            return False
        return any(
            s.priority == sequence.priority and shares[s.request.id] > share for s in self.running
        )

    def _admit(self, sequence: Sequence, prefix: CachedPrefix) -> bool:
        """Start a sequence if it has a slot and its known tokens fit, so none begins in vain."""
        known = len(sequence.tokens)
        request = sequence.request
        if not self._has_places(sequence, []):
            return False
        if (table := self.cache.admit(self.free_slots[-1], prefix.hashes, known)) is None:
            return False
        states = None
        if self.states:
            states = self.states.admit(prefix.hashes, prefix.paged, sequence.prompt_length)
        self.free_slots.pop()
        self.cache.reserve(table, known)
        self.adapters.hold(sequence)
        self.verifying += sequence.answer.expected is not None
        long_rope = self.long_rope is not None and self.long_rope.is_long(sequence)
        sequence.allocation = Allocation(table, states, long_rope)
        self._on_admit(sequence, len(prefix.hashes) * self._page_size)
        bisect.insort(self.running, self.waiting.pop(sequence), key=priority_of)
        self._shares[request.id] += 1
        return True

    def _has_places(self, sequence: Sequence, without: list[Sequence]) -> bool:
        """Whether it would have all that it needs but pages, once these sequences had left."""
        has_slot = without or (self.free_slots and (not self.states or self.states.pool.free))
        return bool(has_slot) and self.adapters.has_room(sequence, without)

    def _victims_for(self, sequence: Sequence, prefix: CachedPrefix) -> list[Sequence]:
        """The fewest less urgent sequences that let it in, or none if even all would not."""
        lesser = [s for s in reversed(self.running) if s.priority > sequence.priority]
        needed: list[Sequence] = []
        if not self.adapters.has_room(sequence):
            adapters = dict.fromkeys(s.adapter for s in lesser if s.adapter)
            users = ([s for s in lesser if s.adapter is adapter] for adapter in adapters)
            freeing = filter(functools.partial(self.adapters.has_room, sequence), users)
            needed = min(freeing, key=len, default=[])
        order = [*dict.fromkeys([*needed, *lesser])]

        def is_enough(count: int) -> bool:
            tables = [s.allocation.table for s in order[:count]]
            known = len(sequence.tokens)
            has_pages = self.cache.would_admit(prefix.hashes, known, tables)
            return has_pages and self._has_places(sequence, order[:count])

        count = bisect.bisect_left(range(len(order) + 1), True, lo=1, key=is_enough)
        return order[:count] if count <= len(order) else []

    def _make_room(self, sequence: Sequence) -> bool:
        """Give a sequence pages for its known tokens, preempting others or itself if need be."""
        table = sequence.allocation.table
        known = len(sequence.tokens) + sequence.progress.awaited
        missing = self.cache.missing(table, known)
        while missing > self.cache.pool.free:
            if not self._preempt(victim := self._next_victim()) or victim is sequence:
                return False
        self.cache.reserve(table, known)
        return True

    def _next_victim(self) -> Sequence:
        """Among the least urgent, the newest sequence of the requests with the most."""
        return max(reversed(self.running), key=lambda s: (s.priority, self._shares[s.request.id]))

    def _preempt(self, *victims: Sequence) -> bool:
        """Send sequences back to the queue, unless one is in flight."""
        if any(victim.progress.in_flight for victim in victims):
            self.victim_in_flight = True
            return False
        for victim in victims:
            self.requeue(victim)
            self._metrics.preemptions.inc(victim.timestamps.started_at is not None)
        return True
