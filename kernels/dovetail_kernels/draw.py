"""The sampling settings, thresholds and noise function that all back ends share.

A token is drawn by Gumbel-max: the kept token with the largest `logit / temperature + noise` wins.
The noise is a function of (seed, counter, token id) and of nothing else:

    key   = mix64(mix64(seed + GOLDEN) + counter * GOLDEN)
    bits  = mix32(mix32(id ^ low32(key)) + high32(key))
    noise = -log(-log1p(-(bits + 1/2) / 2³²))

Small `bits` give large noise, so the values that win are those that floats hold most precisely.

A token's rank is one int64: its logit's bits, made monotonic, above its inverted id. A larger rank
is a larger logit or, among equal logits, a lower id.
"""

from typing import NamedTuple, Self

import torch
from torch import Tensor

MAX_CANDIDATES = 64

FLOAT_MAX = torch.finfo(torch.float32).max
"""A logit of +inf is treated as this value."""

NOTHING = (-0x7F800001 << 32) + 0xFFFFFFFF
"""The rank of token 0 at -inf. Every token that can be drawn ranks above it."""

GREEDY_BELOW = 1e-5
"""A row with a lower temperature is greedy."""

SLACK = 1e-6
"""Top-p and min-p allow this margin, so that rounding in `exp` never drops a borderline token."""

GOLDEN = 0x9E3779B97F4A7C15
# Each mixer is: xor-shift, multiply, xor-shift, multiply, xor-shift. The constants are those of
# SplitMix64 and of Chris Wellons's lowbias32.
MIX64 = (30, 0xBF58476D1CE4E5B9, 27, 0x94D049BB133111EB, 31)
MIX32 = (16, 0x7FEB352D, 15, 0x846CA68B, 16)


def is_greedy(temperature: float, top_p: float, top_k: int) -> bool:
    return temperature < GREEDY_BELOW or top_p == 0 or top_k == 1


def signed_seed(seed: int) -> int:
    """Reinterpret a seed's low 64 bits as an int64."""
    return (seed + 2**63) % 2**64 - 2**63


def noise_counter(choice: int, position: int) -> int:
    """The counter for one output position of one of a prompt's choices."""
    return choice << 32 | position


class DrawSettings(NamedTuple):
    """How to draw from each row. Every field is a contiguous `[rows]` tensor."""

    temperature: Tensor  # float64
    top_p: Tensor  # float64; 0 or less is greedy, 1 or more is off
    min_p: Tensor  # float64; 0 is off
    top_k: Tensor  # int64; off unless between 1 and the vocabulary's size, exclusive
    seed: Tensor  # int64
    counter: Tensor  # int64


class Masks(NamedTuple):
    """Bitmasks of allowed tokens. Token `t` is allowed if bit `t % 32` of word `t // 32` is set."""

    bits: Tensor  # int32 [masks, words]
    of_row: Tensor  # int32 [rows]: which mask a row has, or -1 for none


class Changes(NamedTuple):
    """Sparse edits to logits: `x = (x / penalty if x > 0 else x * penalty) + shift`.

    Each pair of a row and a token id may appear only once.
    """

    rows: Tensor  # int32
    ids: Tensor  # int32
    penalties: Tensor  # fp32
    shifts: Tensor  # fp32


class PenaltyCounts(NamedTuple):
    """Penalties on the tokens that each row's request has seen.

    A token's count is how often it is in the output, plus a half if it is in the prompt. Where that
    is not 0, the logit gets the edit of `Changes` with the repetition penalty and, for `n` times in
    the output, the shift `-frequency * n - presence * (n > 0)`.
    """

    counts: Tensor  # fp32 [slots, size]
    slots: Tensor  # int64 [rows]: which row of `counts` a row has, or -1 for no penalties
    repetition: Tensor  # fp32 [rows]
    frequency: Tensor  # float64 [rows]
    presence: Tensor  # float64 [rows]


class Candidates(NamedTuple):
    """Each row's best tokens, best first. Unfilled places hold -inf and -1."""

    values: Tensor  # fp32 [rows, k]
    ids: Tensor  # int64 [rows, k]

    @classmethod
    def empty(cls, rows: int, k: int, device: torch.device) -> Self:
        kinds = torch.float32, torch.int64
        return cls(*(torch.empty(rows, k, dtype=kind, device=device) for kind in kinds))


class Summary(NamedTuple):
    """Statistics of each row of unedited logits, at temperature 1.

    `peak` is the largest logit, so the top-1 probability is `exp(peak - logsumexp)`.
    """

    peak: Tensor  # fp32 [rows]
    logsumexp: Tensor
    entropy: Tensor  # in nats

    @classmethod
    def empty(cls, rows: int, device: torch.device) -> Self:
        return cls(*(torch.empty(rows, dtype=torch.float32, device=device) for _ in cls._fields))
