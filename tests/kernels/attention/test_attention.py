"""Rotary, the cache write and paged attention together, against dense float64 attention."""

import pytest
import torch

from dovetail_kernels.cpu.backend import cpu_kernels
from dovetail_kernels.interface.attention import Heads, Rotary, plan_batch
from dovetail_kernels.interface.rowwise import Norm
from dovetail_kernels.reference import attention as reference
from tests.kernels.tensors import (
    activations,
    assert_matches,
    assert_matches_but_for_ties,
    blank,
    roundoff,
    rounds_attention,
)

DTYPES = [torch.bfloat16, torch.float16, torch.float32]

# Each step gives how many tokens each of three sequences advances by. Both cross pages and tiles,
# and the long ones also cross a span of 128 keys.
LONG_STEPS = [(1, 131, 17), (1, 1, 50), (0, 35, 1), (1, 1, 1), (0, 1, 0)]
SHORT_STEPS = [(1, 33, 3), (1, 1, 5), (0, 9, 1), (1, 1, 1), (0, 1, 0)]


def rotary_for(kernels, heads, rope=True, norms=False):
    angles = torch.rand(1024, heads.dim // 2, device=kernels.device) * 6
    table = torch.cat([angles.cos(), angles.sin()], dim=1) if rope else None
    if not norms:
        return Rotary(table)
    # A large `eps` makes a missing one show.
    query_norm = Norm(torch.rand(heads.dim, device=kernels.device) + 0.5, eps=0.5)
    key_norm = Norm(torch.rand(heads.dim, device=kernels.device) + 0.5, eps=0.5)
    return Rotary(table, query_norm, key_norm)


def sequences_for(kernels, dtype, heads, steps):
    lengths = [sum(counts) for counts in zip(*steps, strict=True)]
    return [activations(kernels, dtype, length, heads.fused_width) for length in lengths]


def spoil(cache, pages=slice(None)):
    """A byte with every bit set is an FP8 NaN, and so are two or four of them in a wider float."""
    for stored in (cache.keys, cache.values, cache.scales):
        if stored is not None:
            stored.view(torch.uint8)[pages] = 0xFF


def attend_in_steps(
    kernels, dtype, heads, rotary, window, sequences, steps, scale=None, slots=None, free=None
):
    """Feed whole sequences through shuffled pages, full of NaN to begin with.

    The page table has a row for each slot, and `slots` gives each sequence's. Before each step,
    `free(cache, entries)` gets the table's entries for a sequence's pages behind the window.
    """
    slots = slots or range(len(sequences))
    row_length = max(-(-len(qkv) // kernels.attention.page_size) for qkv in sequences)
    pages = torch.randperm((max(slots) + 1) * row_length, dtype=torch.int32).to(kernels.device)
    cache = kernels.attention.new_cache(len(pages), heads, dtype)
    spoil(cache)
    done = [0] * len(sequences)
    outputs = [[] for _ in sequences]
    for counts in steps:
        if free:
            for slot, position in zip(slots, done, strict=True):
                behind = max(position + 1 - window, 0) // kernels.attention.page_size
                free(cache, pages[slot * row_length :][:behind])
        rows = [(s, done[s] + i) for s, count in enumerate(counts) for i in range(count)]
        runs = zip(slots, done, counts, strict=True)
        chunks = [(slot * row_length, range(p, p + count)) for slot, p, count in runs if count]
        batch = plan_batch(kernels.attention, cache, pages, chunks, window)
        qkv = torch.stack([sequences[s][p] for s, p in rows])
        out = blank(qkv, len(rows), heads.query * heads.dim)
        kernels.attention.rope_and_cache(qkv, rotary, batch, cache)
        kernels.attention.attend(qkv, batch, cache, window, out, scale)
        for (s, _), row in zip(rows, out, strict=True):
            outputs[s].append(row)
            done[s] += 1
    return [torch.stack(rows) for rows in outputs]


def dense_attention(kernels, dtype, qkv, heads, rotary, window, scale=None, sinks=None):
    """The reference, which rounds what this back end rounds for a cache of `dtype`."""
    queries, keys, values = reference.rope(qkv, heads, rotary)
    return reference.causal(
        queries.to(qkv.dtype),
        keys.to(dtype),
        values.to(dtype),
        window,
        scale,
        sinks,
        rounded=rounds_attention(kernels, dtype, heads.dim),
    )


def mixed_cases(name, heads, window, options, steps, quick_dtype):
    """One quick case, and slow ones with the long steps in every type."""
    yield pytest.param(heads, window, options, steps, quick_dtype, id=name)
    for dtype in DTYPES:
        if steps is not LONG_STEPS or dtype != quick_dtype:
            yield pytest.param(
                heads,
                window,
                options,
                LONG_STEPS,
                dtype,
                id=f"{name}-{dtype}",
                marks=pytest.mark.slow,
            )


@pytest.mark.parametrize(
    ("heads", "window", "options", "steps", "cache_dtype"),
    [
        *mixed_cases("group-3", Heads(3, 1, 64), None, {}, LONG_STEPS, torch.bfloat16),
        *mixed_cases("norms", Heads(2, 2, 24), 5, {"norms": True}, SHORT_STEPS, torch.float32),
        *mixed_cases("no-rope", Heads(14, 2, 6), 40, {"rope": False}, SHORT_STEPS, torch.bfloat16),
        *mixed_cases("group-25", Heads(25, 1, 8), 1, {}, SHORT_STEPS, torch.float32),
        *mixed_cases("dim-256", Heads(1, 1, 256), 130, {}, LONG_STEPS, torch.float32),
        *mixed_cases("dim-128", Heads(4, 1, 128), None, {}, SHORT_STEPS, torch.float16),
    ],
)
def test_mixed_prefill_chunks_and_decode_rows_match_dense_attention(
    kernels, heads, window, options, steps, cache_dtype
):
    rotary = rotary_for(kernels, heads, **options)
    sequences = sequences_for(kernels, cache_dtype, heads, steps)
    outputs = attend_in_steps(kernels, cache_dtype, heads, rotary, window, sequences, steps)
    for qkv, out in zip(sequences, outputs, strict=True):
        expected = dense_attention(kernels, cache_dtype, qkv, heads, rotary, window)
        # Triton rounds the softmax weights too. On any back end, a key that is nearly halfway
        # between two 16-bit values can be rounded the other way than the reference's.
        assert_matches(out, expected, roundoff(cache_dtype))


@pytest.mark.parametrize(
    ("scale", "cache_dtype"), [(1 / 64, torch.float16), (0.4, torch.bfloat16), (1, torch.float32)]
)
def test_a_given_scale_replaces_the_default(kernels, scale, cache_dtype):
    heads = Heads(2, 1, 16)
    rotary = Rotary(None)
    steps = [(20,), (1,)]
    (qkv,) = sequences_for(kernels, cache_dtype, heads, steps)
    qkv.copy_(qkv.to(cache_dtype))  # The cache then stores keys and values exactly.
    (out,) = attend_in_steps(kernels, cache_dtype, heads, rotary, None, [qkv], steps, scale)
    expected = dense_attention(kernels, cache_dtype, qkv, heads, rotary, None, scale)
    if rounds_attention(kernels, cache_dtype, heads.dim):
        assert_matches_but_for_ties(out, expected)
    else:
        assert_matches(out, expected, roundoff(out.dtype))  # Triton rounds the softmax weights.


def test_sequences_may_hold_their_slots_in_any_order(kernels):
    heads = Heads(2, 1, 16)
    rotary = Rotary(None)
    steps = [(3, 40, 2, 5), (1, 1, 9, 4), (1, 1, 1, 1)]
    sequences = sequences_for(kernels, torch.float32, heads, steps)
    outputs = attend_in_steps(
        kernels, torch.float32, heads, rotary, None, sequences, steps, slots=[5, 0, 3, 1]
    )
    for qkv, out in zip(sequences, outputs, strict=True):
        assert_matches(out, dense_attention(kernels, torch.float32, qkv, heads, rotary, None))


@pytest.mark.parametrize(("window", "poison"), [(1, torch.nan), (33, torch.inf), (70, torch.nan)])
def test_pages_behind_the_window_are_never_read(kernels, window, poison):
    """At positions 96 and 160, a window of 1 or 33 starts exactly at the start of a page."""
    heads = Heads(2, 1, 16)
    rotary = Rotary(None)
    dtype = torch.float32
    steps = [(95, 160), (1, 1), (1, 30), (40, 1), (1, 1)]
    sequences = sequences_for(kernels, dtype, heads, steps)
    freed = set()

    def free(cache, entries):
        """Poison the pages, and point each entry at another poisoned page."""
        freed.update(entries.tolist())
        cache.keys[entries] = poison
        cache.values[entries] = poison
        entries.copy_(entries.roll(1))

    kept = attend_in_steps(kernels, dtype, heads, rotary, window, sequences, steps)
    recycled = attend_in_steps(kernels, dtype, heads, rotary, window, sequences, steps, free=free)
    assert len(freed) >= 5
    for qkv, out, same in zip(sequences, recycled, kept, strict=True):
        assert_matches(out, dense_attention(kernels, dtype, qkv, heads, rotary, window))
        assert torch.equal(out, same)


CPU_FORMS = [
    ("fast", torch.bfloat16),
    ("fast", torch.float16),
    ("fast", torch.float32),
    ("precise", torch.bfloat16),
]
"""`fast` rounds only for a bf16 cache, so with the other types `precise` is the same kernel."""


@pytest.mark.parametrize("window", [None, 37])
@pytest.mark.parametrize(("precision", "dtype"), CPU_FORMS, ids=str)
def test_cpu_attention_is_bit_identical_however_it_is_chunked(precision, dtype, window):
    heads = Heads(6, 2, 40)
    one_thread = cpu_kernels(1, precision)
    three_threads = cpu_kernels(3, precision)
    rotary = rotary_for(one_thread, heads, norms=True)
    sequences = [torch.randn(300, heads.fused_width)]
    (whole,) = attend_in_steps(one_thread, dtype, heads, rotary, window, sequences, [(300,)])
    for steps in ([(1,)] * 300, [(7,), (129,), (164,)]):
        (chunked,) = attend_in_steps(three_threads, dtype, heads, rotary, window, sequences, steps)
        assert torch.equal(chunked, whole)


def test_fast_attention_never_reads_the_stale_partner_of_its_last_value():
    kernels = cpu_kernels(1, "fast")
    heads = Heads(2, 1, 40)
    rotary = Rotary(None)
    qkv = torch.randn(5, heads.fused_width)
    cache = kernels.attention.new_cache(1, heads, torch.bfloat16)
    cache.keys.fill_(torch.inf)
    cache.values.fill_(torch.inf)
    batch = plan_batch(kernels.attention, cache, torch.zeros(1, dtype=torch.int32), [(0, range(5))])
    out = torch.empty(5, 80)
    kernels.attention.rope_and_cache(qkv, rotary, batch, cache)
    kernels.attention.attend(qkv, batch, cache, None, out)
    expected = dense_attention(kernels, torch.bfloat16, qkv, heads, rotary, None)
    assert_matches(out, expected, roundoff(torch.bfloat16))


@pytest.mark.parametrize("window", [None, 600])
@pytest.mark.parametrize(("precision", "dtype"), CPU_FORMS, ids=str)
def test_threads_that_share_a_long_context_give_the_bits_of_one_thread(precision, dtype, window):
    """The context has three segments, so this also holds their merge to the reference."""
    heads = Heads(4, 1, 40)
    rotary = Rotary(None)
    sinks = torch.randn(4) + 3
    qkv = torch.randn(1300, heads.fused_width)
    pages = torch.arange(82, dtype=torch.int32)

    def attend(kernels, rows):
        cache = kernels.attention.new_cache(len(pages), heads, dtype)
        prompt = plan_batch(kernels.attention, cache, pages, [(0, range(1300))])
        kernels.attention.rope_and_cache(qkv, rotary, prompt, cache)
        batch = plan_batch(kernels.attention, cache, pages, [(0, rows)])
        out = torch.empty(len(rows), 160)
        queries = qkv[rows.start : rows.stop]
        kernels.attention.attend(queries, batch, cache, window, out, sinks=sinks)
        return out

    kernels = cpu_kernels(1, precision)
    whole = attend(kernels, range(1300))
    expected = dense_attention(kernels, dtype, qkv, heads, rotary, window, sinks=sinks)
    if rounds_attention(kernels, dtype, heads.dim):
        assert_matches_but_for_ties(whole, expected)
    else:
        assert_matches(whole, expected)
    for threads, rows in [(2, range(1299, 1300)), (3, range(1023, 1025)), (5, range(3, 4))]:
        shared = attend(cpu_kernels(threads, precision), rows)
        assert torch.equal(shared, whole[rows.start : rows.stop])
