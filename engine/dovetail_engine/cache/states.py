"""Recurrent states: one for each running sequence, and snapshots for the prefix cache.

Both come from one pool. A snapshot is the state at the end of a page, under that page's hash, so
a prefix hits as far as it has both pages and a snapshot.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from dovetail_engine.cache.capacity import Capacity
from dovetail_engine.cache.page_pool import PagePool
from dovetail_engine.protocol.step import SchedulerOutput

_HEADER_TOKENS = 8
"""A chat's next turn may differ in this many of the prompt's last tokens, which open the answer."""
_PAGES_BETWEEN_SNAPSHOTS = 16


@dataclass(slots=True)
class SequenceStates:
    """What a running sequence has of the pool."""

    target: int
    """The state that its steps write."""
    source: int
    """Its next step starts from this state, which is a snapshot after a prefix hit."""
    settled: int
    """How many tokens that state will hold when the steps in flight are done."""
    lasting: set[int]
    """The positions at which later requests are likely to want a snapshot."""
    latest: bytes | None = None
    """Its last snapshot at any other position, which the next such one replaces."""


class Snapshot(NamedTuple):
    position: int
    state: int


@dataclass(slots=True)
class StateStep:
    """The snapshots that a step reads and writes for one sequence. It holds them until it ends."""

    read: list[int] = field(default_factory=list)
    written: list[Snapshot] = field(default_factory=list)


class StateManager:
    def __init__(self, capacity: Capacity, prefix_cache: bool) -> None:
        self.pool = PagePool(capacity.states)
        self._page_size = capacity.page_size
        self._prefix_cache = prefix_cache
        self._replaceable: set[bytes] = set()  # No other request has shown a need for these.

    def has_snapshot(self, digest: bytes) -> bool:
        return self.pool.find(digest) is not None

    def admit(self, prefix: Sequence[bytes], paged: int, prompt_length: int) -> SequenceStates:
        """Take a free state. `prefix` ends at a snapshot, and `paged` pages were cached.

        Where the pages go further than the snapshots, two prompts part, so others may part there.
        """
        size = self._page_size
        snapshot = self.pool.find(prefix[-1]) if prefix else None
        if snapshot is not None:
            self._replaceable.discard(prefix[-1])
            self.pool.hold([snapshot])
        if self.pool.free:
            target = self._take()
        else:  # The snapshot is the only free state, so it becomes the sequence's own.
            assert snapshot is not None
            self.pool.forget(prefix[-1])
            target = snapshot
        ends = paged * size, (prompt_length - _HEADER_TOKENS) // size * size
        settled = len(prefix) * size
        lasting = {end for end in ends if end > settled}
        return SequenceStates(target, target if snapshot is None else snapshot, settled, lasting)

    def schedule(
        self,
        states: SequenceStates,
        span: range,
        known: int,
        hashes: Sequence[bytes],
        first_row: int,
        output: SchedulerOutput,
    ) -> StateStep | None:
        """Add a sequence's states to `output`, in which it computes the positions of `span`.

        The last known token may be run again, so it is not settled, and nor is a draft after it.
        """
        settles = min(span.stop, known) - 1
        size = self._page_size
        output.states.extend((states.settled, settles, states.source, states.target))
        step = StateStep([states.source]) if states.source != states.target else None
        last_end = min(span.stop - 1, known) // size * size
        if self._prefix_cache and last_end >= span.start and last_end > states.settled:
            step = step or StateStep()
            for end in sorted({last_end, *(end for end in states.lasting if end in span)}):
                if self.has_snapshot(digest := hashes[end // size - 1]):
                    self._replaceable -= {digest} if end in states.lasting else set()
                elif self.pool.free:
                    step.written.append(Snapshot(end, snapshot := self._take()))
                    output.snapshots.extend((first_row + end - span.start, snapshot))
        states.source = states.target
        states.settled = settles
        return step

    def longest_draft_ahead(self, position: int) -> int | None:
        """The most draft tokens that may follow `position` in a step that runs ahead.

        A step whose start only the device knows takes no snapshot. So drafts stop short of some
        page ends, and the step that starts there has an exact position.
        """
        if not self._prefix_cache:
            return None
        interval = _PAGES_BETWEEN_SNAPSHOTS * self._page_size
        return max(interval - position % interval - 2, 0)

    def complete(
        self, states: SequenceStates, step: StateStep, hashes: Sequence[bytes], succeeded: bool
    ) -> None:
        for position, state in step.written if succeeded else ():
            if self.has_snapshot(digest := hashes[position // self._page_size - 1]):
                continue
            self.pool.publish(state, digest)
            if position not in states.lasting:
                if states.latest in self._replaceable:
                    self._replaceable.remove(states.latest)
                    self.pool.forget(states.latest)
                states.latest = digest
                self._replaceable.add(digest)
        self.pool.release([*step.read, *(state for _, state in step.written)])

    def free(self, states: SequenceStates) -> None:
        self._replaceable -= {states.latest}
        self.pool.release([*{states.target, states.source}])

    def _take(self) -> int:
        self.pool.reserved += 1
        return self.pool.allocate(1)[0]
