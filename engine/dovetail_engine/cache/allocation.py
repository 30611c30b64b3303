"""What a sequence holds of the caches while it is running."""

from dataclasses import dataclass

from dovetail_engine.cache.manager import PageTable
from dovetail_engine.cache.states import SequenceStates


@dataclass(frozen=True, slots=True)
class Allocation:
    table: PageTable
    """Its request slot and its pages."""
    states: SequenceStates | None = None
    """Its recurrent states, if the model has any."""
    long_rope: bool = False
    """Whether the keys in its pages are rotated with longrope's long factors."""


NO_ALLOCATION = Allocation(PageTable(slot=-1, groups=[], covered=0))
"""That of a sequence that is not running."""
