"""What images ask of attention: two-way runs, a tower's far horizon, and other rotary positions."""

from dataclasses import replace

import pytest
import torch

from dovetail_kernels.backends import new_kernels
from dovetail_kernels.cpu.backend import cpu_kernels
from dovetail_kernels.interface.attention import Heads, Rotary, plan_batch
from dovetail_kernels.reference import attention as reference
from tests.kernels.attention.test_attention import rotary_for, spoil
from tests.kernels.tensors import activations, assert_matches, blank, roundoff, rounds_attention


class Prompt:
    """One sequence, in which each of `runs` sees itself to its end. Any chunk can stand for one."""

    def __init__(self, kernels, heads, dtype, length, runs=(), window=None):
        self.heads = heads
        self.dtype = dtype
        self.window = window
        self.qkv = activations(kernels, dtype, length, heads.fused_width)
        self.horizons = torch.arange(length, dtype=torch.int32, device=kernels.device)
        for run in runs:
            self.horizons[run.start : run.stop] = run[-1]

    def attend(self, kernels, chunks, two_way=True):
        """Each chunk has pages of its own. They hold NaN wherever it may not read."""
        attention = kernels.attention
        pages_each = len(self.qkv) // attention.page_size + 1
        pages = torch.randperm(pages_each * len(chunks), dtype=torch.int32).to(kernels.device)
        cache = attention.new_cache(len(pages), self.heads, self.dtype)
        spoil(cache)
        placed = [(index * pages_each, chunk) for index, chunk in enumerate(chunks)]
        for first_page, chunk in placed:
            oldest = max(chunk.start + 1 - (self.window or len(self.qkv)), 0)
            first = oldest // attention.page_size * attention.page_size
            written = range(first, int(self.horizons[chunk[-1]]) + 1)
            batch = plan_batch(attention, cache, pages, [(first_page, written)])
            attention.rope_and_cache(self.qkv[written], Rotary(None), batch, cache)
        rows = [position for chunk in chunks for position in chunk]
        batch = plan_batch(attention, cache, pages, placed, self.window)
        if two_way:
            batch = replace(batch, last_positions=self.horizons[rows])
        out = blank(self.qkv, len(rows), self.heads.query * self.heads.dim)
        qkv = self.qkv[rows]
        kernels.runtime.capture(lambda: attention.attend(qkv, batch, cache, self.window, out))()
        return rows, out

    def expected(self, kernels):
        queries, keys, values = reference.rope(self.qkv, self.heads, Rotary(None))
        return reference.causal(
            queries,
            keys.to(self.dtype),
            values.to(self.dtype),
            self.window,
            rounded=rounds_attention(kernels, self.dtype, self.heads.dim),
            horizons=self.horizons,
        )


RUNS = [range(3, 9), range(9, 12), range(40, 150)]
"""Two runs touch. The last one crosses pages, blocks and a span, and is longer than the window."""
CHUNKS = [range(159, 160), range(30, 45), range(5, 10), range(140, 155), range(70, 71)]


