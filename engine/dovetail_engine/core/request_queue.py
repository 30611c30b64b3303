"""The sequences that wait for a slot, in an order that is fair between requests."""

from collections import OrderedDict, deque
from collections.abc import Container, Mapping

from dovetail_engine.core.sequence import Sequence


class RequestQueue:
    """Each request has a queue of its own sequences. Requests are in order of arrival."""

    def __init__(self) -> None:
        self._queues: OrderedDict[str, deque[Sequence]] = OrderedDict()
        self._size = 0

    def __len__(self) -> int:
        return self._size

    def add(self, sequence: Sequence) -> None:
        self._queues.setdefault(sequence.request.id, deque()).append(sequence)
        self._size += 1

    def add_first(self, sequence: Sequence) -> None:
        self._queues.setdefault(sequence.request.id, deque()).appendleft(sequence)
        self._queues.move_to_end(sequence.request.id, last=False)
        self._size += 1

    def peek(self, running: Mapping[str, int], skipped: Container[str]) -> Sequence | None:
        """The next sequence of the earliest request among those with the fewest running."""
        best: Sequence | None = None
        for request_id, queue in self._queues.items():
            if request_id in skipped:
                continue
            if request_id not in running:
                return queue[0]
            if best is None or running[request_id] < running[best.request.id]:
                best = queue[0]
        return best

    def pop(self, request_id: str) -> Sequence:
        queue = self._queues[request_id]
        if len(queue) == 1:
            del self._queues[request_id]
        self._size -= 1
        return queue.popleft()

    def discard(self, request_id: str) -> None:
        self._size -= len(self._queues.pop(request_id, ()))
