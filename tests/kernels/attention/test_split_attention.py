"""GPU attention over long contexts: the same bits from any tile, split or not, in any batch."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from dovetail_kernels.gpu.arrivals import ArrivalCounters
from dovetail_kernels.gpu.attention.backend import TritonAttention
from dovetail_kernels.gpu.attention.problem import AttentionProblem
from dovetail_kernels.gpu.attention.work_list import ITEM_WIDTH, NUM_SPLITS
from dovetail_kernels.gpu.tuning.check import faults_on_sample
from dovetail_kernels.gpu.tuning.tiles import tile_for
from dovetail_kernels.interface.attention import Heads, PagedBatch, Rotary, StepShape, plan_batch
from tests import backends
from tests.kernels.tensors import FP32_ERROR, blank, roundoff

DTYPES = backends.DTYPES["triton"]


@pytest.fixture
def device(monkeypatch):
    return torch.device(backends.select("triton", monkeypatch))


def attention_with(device, tile_rows, multiprocessors=132, kv_cache_dtype="auto", **changes):
    """Attention that gives every step the default tile for `tile_rows`."""

    def tile(problem, rows):
        return tile_for(problem.default_tiles, tile_rows)._replace(**changes)

    runtime = SimpleNamespace(device=device, multiprocessors=multiprocessors)
    return TritonAttention(
        runtime, SimpleNamespace(tile=tile), ArrivalCounters(device), kv_cache_dtype
    )


class Context:
    """One long sequence in shuffled pages. Any run of its positions can stand for a sequence."""

    def __init__(self, device, heads, dtype, length, window=None, sinks=False):
        attention = attention_with(device, 1)
        size = attention.page_size
        self.heads = heads
        self.window = window
        self.sinks = torch.randn(heads.query, device=device) + 6 if sinks else None
        self.qkv = torch.randn(length, heads.fused_width).to(device, dtype)
        parts = self.qkv.view(length, -1, heads.dim).split([heads.query, heads.kv, heads.kv], 1)
        self.queries, self.keys, self.values = parts
        self.pages = torch.randperm(length // size, dtype=torch.int32).to(device)
        self.cache = attention.new_cache(len(self.pages), heads, dtype)
        for stored, rows in [(self.cache.keys, self.keys), (self.cache.values, self.values)]:
            stored[self.pages] = rows.unflatten(0, (-1, size)).transpose(1, 2)

    def attend(self, attention, runs, padding=0, planned_ahead=0, split=None, horizons=None):
        """`split` says whether the plan must split some tile. The plan ignores `horizons`."""
        positions = [position for run in runs for position in run] + [-1] * padding
        starts, counts = np.array([(run.start + planned_ahead, len(run)) for run in runs]).T
        step = StepShape(starts, counts, len(positions), len(runs))
        work = attention.plan(step, self.cache, self.window)
        assert split in (None, work.reshape(-1, ITEM_WIDTH)[:, NUM_SPLITS].max() > 1)
        at = self.pages.new_tensor(positions)
        batch = PagedBatch(at, torch.zeros_like(at), self.pages, self.pages.new_tensor(work))
        if horizons is not None:
            batch = replace(batch, last_positions=horizons[positions])
        out = blank(self.qkv, len(positions), self.heads.query * self.heads.dim)
        attention.attend(self.qkv[positions], batch, self.cache, self.window, out, sinks=self.sinks)
        return out.cpu()

    def assert_matches_dense_attention(self, out, runs, horizons=None):
        """An average of many values is small, so the tolerance follows each row's own size."""
        positions = [position for run in runs for position in run]
        for row, position in zip(out, positions, strict=True):
            horizon = position if horizons is None else int(horizons[position])
            seen = slice(max(position + 1 - self.window, 0) if self.window else 0, horizon + 1)
            q = self.queries[position].double().unflatten(0, (self.heads.kv, -1))
            k = self.keys[seen].double()
            v = self.values[seen].double()
            weights = (torch.einsum("hgd,thd->hgt", q, k) / self.heads.dim**0.5).exp()
            total = weights.sum(-1, keepdim=True)
            if self.sinks is not None:
                total += self.sinks.double().exp().view_as(total)
            expected = torch.einsum("hgt,thd->hgd", weights / total, v).flatten().cpu()
            error = roundoff(out.dtype) + FP32_ERROR
            size = float(expected.square().mean().sqrt())
            torch.testing.assert_close(row.double(), expected, rtol=error, atol=3 * error * size)