@pytest.mark.parametrize(
    ("heads", "window", "cache_dtype"),
    [
        (Heads(3, 1, 16), 37, torch.bfloat16),
        (Heads(1, 1, 72), None, torch.float32),
        pytest.param(Heads(4, 2, 256), 100, torch.float16, marks=pytest.mark.slow),
        pytest.param(Heads(25, 1, 8), 1, torch.float32, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_two_way_runs_match_dense_attention_in_any_chunks(kernels, heads, window, cache_dtype):
    prompt = Prompt(kernels, heads, cache_dtype, 160, RUNS, window)
    _, whole = prompt.attend(kernels, [range(160)])
    assert_matches(whole, prompt.expected(kernels), roundoff(cache_dtype))
    rows, chunked = prompt.attend(kernels, CHUNKS)
    assert torch.equal(chunked, whole[rows])

    _, causal = prompt.attend(kernels, [range(160)], two_way=False)
    sees_ahead = prompt.horizons.cpu() > torch.arange(160)
    assert torch.equal((causal != whole).any(1).cpu(), sees_ahead)


def test_two_way_runs_in_an_fp8_cache_have_the_same_bits_in_any_chunks(device):
    kernels = new_kernels(torch.device(device), threads=2, kv_cache_dtype="fp8")
    prompt = Prompt(kernels, Heads(2, 1, 32), torch.bfloat16, 160, RUNS, window=37)
    _, whole = prompt.attend(kernels, [range(160)])
    rows, chunked = prompt.attend(kernels, CHUNKS)
    assert torch.equal(chunked, whole[rows])


@pytest.mark.parametrize("window", [None, 512])
def test_threads_that_share_a_long_run_give_the_bits_of_one_thread(window):
    """The run lies in three segments, and the few rows of each chunk are shared among threads."""
    kernels = cpu_kernels(1)
    prompt = Prompt(kernels, Heads(4, 1, 40), torch.bfloat16, 1640, [range(500, 1620)], window)
    _, whole = prompt.attend(kernels, [range(1640)])
    assert_matches(whole, prompt.expected(kernels), roundoff(torch.bfloat16))
    for threads, chunk in [(2, range(1100, 1101)), (3, range(498, 502)), (5, range(1618, 1622))]:
        rows, shared = prompt.attend(cpu_kernels(threads), [chunk])
        assert torch.equal(shared, whole[rows])


@pytest.mark.parametrize(
    ("dim", "length"), [(72, 530), pytest.param(64, 65_536, marks=pytest.mark.slow)]
)
def test_blocks_of_a_tower_see_all_keys_in_pages_that_are_never_fp8(backend, device, dim, length):
    if backend == "triton" and device == "cpu":
        length = min(length, 2600)  # The interpreter is slow, and this reaches the long spans.
    kernels = new_kernels(torch.device(device), threads=2, kv_cache_dtype="fp8")
    attention = kernels.attention
    heads = Heads(1, 1, dim)
    dtype = torch.bfloat16
    qkv = activations(kernels, dtype, length, heads.fused_width)
    pages = torch.arange(length // attention.page_size + 1, dtype=torch.int32, device=device)
    cache = attention.new_cache(len(pages), heads, dtype, quantised=False)
    assert cache.scales is None
    spoil(cache)
    everything = plan_batch(attention, cache, pages, [(0, range(length))])
    attention.rope_and_cache(qkv, Rotary(None), everything, cache)

    def attend(rows):
        batch = plan_batch(attention, cache, pages, [(0, rows)], horizon=length - 1)
        out = blank(qkv, len(rows), dim)
        attention.attend(qkv[rows], batch, cache, None, out)
        return out

    queries, keys, values = reference.rope(qkv, heads, Rotary(None))
    rounded = rounds_attention(kernels, dtype, dim)
    expected = reference.bidirectional(
        queries[:40], keys.to(dtype), values.to(dtype), rounded=rounded
    )
    block = attend(range(40))
    # A mean of many values is small, so the tolerance follows its size.
    size = float(expected.square().mean().sqrt())
    assert_matches(block.float() / size, expected / size, 4 * roundoff(dtype))
    assert torch.equal(attend(range(37, 40)), block[37:])


def test_a_horizon_before_a_row_is_refused(kernels):
    cache = kernels.attention.new_cache(1, Heads(1, 1, 16), torch.float32)
    pages = torch.zeros(1, dtype=torch.int32, device=kernels.device)
    with pytest.raises(ValueError, match="A row at 4 cannot have its horizon at 3"):
        plan_batch(kernels.attention, cache, pages, [(0, range(5))], horizon=3)


def test_rope_positions_choose_the_angles_but_not_the_slots(kernels, dtype):
    attention = kernels.attention
    heads = Heads(2, 1, 24)
    rotary = rotary_for(kernels, heads, norms=True)
    entries = torch.randint(1024, (21,), dtype=torch.int32).to(kernels.device)
    qkv = activations(kernels, dtype, 21, heads.fused_width)
    pages = torch.arange(2, dtype=torch.int32, device=kernels.device)

    def written(rotary, rope_positions):
        cache = attention.new_cache(2, heads, dtype)
        spoil(cache)
        batch = plan_batch(attention, cache, pages, [(0, range(21))])
        rows = qkv.clone()
        attention.rope_and_cache(rows, rotary, replace(batch, rope_positions=rope_positions), cache)
        return [tensor.view(torch.uint8) for tensor in (rows, cache.keys, cache.values)]

    gathered = written(replace(rotary, table=rotary.table[entries]), None)
    assert all(map(torch.equal, written(rotary, entries), gathered))
    assert not torch.equal(written(rotary, None)[1], gathered[1])
