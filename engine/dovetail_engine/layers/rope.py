"""Rotary position tables: default, linear, llama3, yarn, longrope and proportional."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from dovetail_engine.protocol.errors import ModelError

_SLICE = 4096  # A whole table in float64 could take gigabytes.
_KINDS = ("default", "linear", "llama3", "yarn", "longrope", "proportional")


def _yarn_gain(settings: dict[str, Any], factor: float) -> float:
    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    if settings.get("attention_factor") is not None:
        return settings["attention_factor"]
    if settings.get("mscale") and settings.get("mscale_all_dim"):
        return gain(settings["mscale"]) / gain(settings["mscale_all_dim"])
    return gain(1)


def long_rope_offset(short_window: int, page_size: int) -> int:
    """Where the long factors' rows start in a table that has both. It is a page's boundary."""
    return -(-short_window // page_size) * page_size


def mrope_axes(section: tuple[int, ...], rotary_dim: int) -> Tensor:
    """The axis of each column of a table. The time has those that the others' sections leave."""
    pairs = torch.arange(rotary_dim // 2, dtype=torch.int32)
    turns = pairs % 3
    return torch.where(pairs < 3 * torch.tensor(section)[turns], turns, 0).repeat(2)


@dataclass(frozen=True)
class Rope:
    """Every kind slows some frequencies by `factor`; they differ in which.

    llama3 and yarn judge a frequency by its turns in `trained_length` positions: below `slow_turns`
    it is slowed in full, above `fast_turns` not at all, and in between in part.
    """

    theta: float
    kind: str = "default"
    factor: float = 1.0
    trained_length: int = 0
    slow_turns: float = 1.0
    fast_turns: float = 32.0
    whole_pairs: bool = True
    gain: float = 1.0
    divisors: tuple[float, ...] = ()
    """If given, each frequency is also slowed by its own."""
    long_divisors: tuple[float, ...] = ()
    """A sequence that is longer than `trained_length` has these instead, at every position."""
    turning: float = 1.0
    """The share of the pairs that turn. The slowest others stand still."""
    share: float = 1.0
    """How much of each head rotates, from its start."""

    @classmethod
    def parse(cls, settings: dict[str, Any], max_positions: int) -> Self:
        if not 0 < (share := settings.get("partial_rotary_factor") or 1.0) <= 1:
            raise ModelError(f"partial_rotary_factor must be above 0 and at most 1, not {share}.")
        rope = cls._of_kind(settings, max_positions)
        if settings.get("rope_type") == "proportional":
            return replace(rope, turning=share)
        return replace(rope, share=share)

    @classmethod
    def _of_kind(cls, settings: dict[str, Any], max_positions: int) -> Self:
        kind = settings.get("rope_type", "default")
        theta = float(settings["rope_theta"])
        if kind not in _KINDS:
            raise ModelError(f"The rope kind {kind} is not supported. These are: {_KINDS}.")
        if kind == "default":
            return cls(theta)
        if kind == "proportional":
            return cls(theta, "linear", settings.get("factor") or 1.0)
        trained = settings.get("original_max_position_embeddings") or max_positions
        factor = settings.get("factor") or max_positions / trained
        if kind == "linear":
            return cls(theta, kind, factor)
        if kind == "longrope":
            gain = math.sqrt(1 + math.log(max(factor, 1)) / math.log(trained))
            short, long = (tuple(settings[f"{name}_factor"]) for name in ("short", "long"))
            rope = cls(theta, trained_length=trained, divisors=short, long_divisors=long)
            return replace(rope, gain=settings.get("attention_factor") or gain)
        if kind == "llama3":
            turns = settings["low_freq_factor"], settings["high_freq_factor"]
            return cls(theta, kind, factor, trained, *turns)
        turns = settings.get("beta_slow") or 1, settings.get("beta_fast") or 32
        whole_pairs = settings.get("truncate", True)
        gain = _yarn_gain(settings, factor)
        return cls(theta, kind, factor, trained, *turns, whole_pairs, gain)

    def reach(self, max_positions: int) -> int:
        """The longest context. Users turn yarn on without raising `max_position_embeddings`."""
        stretched = int(self.trained_length * self.factor) if self.kind == "yarn" else 0
        return max(max_positions, stretched)

    def rotary_dim(self, head_dim: int) -> int:
        if (dim := int(head_dim * self.share + 1e-6)) % 2 or not dim:
            raise ModelError(f"Rotating {dim} of a head's {head_dim} values is not supported.")
        return dim

    def table(self, positions: int, head_dim: int, long: bool = False) -> Tensor:
        """`[positions, rotary_dim]`: each position's cosines, then its sines.

        With `long`, it is the table of a sequence that is longer than `trained_length`.
        """
        dim = self.rotary_dim(head_dim)
        exponents = torch.arange(0, dim, 2, dtype=torch.float32) / dim
        # In fp32, the last bit of torch's powers follows the processor's vector width.
        frequencies = 1.0 / (self.theta ** exponents.double()).float()
        slowed = self._slowed_share(frequencies)
        frequencies = frequencies * (1 - slowed) + frequencies / self.factor * slowed
        if divisors := self.long_divisors if long and self.long_divisors else self.divisors:
            if len(divisors) != len(frequencies):
                raise ModelError(f"The rope has {len(divisors)} factors for {dim // 2} pairs.")
            frequencies /= torch.tensor(divisors)
        frequencies[int(self.turning * dim // 2) :] = 0
        table = torch.empty(positions, dim)
        for some in torch.arange(positions).split(_SLICE):
            # The angles are rounded to fp32, as they were in training.
            angles = torch.outer(some.float(), frequencies).double()
            table[some] = (torch.cat([angles.cos(), angles.sin()], dim=1) * self.gain).float()
        return table

    def _slowed_share(self, frequencies: Tensor) -> Tensor:
        pairs = len(frequencies)
        if self.kind == "llama3":
            turns = frequencies * self.trained_length / math.tau
            return ((self.fast_turns - turns) / (self.fast_turns - self.slow_turns)).clamp(0, 1)
        if self.kind == "yarn":
            first, last = (
                pairs * math.log(self.trained_length / (turns * math.tau), self.theta)
                for turns in (self.fast_turns, self.slow_turns)
            )
            if self.whole_pairs:
                first = math.floor(first)
                last = math.ceil(last)
            first = max(first, 0)
            last = min(last, 2 * pairs - 1)
            return ((torch.arange(pairs) - first) / (last - first or 1e-3)).clamp(0, 1)
        return torch.full_like(frequencies, float(self.kind == "linear"))