@pytest.mark.parametrize(
    ("window", "sinks"), [(700, True), pytest.param(None, False, marks=pytest.mark.slow)]
)
def test_a_padded_step_with_split_contexts_matches_dense_attention(device, window, sinks):
    context = Context(device, Heads(6, 2, 16), DTYPES[0], 1216, window, sinks)
    runs = [range(1020, 1024), range(1215, 1216), range(1012, 1040), range(1)]
    out = context.attend(attention_with(device, 256, 24), runs, padding=19, split=True)
    context.assert_matches_dense_attention(out[:-19], runs)
    assert not out[-19:].any()


@pytest.mark.slow
@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16], ids=str)
def test_32768_tokens_at_head_size_128_match_dense_attention(device, half):
    heads = Heads(32, 8, 128) if backends.ON_GPU else Heads(4, 1, 128)
    context = Context(device, heads, half, 32768)
    runs = [range(32767, 32768), range(32751, 32768)]
    out = context.attend(attention_with(device, 256), runs, split=True)
    context.assert_matches_dense_attention(out, runs)


def slow(*case):
    return pytest.param(*case, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("heads", "dtype", "window", "border"),
    [
        (Heads(4, 1, 16), DTYPES[0], None, 2560),
        (Heads(3, 1, 16), torch.bfloat16, 1023, 1536),
        slow(Heads(4, 1, 16), DTYPES[0], 2100, 2560),
        slow(Heads(4, 1, 16), DTYPES[0], None, 2048),
        slow(Heads(2, 2, 16), DTYPES[0], 1100, 1536),
        slow(Heads(8, 1, 64), torch.bfloat16, None, 2560),
        slow(Heads(1, 1, 80), torch.float16, None, 1536),
        slow(Heads(4, 1, 128), torch.bfloat16, None, 2560),
        slow(Heads(4, 1, 256), torch.bfloat16, 1024, 1536),
        slow(Heads(8, 1, 512), torch.bfloat16, None, 1152),
    ],
    ids=str,
)
def test_a_row_has_the_same_bits_in_any_step(device, heads, dtype, window, border):
    """The two rows lie on either side of a span's border."""
    context = Context(device, heads, dtype, border + 32, window, sinks=True)
    last = range(border - 1, border)
    first = range(border, border + 1)

    def rows(attention, runs, split):
        out = context.attend(attention, runs, split=split)
        positions = [position for run in runs for position in run]
        return out[[positions.index(last[0]), positions.index(first[0])]]

    short_prompt = [range(border - 12, border + 3)]
    chunks = [range(9), range(border, border + 6), range(border - 2, border)]
    decode = rows(attention_with(device, 1), [last, first], split=True)
    context.assert_matches_dense_attention(decode, [last, first])
    steps = {
        "draft": rows(
            attention_with(device, 1, split_k=False), [range(border - 1, border + 1)], False
        ),
        "prompt": rows(attention_with(device, 8192, split_k=False), short_prompt, False),
        "split prompt": rows(attention_with(device, 256), short_prompt, True),
        "chunks in a batch": rows(attention_with(device, 256, 8 * heads.kv), chunks, True),
    }
    assert [name for name, found in steps.items() if not torch.equal(found, decode)] == []


