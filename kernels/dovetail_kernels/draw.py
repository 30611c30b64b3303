"""The sampling thresholds and noise function that all back ends share.

A token is drawn by Gumbel-max: the kept token with the largest `logit / temperature + noise` wins.
The noise is a function of (seed, counter, token id) and of nothing else:

    key   = mix64(mix64(seed + GOLDEN) + counter * GOLDEN)
    bits  = mix32(mix32(id ^ low32(key)) + high32(key))
    noise = -log(-log1p(-(bits + 1/2) / 2³²))

Small `bits` give large noise, so the values that win are those that floats hold most precisely.

A token's rank is one int64: its logit's bits, made monotonic, above its inverted id. A larger rank
is a larger logit or, among equal logits, a lower id.
"""

import torch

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
