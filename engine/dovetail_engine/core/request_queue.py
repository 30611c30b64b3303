"""The sequences that wait for a slot, by priority and in an order that is fair between requests."""

from collections import OrderedDict, deque
from collections.abc import Container, Iterator, Mapping

from dovetail_engine.core.sequence import Sequence

_Level = OrderedDict[str, deque[Sequence]]
"""The requests of one priority, in order of arrival. Each has a queue of its own sequences."""


class RequestQueue:
    def __init__(self) -> None:
        self._levels: dict[int, _Level] = {}
        self._size = 0

    def __len__(self) -> int:
        return self._size

    def __iter__(self) -> Iterator[Sequence]:
        for level in self._levels.values():
            for queue in level.values():
                yield from queue

    def add(self, sequence: Sequence) -> None:
        self._queue_of(sequence).append(sequence)
        self._size += 1

    def add_first(self, sequence: Sequence) -> None:
        self._queue_of(sequence).appendleft(sequence)
        self._levels[sequence.priority].move_to_end(sequence.request.id, last=False)
        self._size += 1

    def peek(self, running: Mapping[str, int], skipped: Container[str]) -> Sequence | None:
        """Among the most urgent, the next of the earliest request with the fewest running."""
        best: Sequence | None = None
        for priority in sorted(self._levels):
            for request_id, queue in self._levels[priority].items():
                if request_id in skipped:
                    continue
                if request_id not in running:
                    return queue[0]
                if best is None or running[request_id] < running[best.request.id]:
                    best = queue[0]
            if best:
                break
        return best

    def pop(self, sequence: Sequence) -> Sequence:
        """Take the sequence that `peek` gave."""
        queue = self._queue_of(sequence)
        if len(queue) == 1:
            self._drop(sequence.priority, sequence.request.id)
        self._size -= 1
        return queue.popleft()

    def discard(self, request_id: str) -> None:
        for priority in [p for p, level in self._levels.items() if request_id in level]:
            self._size -= len(self._drop(priority, request_id))

    def _queue_of(self, sequence: Sequence) -> deque[Sequence]:
        level = self._levels.setdefault(sequence.priority, OrderedDict())
        return level.setdefault(sequence.request.id, deque())

    def _drop(self, priority: int, request_id: str) -> deque[Sequence]:
        queue = self._levels[priority].pop(request_id)
        if not self._levels[priority]:
            del self._levels[priority]
        return queue
