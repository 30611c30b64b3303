"""Cache specs: what a layer keeps of earlier tokens. Sizing, paging and prefix reuse follow."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from dovetail_kernels.interface.attention import Heads
from dovetail_kernels.interface.recurrent import INPUTS_KEPT, DeltaShape


@dataclass(frozen=True)
class CacheSpec(ABC):
    """Layers with equal specs need the same positions, so they can share a page table."""

    heads: Heads

    @abstractmethod
    def first_needed(self, position: int) -> int:
        """The earliest position whose keys and values the token at `position` reads.

        It never falls as `position` rises, so whatever lies before it can be freed.
        """


@dataclass(frozen=True)
class FullAttentionSpec(CacheSpec):
    def first_needed(self, position: int) -> int:
        return 0


@dataclass(frozen=True)
class SlidingWindowSpec(CacheSpec):
    window: int
    """How many positions a token sees, its own included."""

    def first_needed(self, position: int) -> int:
        return max(position + 1 - self.window, 0)


@dataclass(frozen=True)
class RecurrentSpec:
    """A state of fixed size for each sequence, and no pages."""

    shape: DeltaShape

    @property
    def state_bytes(self) -> int:
        return self.shape.state_bytes


@dataclass(frozen=True)
class HistorySpec:
    """A sequence's last few rows of this width, which are kept with its recurrent state."""

    width: int

    @property
    def state_bytes(self) -> int:
        return 4 * INPUTS_KEPT * self.width


@dataclass(frozen=True)
class SharedSpec:
    """Nothing of its own: it reads the pages of an earlier layer."""

    layer: int


StateSpec = RecurrentSpec | HistorySpec
LayerSpec = CacheSpec | StateSpec | SharedSpec
