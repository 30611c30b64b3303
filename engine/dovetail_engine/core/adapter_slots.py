"""Decides which LoRA adapters the workers hold."""

from collections import Counter, OrderedDict
from collections.abc import Iterable

from dovetail_engine.core.sequence import Sequence
from dovetail_engine.protocol.lora import AdapterWeights


class AdapterSlots:
    """An adapter that a running sequence uses stays. Of the others, the longest idle one goes."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._slots: OrderedDict[AdapterWeights, int] = OrderedDict()
        self._users = Counter[AdapterWeights]()
        self._unloaded: set[AdapterWeights] = set()
        """These have slots, into which the workers have yet to load them."""
        self.digests: tuple[str, ...] = ()
        """Those of the adapters that have slots. Any thread may read this."""

    def has_room(self, sequence: Sequence, without: Iterable[Sequence] = ()) -> bool:
        """Whether its adapter could have a slot, once these running sequences had left."""
        if sequence.adapter is None or sequence.adapter in self._slots:
            return True
        return len(self._users - Counter(s.adapter for s in without if s.adapter)) < self._count

    def hold(self, sequence: Sequence) -> None:
        if (adapter := sequence.adapter) is None:
            return
        if adapter not in self._slots:
            self._slots[adapter] = (
                len(self._slots) if len(self._slots) < self._count else self._evict()
            )
            self._unloaded.add(adapter)
            self.digests = tuple(each.digest for each in self._slots)
        self._users[adapter] += 1

    def release(self, sequence: Sequence) -> None:
        if adapter := sequence.adapter:
            self._users -= Counter([adapter])
            self._slots.move_to_end(adapter)

    def slot_of(self, adapter: AdapterWeights) -> int:
        return self._slots[adapter]

    def is_loaded(self, adapter: AdapterWeights) -> bool:
        return adapter not in self._unloaded

    def mark_loaded(self, adapter: AdapterWeights) -> None:
        self._unloaded.remove(adapter)

    def _evict(self) -> int:
        idle = next(adapter for adapter in self._slots if adapter not in self._users)
        self._unloaded.discard(idle)
        return self._slots.pop(idle)
