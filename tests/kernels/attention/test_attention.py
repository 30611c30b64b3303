"""Rotary, the cache write and paged attention together, against dense float64 attention."""

import pytest
import torch

from dovetail_kernels.cpu.backend import cpu_kernels
from dovetail_kernels.interface.attention import Heads, Rotary, plan_batch
from dovetail_kernels.interface.rowwise import Norm
from dovetail_kernels.reference import decoder as reference
from tests import backends
from tests.kernels.tensors import activations, assert_matches, blank, roundoff

# Each step gives how many tokens each of three sequences advances by.
MIXED_STEPS = [(1, 131, 17), (1, 1, 50), (0, 35, 1), (1, 1, 1), (0, 1, 0)]
LENGTHS = [sum(counts) for counts in zip(*MIXED_STEPS, strict=True)]


def rotary_for(kernels, heads, rope=True, norms=False):
    angles = torch.rand(1024, heads.dim // 2, device=kernels.device) * 6
    table = torch.cat([angles.cos(), angles.sin()], dim=1) if rope else None
    # A large `eps` makes a missing one show.
    pair = [Norm(torch.rand(heads.dim, device=kernels.device) + 0.5, 0.5) for _ in range(2)]
    return Rotary(table, *(pair if norms else []))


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
    cache.keys.fill_(torch.nan)
    cache.values.fill_(torch.nan)
    done, outputs = [0] * len(sequences), [[] for _ in sequences]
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


@pytest.mark.parametrize(
    ("heads", "window", "options"),
    [
        (Heads(3, 1, 64), None, {}),
        (Heads(2, 2, 24), 5, {"norms": True}),
        (Heads(14, 2, 6), 40, {"rope": False}),
        (Heads(25, 1, 8), 1, {}),
        (Heads(1, 1, 256), 130, {}),
        (Heads(4, 1, 128), None, {}),
    ],
    ids=str,
)
def test_mixed_prefill_chunks_and_decode_rows_match_dense_attention(
    kernels, dtype, heads, window, options
):
    rotary = rotary_for(kernels, heads, **options)
    sequences = [activations(kernels, dtype, n, heads.fused_width) for n in LENGTHS]
    outputs = attend_in_steps(kernels, dtype, heads, rotary, window, sequences, MIXED_STEPS)
    for qkv, out in zip(sequences, outputs, strict=True):
        queries, keys, values = reference.rope(qkv, heads, rotary)
        stored = queries.to(qkv.dtype), keys.to(dtype), values.to(dtype)
        # Triton rounds the softmax weights too. On any back end, a key that is nearly halfway
        # between two 16-bit values can be rounded the other way than the reference's.
        assert_matches(out, reference.attention(*stored, window), roundoff(dtype))


@pytest.mark.parametrize("scale", [1 / 64, 0.4, 1])
def test_a_given_scale_replaces_the_default(kernels, dtype, scale):
    heads, rotary = Heads(2, 1, 16), Rotary(None)
    qkv = activations(kernels, dtype, 21, heads.fused_width)
    qkv.copy_(qkv.to(dtype))  # The cache then stores keys and values exactly.
    (out,) = attend_in_steps(kernels, dtype, heads, rotary, None, [qkv], [(20,), (1,)], scale)
    expected = reference.attention(*reference.rope(qkv, heads, rotary), None, scale)
    assert_matches(out, expected, roundoff(out.dtype))  # Triton rounds the softmax weights.


def test_sequences_may_hold_their_slots_in_any_order(kernels):
    heads, rotary = Heads(2, 1, 16), Rotary(None)
    steps = [(3, 40, 2, 5), (1, 1, 9, 4), (1, 1, 1, 1)]
    sequences = [activations(kernels, torch.float32, n, heads.fused_width) for n in (5, 42, 12, 10)]
    outputs = attend_in_steps(
        kernels, torch.float32, heads, rotary, None, sequences, steps, slots=[5, 0, 3, 1]
    )
    for qkv, out in zip(sequences, outputs, strict=True):
        assert_matches(out, reference.attention(*reference.rope(qkv, heads, rotary), None))


@pytest.mark.parametrize(("window", "poison"), [(1, torch.nan), (33, torch.inf), (70, torch.nan)])
def test_pages_behind_the_window_are_never_read(kernels, window, poison):
    """At positions 96 and 160, a window of 1 or 33 starts exactly at the start of a page."""
    heads, rotary, freed = Heads(2, 1, 16), Rotary(None), set()
    steps = [(95, 160), (1, 1), (1, 30), (40, 1), (1, 1)]
    sequences = [activations(kernels, torch.float32, n, heads.fused_width) for n in (138, 193)]

    def free(cache, entries):
        """Poison the pages, and point each entry at another poisoned page."""
        freed.update(entries.tolist())
        cache.keys[entries] = poison
        cache.values[entries] = poison
        entries.copy_(entries.roll(1))

    arguments = kernels, torch.float32, heads, rotary, window, sequences, steps
    kept, recycled = attend_in_steps(*arguments), attend_in_steps(*arguments, free=free)
    assert len(freed) >= 5
    for qkv, out, same in zip(sequences, recycled, kept, strict=True):
        assert_matches(out, reference.attention(*reference.rope(qkv, heads, rotary), window))
        assert torch.equal(out, same)


@pytest.mark.parametrize("dtype", backends.DTYPES["numba"], ids=str)
@pytest.mark.parametrize("window", [None, 37])
@pytest.mark.parametrize("precision", ["precise", "fast"])
def test_cpu_attention_is_bit_identical_however_it_is_chunked(dtype, window, precision):
    heads = Heads(6, 2, 40)
    one, three = cpu_kernels(1, precision), cpu_kernels(3, precision)
    rotary = rotary_for(one, heads, norms=True)
    sequences = [torch.randn(300, heads.fused_width)]
    whole = attend_in_steps(one, dtype, heads, rotary, window, sequences, [(300,)])
    for steps in ([(1,)] * 300, [(7,), (129,), (164,)]):
        parts = attend_in_steps(three, dtype, heads, rotary, window, sequences, steps)
        assert torch.equal(parts[0], whole[0])


def test_fast_attention_never_reads_the_stale_partner_of_its_last_value():
    heads, kernels = Heads(2, 1, 40), cpu_kernels(1, "fast")
    qkv, pages = torch.randn(5, heads.fused_width), torch.zeros(1, dtype=torch.int32)
    cache, out = kernels.attention.new_cache(1, heads, torch.bfloat16), torch.empty(5, 80)
    for stale in (cache.keys, cache.values):
        stale.fill_(torch.inf)
    batch = plan_batch(kernels.attention, cache, pages, [(0, range(5))])
    kernels.attention.rope_and_cache(qkv, Rotary(None), batch, cache)
    kernels.attention.attend(qkv, batch, cache, None, out)
    expected = reference.attention(*reference.rope(qkv.bfloat16(), heads, Rotary(None)), None)
    assert_matches(out, expected, inner_error=2**-6)


@pytest.mark.parametrize("window", [None, 600])
def test_threads_that_share_a_long_context_give_the_bits_of_one_thread(window):
    heads, sinks = Heads(4, 1, 40), torch.randn(4) + 3
    qkv, pages = torch.randn(1300, heads.fused_width), torch.arange(82, dtype=torch.int32)

    def attend(threads, rows):
        kernels, out = cpu_kernels(threads, "fast"), torch.empty(len(rows), 160)
        cache = kernels.attention.new_cache(len(pages), heads, torch.float32)
        whole, batch = (
            plan_batch(kernels.attention, cache, pages, [(0, r)]) for r in (range(1300), rows)
        )
        kernels.attention.rope_and_cache(qkv, Rotary(None), whole, cache)
        kernels.attention.attend(
            qkv[rows.start : rows.stop], batch, cache, window, out, None, sinks
        )
        return out

    whole, heads_apart = attend(1, range(1300)), reference.rope(qkv, heads, Rotary(None))
    assert_matches(whole, reference.attention(*heads_apart, window, None, sinks))
    for threads, rows in [(2, range(1299, 1300)), (3, range(1023, 1025)), (5, range(3, 4))]:
        assert torch.equal(attend(threads, rows), whole[rows.start : rows.stop])
