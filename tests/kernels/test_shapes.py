"""A tensor of the wrong shape is an exception, and nothing is written past its end."""

import pytest
import torch

from dovetail_kernels.interface.attention import Heads, PagedBatch, Rotary
from dovetail_kernels.interface.rowwise import Norm
from dovetail_kernels.interface.sampling import Masks
from tests.kernels.tensors import settings

ROWS = 5
WIDTH = 16


def operations(kernels):
    """Each takes a `[ROWS, WIDTH]` tensor, and treats it as having that many rows."""
    device = kernels.device
    x = torch.ones(ROWS, WIDTH, device=device)
    ids = torch.zeros(ROWS, dtype=torch.int32, device=device)
    weight = kernels.linear.pack(torch.ones(WIDTH, WIDTH))
    batch = PagedBatch(ids, ids, ids)
    cache = kernels.attention.new_cache(1, Heads(1, 1, WIDTH), torch.float32)
    return {
        "embed": lambda out: kernels.linear.embed(ids, weight, out),
        "matmul": lambda out: kernels.linear.matmul(x, weight, out),
        "rms_norm": lambda out: kernels.rowwise.rms_norm(x, Norm(x[0], 1e-6), out),
        "rope_and_cache": lambda qkv: kernels.attention.rope_and_cache(
            qkv, Rotary(None), batch, cache
        ),
        "attend": lambda out: kernels.attention.attend(x.repeat(1, 3), batch, cache, None, out),
        "glu": lambda out: kernels.rowwise.glu(x.repeat(1, 2), out),
        "mask": lambda logits: kernels.sampling.mask(logits, Masks(ids[:, None], ids)),
        "sample": lambda logits: kernels.sampling.sample(logits, settings(ROWS)),
        "copy_to_host": lambda host: kernels.runtime.copy_to_host(x, host),
    }


def test_a_tensor_that_is_a_row_short_is_refused(kernels):
    for name, operation in operations(kernels).items():
        room = torch.full((ROWS, WIDTH), 7.0, device=kernels.device)
        with pytest.raises(ValueError, match="but it must be"):
            operation(room[:-1])
        assert (room == 7).all(), name


def test_an_output_that_is_a_column_short_is_refused(kernels):
    narrow = torch.zeros(ROWS, WIDTH - 1, device=kernels.device)
    with pytest.raises(
        ValueError, match=r"output of matmul is \(5, 15\), but it must be \(5, 16\)"
    ):
        operations(kernels)["matmul"](narrow)
