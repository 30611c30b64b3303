"""A rope's table has the same bits on any processor."""

import math

import numpy as np
import pytest
import torch

from dovetail_engine.layers.rope import Rope
from dovetail_engine.loader.fingerprint_parts import _EXACT_IN_FP32


@pytest.mark.parametrize(("theta", "dim"), [(1e6, 128), (1.5e5, 64), (1e4, 96), (1e4, 256)])
def test_the_frequencies_are_rounded_from_exact_powers(theta, dim):
    """torch's vectorised fp32 powers miss these by a bit, which shows at a late position."""
    exponents = np.arange(0, dim, 2, dtype=np.float32) / np.float32(dim)
    frequencies = 1 / np.array([math.pow(theta, each) for each in exponents], np.float32)
    angles = (frequencies * np.float32(4095)).astype(np.float64)
    expected = np.concatenate([np.cos(angles), np.sin(angles)]).astype(np.float32)
    assert Rope(theta).table(4096, dim)[-1].tolist() == expected.tolist()


@pytest.mark.parametrize(("theta", "dim"), sorted(_EXACT_IN_FP32))
def test_a_rope_that_keeps_its_fingerprint_has_the_same_powers_in_fp32(theta, dim):
    exponents = torch.arange(0, dim, 2, dtype=torch.float32) / dim
    assert torch.equal(theta**exponents, (theta ** exponents.double()).float())
