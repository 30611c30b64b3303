"""Decides which LoRA adapters the workers hold."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable

from dovetail_engine.core.sequence import Sequence
from dovetail_engine.protocol.lora import AdapterWeights
from dovetail_engine.protocol.step import SchedulerOutput


class AdapterSlots:
    """An adapter that a running sequence uses stays. Of the others, the longest idle one goes."""

    def __init__(self, count: int, on_load: Callable[[], None]) -> None:
        self._count = count
        self._on_load = on_load
        self._slots: OrderedDict[AdapterWeights, int] = OrderedDict()
        self._users = Counter[AdapterWeights]()
        self._unsent: set[AdapterWeights] = set()
        self.digests: tuple[str, ...] = ()
        """Those of the adapters that are held. Any thread may read this."""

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
            self._unsent.add(adapter)
            self.digests = tuple(each.digest for each in self._slots)
        self._users[adapter] += 1

    def release(self, sequence: Sequence) -> None:
        if adapter := sequence.adapter:
            self._users -= Counter([adapter])
            self._slots.move_to_end(adapter)

    def announce(self, sequence: Sequence, output: SchedulerOutput) -> None:
        """Tell the workers of a sequence's adapter, in the first step that has it."""
        if adapter := sequence.adapter:
            output.adapters[sequence.table.slot] = slot = self._slots[adapter]
            if adapter in self._unsent:
                self._unsent.remove(adapter)
                output.new_adapters[slot] = adapter
                self._on_load()

    def _evict(self) -> int:
        idle = next(adapter for adapter in self._slots if adapter not in self._users)
        self._unsent.discard(idle)
        return self._slots.pop(idle)
