"""What every back end's draw has in common: its settings, thresholds and noise.

A token is drawn by Gumbel-max: the kept token with the largest `logit / temperature + noise` wins.
The noise is a function of (seed, counter, token id) and of nothing else:

    key   = mix64(mix64(seed + GOLDEN) + counter * GOLDEN)
    bits  = mix32(mix32(id ^ low32(key)) + high32(key))
    noise = -log(-log1p(-(bits + 1/2) / 2³²))

Small `bits` give large noise, so the winning end is where floats are finest.
"""

from dataclasses import dataclass

from torch import Tensor

GREEDY_BELOW = 1e-5
"""A row with a lower temperature is greedy."""

SLACK = 1e-6
"""Top-p and min-p are this generous, so that rounding in `exp` never drops a token on the line."""

GOLDEN = 0x9E3779B97F4A7C15
# Each mixer is: xor-shift, multiply, xor-shift, multiply, xor-shift. The constants are those of
# SplitMix64 and of Chris Wellons's lowbias32.
MIX64 = (30, 0xBF58476D1CE4E5B9, 27, 0x94D049BB133111EB, 31)
MIX32 = (16, 0x7FEB352D, 15, 0x846CA68B, 16)


def noise_counter(choice: int, position: int) -> int:
    """The counter for one output position of one of a prompt's choices."""
    return choice << 32 | position


@dataclass(frozen=True)
class DrawSettings:
    """How to draw from each row. Every field is a contiguous `[rows]` tensor."""

    temperature: Tensor  # float64
    top_p: Tensor  # float64; 0 or less is greedy, 1 or more is off
    min_p: Tensor  # float64; 0 is off
    top_k: Tensor  # int64; off unless between 1 and the vocabulary's size, exclusive
    seed: Tensor  # int64
    counter: Tensor  # int64
