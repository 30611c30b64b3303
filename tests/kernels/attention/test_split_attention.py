"""GPU attention over long contexts: its work list, its splits, and the same bits in any batch."""

import random

import numpy as np
import pytest
import torch

from dovetail_kernels.backends import new_kernels
from dovetail_kernels.gpu.attention.work_list import Tiling, items_offset
from dovetail_kernels.interface.attention import Heads, PagedBatch, StepShape
from tests import backends
from tests.kernels.tensors import FP32_ERROR, blank, roundoff

H100_PROGRAMS = 8 * 132


@pytest.fixture
def triton_kernels(monkeypatch):
    device = torch.device(backends.select("triton", monkeypatch))

    def build(batch_invariant=False, programs=H100_PROGRAMS):
        kernels = new_kernels(device, 1, batch_invariant)
        kernels.attention.programs = programs
        return kernels

    return build


class Context:
    """One long sequence in shuffled pages. Any run of its positions can stand for a sequence."""

    def __init__(self, kernels, heads, dtype, length):
        size = kernels.attention.page_size
        device = kernels.device
        self.heads = heads
        self.qkv = torch.randn(length, heads.fused_width).to(device, dtype)
        parts = self.qkv.view(length, -1, heads.dim).split([heads.query, heads.kv, heads.kv], 1)
        self.queries, self.keys, self.values = parts
        self.pages = torch.randperm(length // size, dtype=torch.int32).to(device)
        self.cache = kernels.attention.new_cache(len(self.pages), heads, dtype)
        for stored, rows in [(self.cache.keys, self.keys), (self.cache.values, self.values)]:
            stored[self.pages] = rows.unflatten(0, (-1, size)).transpose(1, 2)

    def attend(self, kernels, runs, window=None, padding=0):
        positions = [position for run in runs for position in run] + [-1] * padding
        starts, counts = np.array([(run.start, len(run)) for run in runs]).T
        step = StepShape(starts, counts, len(positions), len(runs) + padding)
        work = kernels.attention.plan(step, self.cache, window)
        at, work = kernels.runtime.upload([np.array(positions, np.int32), work])
        batch = PagedBatch(at, torch.zeros_like(at), self.pages, work)
        out = blank(self.qkv, len(positions), self.heads.query * self.heads.dim)
        kernels.attention.attend(self.qkv[positions], batch, self.cache, window, out)
        return out.cpu()

    def assert_matches_dense_attention(self, out, runs, window=None):
        """An average of many values is small, so the tolerance follows each row's own size."""
        positions = [position for run in runs for position in run]
        for row, position in zip(out, positions, strict=True):
            seen = slice(max(position + 1 - window, 0) if window else 0, position + 1)
            q = self.queries[position].double().unflatten(0, (self.heads.kv, -1))
            k = self.keys[seen].double()
            v = self.values[seen].double()
            weights = (torch.einsum("hgd,thd->hgt", q, k) / self.heads.dim**0.5).softmax(-1)
            expected = torch.einsum("hgt,thd->hgd", weights, v).flatten().cpu()
            error = roundoff(out.dtype) + FP32_ERROR
            size = float(expected.square().mean().sqrt())
            torch.testing.assert_close(row.double(), expected, rtol=error, atol=3 * error * size)


def planned_items(kernels, heads, chunks, rows=None, max_sequences=256, window=None):
    """The bounds of each row's parts, and the items as rows of first row, tokens, split, splits."""
    starts, counts = np.array(chunks).T
    step = StepShape(starts, counts, rows or int(counts.sum()), max_sequences)
    cache = kernels.attention.new_cache(1, heads, torch.bfloat16)
    work = kernels.attention.plan(step, cache, window)
    return work[: step.rows + 1], work[items_offset(step.rows) :].reshape(-1, 4)


@pytest.mark.parametrize(
    ("batch_invariant", "window"),
    [
        (False, 700),
        (True, None),
        pytest.param(False, None, marks=pytest.mark.slow),
        pytest.param(True, 700, marks=pytest.mark.slow),
    ],
)
def test_a_padded_step_with_split_contexts_matches_dense_attention(
    triton_kernels, batch_invariant, window
):
    kernels = triton_kernels(batch_invariant, programs=24)
    context = Context(kernels, Heads(6, 2, 16), backends.DTYPES["triton"][0], 1216)
    runs = [range(1020, 1024), range(1215, 1216), range(1012, 1034), range(1)]
    out = context.attend(kernels, runs, window, padding=3)
    context.assert_matches_dense_attention(out[:-3], runs, window)
    assert not out[-3:].any()


@pytest.mark.slow
@pytest.mark.parametrize("batch_invariant", [False, True])
@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16], ids=str)
def test_32768_tokens_at_head_size_128_match_dense_attention(triton_kernels, batch_invariant, half):
    kernels = triton_kernels(batch_invariant)
    heads = Heads(32, 8, 128) if backends.ON_GPU else Heads(4, 1, 128)
    context = Context(kernels, heads, half, 32768)
    runs = [range(32767, 32768), range(32751, 32768)]
    context.assert_matches_dense_attention(context.attend(kernels, runs), runs)


