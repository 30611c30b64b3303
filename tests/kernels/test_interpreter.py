"""The patches to Triton's interpreter catch faults that the plain interpreter lets through."""

import pytest
import torch
import triton
import triton.language as tl

from dovetail_kernels.gpu.backend import triton_kernels
from dovetail_kernels.gpu.rowwise import decoder
from tests import backends

pytestmark = pytest.mark.skipif(backends.ON_GPU, reason="needs the interpreter")


@triton.jit
def _count_up(counts):
    """Each program reads what the one before it wrote."""
    at = tl.program_id(0)
    tl.store(counts + at + 1, tl.load(counts + at) + 1)


@triton.jit
def _mark(visits):
    at = (tl.program_id(0) * 3 + tl.program_id(1)) * 4 + tl.program_id(2)
    tl.store(visits + at, tl.load(visits + at) + 1)


@triton.jit
def _sum_without_other(x, total, count):
    at = tl.arange(0, 8)
    tl.store(total, tl.sum(tl.load(x + at, at < count).to(tl.float32)))


def test_programs_that_depend_on_each_other_go_wrong(monkeypatch):
    _count_up[(8,)](in_order := torch.zeros(9))
    backends.select("triton", monkeypatch)
    _count_up[(8,)](shuffled := torch.zeros(9))
    assert in_order.tolist() == [*range(9)] != shuffled.tolist()


def test_a_shuffled_grid_runs_each_program_once(monkeypatch):
    backends.select("triton", monkeypatch)
    _mark[(2, 3, 4)](visits := torch.zeros(24))
    assert visits.tolist() == [1] * 24


def test_scratch_that_is_read_before_it_is_written_gives_nan(monkeypatch):
    with monkeypatch.context() as patch:
        backends.select("triton", patch)
        scratch = torch.zeros(1).new_empty(8)
        total = torch.zeros(1)
        scratch[:7] = 1
        _sum_without_other[(1,)](scratch, total, 8)
        assert total.isnan()
        assert torch.empty(1, dtype=torch.int32) == 2**31 - 1
    assert not torch.are_deterministic_algorithms_enabled()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_a_masked_load_without_other_gives_nan(monkeypatch, dtype):
    x = torch.ones(8, dtype=dtype)
    plain = torch.zeros(1)
    poisoned = torch.zeros(1)
    _sum_without_other[(1,)](x, plain, 5)
    backends.select("triton", monkeypatch)
    _sum_without_other[(1,)](x, poisoned, 5)
    assert plain == 5
    assert poisoned.isnan()


def test_a_row_that_an_operation_leaves_out_does_not_keep_its_last_result(monkeypatch):
    backends.select("triton", monkeypatch)
    kernels = triton_kernels(torch.device("cpu"))
    gate_up = torch.randn(3, 8)
    out = torch.zeros(3, 4)
    kernels.rowwise.glu(gate_up, out)
    sound = decoder.glu

    def without_last_row(gate, up, out, gating):
        sound(gate[:-1], up[:-1], out[:-1], gating)

    monkeypatch.setattr(decoder, "glu", without_last_row)
    kernels.rowwise.glu(gate_up, out)
    assert out.isnan().all(1).tolist() == [False, False, True]