@pytest.mark.parametrize(("window", "start"), [(512, 700), slow(None, 1900), slow(2100, 2500)])
def test_a_plan_for_causal_rows_covers_a_long_two_way_run(device, window, start):
    """One tile has rows before the run and in it, and another has rows in it and after it."""
    stop = start + 1120
    context = Context(device, Heads(2, 1, 16), DTYPES[0], stop // 16 * 16 + 32, window, sinks=True)
    horizons = torch.arange(len(context.qkv), dtype=torch.int32, device=device)
    horizons[start:stop] = stop - 1
    runs = [range(start - 5, start + 6), range(stop - 2, stop + 2)]
    split = context.attend(attention_with(device, 256), runs, 3, split=True, horizons=horizons)
    assert not split[-3:].any()
    context.assert_matches_dense_attention(split[:-3], runs, horizons)
    unsplit = attention_with(device, 1, split_k=False)
    assert torch.equal(context.attend(unsplit, runs, horizons=horizons), split[:-3])
    causal = context.attend(unsplit, [range(start - 5, start), range(stop, stop + 2)])
    assert torch.equal(causal, split[[0, 1, 2, 3, 4, 13, 14]])


def test_padding_does_not_take_its_rope_position_for_an_index(device):
    """So far an entry would be outside the process's memory."""
    context = Context(device, Heads(1, 1, 16), DTYPES[0], 16)
    positions = context.pages.new_tensor([0, -1, -1])
    entries = context.pages.new_tensor([1, 2**26, -(2**26)])
    batch = PagedBatch(positions, positions * 0, context.pages, rope_positions=entries)
    table = torch.zeros(2, 16, device=device)
    table[1, :8] = -1  # This entry is half a turn.
    qkv = context.qkv[:3].clone()
    attention_with(device, 1).rope_and_cache(qkv, Rotary(table), batch, context.cache)
    assert torch.equal(qkv[0, :16], -context.qkv[0, :16])
    assert torch.equal(qkv[1:], context.qkv[1:3])


def test_other_blocks_of_keys_would_give_other_bits(device):
    context = Context(device, Heads(4, 1, 16), DTYPES[0], 256)
    usual = context.attend(attention_with(device, 1), [range(252, 256)])
    halved = context.attend(attention_with(device, 1, block_n=32), [range(252, 256)])
    assert not torch.equal(usual, halved)


@pytest.mark.parametrize(
    ("window", "start"), [(None, 630), (400, 650), slow(None, 2550), slow(2100, 2730)]
)
def test_positions_below_those_that_were_planned_give_the_same_bits(device, window, start):
    """The host counts a span too many. With a window, it misses the span in which that starts."""
    context = Context(device, Heads(4, 1, 16), DTYPES[0], start // 16 * 16 + 32, window)
    attention = attention_with(device, 1)
    runs = [range(start, start + 3)]
    exact = context.attend(attention, runs, split=True)
    assert torch.equal(context.attend(attention, runs, planned_ahead=16, split=True), exact)
    assert torch.equal(context.attend(attention, runs, planned_ahead=2000, split=True), exact)


@pytest.mark.slow
def test_every_candidate_gives_the_plain_tiles_bits_on_the_tuners_sample(device):
    heads = Heads(32, 8, 128) if backends.ON_GPU else Heads(4, 1, 16)
    programs = 264 if backends.ON_GPU else 32
    problem = AttentionProblem(heads, torch.bfloat16, device, programs, ArrivalCounters(device))
    run = problem.sample(24)
    assert run(problem.plain_tile).isfinite().all()
    tiles = [tile for tile in problem.candidates(24) if backends.ON_GPU or tile.num_stages == 3]
    faults = faults_on_sample(run, problem.plain_tile, tiles)
    assert [fault for fault in faults.values() if not fault.too_large] == []


@pytest.mark.parametrize("scale", [0.0, -1.0, float("nan")])
def test_a_scale_that_is_not_positive_is_refused(device, scale):
    context = Context(device, Heads(1, 1, 16), DTYPES[0], 16)
    attention = attention_with(device, 1)
    batch = plan_batch(attention, context.cache, context.pages, [(0, range(16))])
    with pytest.raises(ValueError, match="must be positive"):
        attention.attend(context.qkv, batch, context.cache, None, blank(context.qkv, 16, 16), scale)
