"""On a CPU too, a replay can run while the caller does other work."""

import numpy as np
import pytest
import torch

from dovetail_kernels.cpu.backend import cpu_kernels

STEPS = 2000


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("then", ["download", "upload", "upload_into", "kernel", "mark"])
def test_whatever_comes_next_finds_a_started_replay_finished(threads, then):
    kernels = cpu_kernels(threads)
    runtime = kernels.runtime
    x = torch.zeros(4, 4096)
    ones = torch.ones(4, 4096)
    replay = runtime.capture(lambda: [kernels.rowwise.scale(x, 1.0, ones) for _ in range(STEPS)])
    before = runtime.mark()
    runtime.start(replay)
    after = runtime.mark()
    {
        "download": lambda: runtime.download([]),
        "upload": lambda: runtime.upload([]),
        "upload_into": lambda: runtime.upload_into(np.zeros(1, np.float32), torch.zeros(1)),
        "kernel": lambda: kernels.rowwise.scale(ones, 1.0),
        "mark": lambda: runtime.seconds(before, after),
    }[then]()
    assert x.unique().tolist() == [STEPS]
    assert 0 < runtime.seconds(before, after) <= runtime.seconds(before, runtime.mark())
