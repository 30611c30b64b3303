"""What the rules ask for one row, and what comes of it: plain data, fit to send to a pool actor."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from dovetail_engine.protocol.outputs import TokenEvent
from dovetail_kernels.draw import MAX_CANDIDATES, is_greedy

STAGES = ("bans", "penalties", "bias")
"""Sparse changes apply in this order, after the mask. Plug-ins and then the draw follow."""


class LogitChange(NamedTuple):
    """`x = (x / penalty if x > 0 else x * penalty) + shift`, once for each id."""

    ids: np.ndarray  # int32
    penalty: float = 1.0
    shift: float | np.ndarray = 0.0


class TokenHistory(NamedTuple):
    """A sequence's tokens so far, as a plug-in sees them."""

    prompt: list[int]
    output: list[int]


@dataclass(slots=True)
class SamplingMetadata:
    temperature: float
    top_p: float
    min_p: float
    top_k: int
    seed: int
    counter: int
    logprobs: int | None = None
    """How many alternatives to report, if logprobs are wanted."""
    figures: bool = False
    """Whether a rule wants the raw row's top-1 probability and entropy."""
    greedy_from: float | None = None
    """The top-1 probability from which the row is greedy. Only the host can act on this."""

    error: str | None = None
    """Why no token can be drawn."""
    forced: int | None = None
    """Wins over everything else."""
    mask: np.ndarray | None = None
    changes: dict[str, LogitChange] = field(default_factory=dict)

    plugins: dict[str, Any] | None = None
    """Arguments, by the name of each plug-in that is to run."""
    tokens: TokenHistory | None = None
    dump: bool = False

    @property
    def greedy(self) -> bool:
        return is_greedy(self.temperature, self.top_p, self.top_k)

    @property
    def described(self) -> bool:
        return self.figures or self.logprobs is not None

    @property
    def candidates(self) -> int | None:
        """How many of the row's best tokens are all that its draw needs, if so few will do."""
        if self.changes or self.described:
            return None
        return 1 if self.greedy else self.top_k if 0 < self.top_k <= MAX_CANDIDATES else None

    def allow_only(self, mask: np.ndarray) -> None:
        self.mask = mask if self.mask is None else self.mask & mask

    def ban(self, ids: np.ndarray) -> None:
        if len(ids) == 0:
            return
        if "bans" in self.changes:
            ids = np.union1d(self.changes["bans"].ids, ids)
        self.changes["bans"] = LogitChange(ids, shift=-np.inf)


class Draw(NamedTuple):
    plan: SamplingMetadata
    state: int
    """Its row in the step's final states."""
    request: str


class SampledToken(NamedTuple):
    """A row's token, or why it has none."""

    event: TokenEvent | None
    error: str | None = None
    path: str = "device"
    origin: str = "decoded"
    verification: str = "none"
    """What became of the guess at this position."""
    dump: dict[str, Any] | None = None


class SampleTiming(NamedTuple):
    """One path's share of a step."""

    sample_seconds: float = 0.0
    copy_seconds: float = 0.0
    copy_bytes: int = 0
    sampled_rows: int = 0