def rows_in_several_steps(triton_kernels, batch_invariant, heads, dtype, window):
    """Positions 1534 to 1537, which straddle two spans, as each kind of step computes them."""
    context = Context(triton_kernels(), heads, dtype, 1552)

    def attend(programs, *runs):
        out = context.attend(triton_kernels(batch_invariant, programs), runs, window)
        positions = [position for run in runs for position in run]
        return out[[positions.index(position) for position in range(1534, 1538)]]

    return {
        "decode": attend(H100_PROGRAMS, *(range(p, p + 1) for p in range(1534, 1538))),
        "draft": attend(2, range(1534, 1538)),
        "prompt": attend(1, range(1521, 1545)),
        "chunks in a batch": attend(3, range(9), range(1535, 1540), range(1527, 1535)),
    }


@pytest.mark.parametrize(
    ("heads", "dtype_index", "window"),
    [
        (Heads(4, 1, 16), 0, None),
        (Heads(3, 1, 16), 0, 1023),
        pytest.param(Heads(4, 1, 128), 1, 530, marks=pytest.mark.slow),
        pytest.param(Heads(2, 2, 16), 0, 20, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_with_batch_invariant_a_row_has_the_same_bits_in_any_step(
    triton_kernels, heads, dtype_index, window
):
    dtype = backends.DTYPES["triton"][dtype_index]
    steps = rows_in_several_steps(triton_kernels, True, heads, dtype, window)
    assert [name for name, rows in steps.items() if not torch.equal(rows, steps["decode"])] == []


def test_without_batch_invariant_the_same_steps_differ_in_their_last_bits(triton_kernels):
    dtype = backends.DTYPES["triton"][0]
    steps = rows_in_several_steps(triton_kernels, False, Heads(4, 1, 16), dtype, 1023)
    assert not torch.equal(steps["decode"], steps["prompt"])


def test_a_short_chunk_with_a_long_context_fills_the_gpu(triton_kernels):
    heads = Heads(32, 8, 128)
    _, items = planned_items(triton_kernels(), heads, [(30_000, 33)])
    tiles = {(row, tokens) for row, tokens, _, _ in items.tolist() if tokens}
    assert tiles == {(0, 16), (16, 16), (32, 1)}
    assert np.count_nonzero(items[:, 1]) * heads.kv >= 4 * 132


def test_decode_rows_behind_a_draft_and_a_prompt_are_split_like_those_before(triton_kernels):
    chunks = [(4000, 1), (4000, 5), (0, 200), (4000, 1)]
    _, items = planned_items(triton_kernels(), Heads(32, 8, 128), chunks)
    first, last = (items[(items[:, 0] == row) & (items[:, 1] == 1)] for row in (0, 206))
    assert len(first) == len(last) > 8


@pytest.mark.parametrize("batch_invariant", [False, True])
def test_any_step_fits_the_grid_and_the_scratch_memory_of_its_bucket(
    triton_kernels, batch_invariant
):
    """A graph's grid and scratch memory are fixed, so a step past them would corrupt memory."""
    draw = random.Random(0)
    for _ in range(300):
        programs = draw.choice([1, 24, H100_PROGRAMS])
        most = draw.choice([1, 3, 40])
        kernels = triton_kernels(batch_invariant, programs)
        heads = draw.choice([Heads(32, 8, 128), Heads(7, 1, 64), Heads(2, 2, 256), Heads(80, 1, 8)])
        chunks = [
            (draw.randrange(draw.choice([1, 600, 130_000])), draw.choice([1, 1, 2, 16, 17, 65]))
            for _ in range(draw.randint(1, most))
        ]
        tokens = sum(count for _, count in chunks)
        rows = tokens + draw.choice([0, 1, 30])
        window = draw.choice([None, 1, 4096])
        bounds, items = planned_items(kernels, heads, chunks, rows, most, window)
        assert len(items) == len(planned_items(kernels, heads, [(0, 1)], rows, most)[1])
        assert bounds[-1] <= Tiling(heads, 2, programs, batch_invariant).max_parts(rows)
        splits_of = [[] for _ in range(rows)]
        for first, count, split, _ in items.tolist():
            for row in range(first, first + count):
                splits_of[row].append(split)
        expected = [[*range(max(parts, 1))] for parts in np.diff(bounds)[:tokens]]
        assert splits_of == expected + [[]] * (rows - tokens)
