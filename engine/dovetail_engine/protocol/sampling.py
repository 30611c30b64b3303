"""How to sample one row, and what came of it. This is plain data, fit to send to a pool actor."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from dovetail_engine.protocol.outputs import TokenEvent
from dovetail_kernels.draw import is_greedy

CHANGE_ORDER = ("bans", "penalties", "bias")
"""Sparse changes apply in this order, after the mask. Plug-ins and then the draw follow."""

SETTINGS = np.dtype(
    [(name, np.float64) for name in ("temperature", "top_p", "min_p")]
    + [(name, np.int64) for name in ("top_k", "seed", "counter")]
    + [("repetition", np.float32), ("penalised", np.int32)]
    + [(name, np.float64) for name in ("frequency", "presence")]
)
"""A row in a table of sampling settings. Its fields are those of `SamplingMetadata`."""


class LogitChange(NamedTuple):
    """`x = (x / penalty if x > 0 else x * penalty) + shift`, once for each id."""

    ids: np.ndarray  # int32
    penalty: float = 1.0
    shift: float | np.ndarray = 0.0


class PenaltySettings(NamedTuple):
    repetition: float = 1.0
    frequency: float = 0.0
    presence: float = 0.0


_NO_PENALTIES = PenaltySettings()


class TokenHistory(NamedTuple):
    """A sequence's tokens so far."""

    prompt: list[int]
    output: list[int]


@dataclass(slots=True)
class SamplingMetadata:
    """A request's settings for one position, with the edits that its rules ask for."""

    temperature: float
    top_p: float
    min_p: float
    top_k: int
    seed: int
    counter: int
    request_id: str = ""
    logprobs: int | None = None
    """How many alternatives to report, if logprobs are wanted."""
    processed: bool = False
    """Whether those logprobs are of the distribution that is drawn from, and not of the raw row."""
    sampling_mask: bool = False
    """Whether to report the ids that could be drawn."""
    figures: bool = False
    """Whether a rule wants the raw row's top-1 probability and entropy."""
    greedy_from: float | None = None
    """The top-1 probability from which the row is greedy. Only the host can act on this."""

    penalties: PenaltySettings | None = None
    """These apply to the counts in the row's slot. The host has none, and takes `changes`."""

    error: str | None = None
    """Why no token can be drawn."""
    forced: int | None = None
    """A token that wins over everything else."""
    mask: np.ndarray | None = None
    changes: dict[str, LogitChange] = field(default_factory=dict)

    plugins: dict[str, Any] | None = None
    """The arguments of each plug-in that is to run, by its name."""
    tokens: TokenHistory | None = None
    dump: bool = False

    @property
    def greedy(self) -> bool:
        return is_greedy(self.temperature, self.top_p, self.top_k)

    @property
    def described(self) -> bool:
        """Whether the raw row's distribution must be summarised."""
        return self.figures or self.logprobs is not None

    @property
    def truncated(self) -> bool:
        """Whether the distribution that is drawn from must be written out."""
        return (self.processed or self.sampling_mask) and self.forced is None

    @property
    def needs_host(self) -> bool:
        return bool(self.plugins or self.dump or self.greedy_from)

    @property
    def settings(self) -> tuple[float, ...]:
        """Its row in a table of `SETTINGS`."""
        penalties = self.penalties or _NO_PENALTIES
        return (
            self.temperature,
            self.top_p,
            self.min_p,
            self.top_k,
            self.seed,
            self.counter,
            penalties.repetition,
            self.penalties is not None,
            penalties.frequency,
            penalties.presence,
        )

    def allow_only(self, mask: np.ndarray) -> None:
        self.mask = mask if self.mask is None else self.mask & mask

    def ban(self, ids: np.ndarray) -> None:
        if len(ids) == 0:
            return
        if "bans" in self.changes:
            ids = np.union1d(self.changes["bans"].ids, ids)
        self.changes["bans"] = LogitChange(ids, shift=-np.inf)


class SampledToken(NamedTuple):
    """A row's token with its figures and where it came from, or why the row has none."""

    event: TokenEvent | None
    error: str | None = None
    path: str = "device"
    origin: str = "decoded"
    dump: dict[str, Any] | None = None
