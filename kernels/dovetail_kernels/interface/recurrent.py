"""Layers that keep a state for each sequence: the gated delta net, and a history of rows.

A state cannot be run backwards, yet draft tokens are rejected and a row may be run twice. So a
state holds only the *settled* tokens, which are never run again. Each later token leaves its
update in a short log, and the next step applies those that were kept. The update is the same
arithmetic either way, so a result does not depend on where a step ended.
"""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

TAPS = 4
"""The length of the causal convolution."""
MAX_DELTA_DIM = 128
"""The largest head. A GPU holds its state in the registers of one program."""
MAX_UNSETTLED = 8
"""How many of a sequence's last tokens the log holds."""
INPUTS_KEPT = MAX_UNSETTLED + TAPS - 1

ROW, COUNT, START, SETTLED, SETTLES, SOURCE, TARGET = range(7)
COLUMNS = 8
"""The columns of `StateBatch.sequences`."""


@dataclass(frozen=True)
class DeltaShape:
    """A row of the fused projection holds queries, keys, values, output gates, and then b and a."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    tiled: bool = False
    """Whether value head `h` uses key head `h % key_heads`. Otherwise neighbours share one."""

    @property
    def channels(self) -> int:
        """The width of the convolution: queries, keys and values."""
        return 2 * self.key_heads * self.key_dim + self.out_width

    @property
    def out_width(self) -> int:
        return self.value_heads * self.value_dim

    @property
    def fused_width(self) -> int:
        return self.channels + self.out_width + 2 * self.value_heads

    @property
    def scratch_width(self) -> int:
        """The convolution's result, and then each value head's β and decay."""
        return self.channels + 2 * self.value_heads

    @property
    def update_size(self) -> int:
        """An entry of the log is a key, a correction to its value, and a decay."""
        return self.key_dim + self.value_dim + 1

    @property
    def state_bytes(self) -> int:
        head = self.key_dim * self.value_dim + MAX_UNSETTLED * self.update_size
        return 4 * (self.value_heads * head + INPUTS_KEPT * self.channels)


@dataclass(frozen=True)
class DeltaWeights:
    """All are fp32. A token decays a head's state by `exp(rates · softplus(a + biases))`."""

    taps: Tensor  # [TAPS, channels], the oldest input's first
    rates: Tensor  # [value_heads], below zero
    biases: Tensor  # [value_heads]
    norm: Tensor  # [value_dim]
    eps: float


@dataclass(frozen=True)
class DeltaStates:
    """One layer's states, in fp32. The log and the inputs are rings, indexed by position."""

    matrices: Tensor  # [states, value_heads, ...], in the layout of the back end that made them
    log: Tensor  # [states, value_heads, MAX_UNSETTLED, update_size]
    inputs: Tensor  # [states, INPUTS_KEPT, channels]
    shape: DeltaShape


@dataclass(frozen=True)
class StateBatch:
    """Each sequence has `COUNT` rows from `ROW` on, the first at position `START`.

    State `SOURCE` holds its first `SETTLED` tokens, and logs the others before `START`. If that is
    no token, the state is not read. The step leaves the first `SETTLES` tokens in state `TARGET`,
    and logs the rest, of which there must be between one and `MAX_UNSETTLED`. The two states can
    differ only if nothing is logged. A sequence of no rows is padding.
    """

    sequences: Tensor  # int32 [sequences, COLUMNS]
    snapshots: Tensor  # int32 [rows]: a state that is to hold all tokens before this row, or -1


class RecurrentKernels(Protocol):
    def new_states(self, count: int, shape: DeltaShape) -> DeltaStates:
        """Allocate one delta-net layer's states."""

    def delta_net(
        self,
        projected: Tensor,
        weights: DeltaWeights,
        batch: StateBatch,
        states: DeltaStates,
        scratch: Tensor,
        out: Tensor,
    ) -> None:
        """All of a gated delta net between its projections. `scratch` is fp32."""

    def shift(self, x: Tensor, batch: StateBatch, history: Tensor, out: Tensor) -> None:
        """Give each row the one before it in its sequence, or zeros at position 0.

        `history` is fp32 `[states, INPUTS_KEPT, width]`, and keeps each sequence's last rows.
        """
