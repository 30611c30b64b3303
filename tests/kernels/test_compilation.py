"""Every Triton kernel compiles for each chip, within its shared memory."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

KIB_PER_BLOCK = {80: 163, 86: 99, 90: 227, 100: 227}


@pytest.mark.parametrize(
    ("chip", "flags"),
    [
        *((chip, []) for chip in (80, 90, 100)),
        *(pytest.param(chip, ["--everything"], marks=pytest.mark.slow) for chip in KIB_PER_BLOCK),
    ],
    ids=str,
)
def test_kernels_compile_ahead_of_time(chip, flags):
    printed = subprocess.check_output(
        [sys.executable, "-m", "tests.kernels.compile_for_chip", str(chip), *flags],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        cwd=Path(__file__).parents[2],
    )
    variants = json.loads(printed)
    assert 0 < max(variant["shared"] for variant in variants) <= KIB_PER_BLOCK[chip] * 1024
