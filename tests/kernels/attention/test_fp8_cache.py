"""The FP8 cache on both back ends. Every sequence runs through pages that start as NaN."""

from dataclasses import replace

import pytest
import torch

from dovetail_kernels import checks
from dovetail_kernels.backends import new_kernels
from dovetail_kernels.cpu.backend import cpu_kernels
from dovetail_kernels.interface.attention import Heads, Rotary, plan_batch
from dovetail_kernels.reference import attention as reference
from tests.kernels.attention.test_attention import (
    LONG_STEPS,
    SHORT_STEPS,
    attend_in_steps,
    rotary_for,
    sequences_for,
    spoil,
)
from tests.kernels.tensors import activations, assert_matches, blank, roundoff

BF16 = torch.bfloat16
CODES = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
"""Every e4m3 value from 0 to 448."""


def slow(*case):
    return pytest.param(*case, marks=pytest.mark.slow)


@pytest.fixture
def kernels(device):
    return new_kernels(torch.device(device), threads=2, kv_cache_dtype="fp8")


def read_back(kernels, values, scale=None, model_dtype=BF16):
    """In a window of one, attention gives each token's own value, as the cache holds it."""
    heads = Heads(1, 1, values.shape[1])
    qkv = activations(kernels, model_dtype, len(values), heads.fused_width)
    qkv[:, -heads.dim :] = values
    scales = None if scale is None else torch.tensor([scale], device=kernels.device)
    rotary = Rotary(None, value_scales=scales)
    (out,) = attend_in_steps(kernels, model_dtype, heads, rotary, 1, [qkv], [(len(values),)])
    return out.float().cpu()


@pytest.mark.parametrize("model_dtype", [BF16, torch.float16], ids=str)
def test_a_value_becomes_the_nearest_code_and_a_tie_the_even_one(kernels, model_dtype):
    below = CODES[:-1]
    above = CODES[1:]
    even = torch.where(torch.arange(126) % 2 == 0, below, above)
    values = torch.stack([below.lerp(above, share) for share in (0, 0.375, 0.5, 0.625, 1)])
    expected = torch.stack([below, below, even, above, above])
    found = read_back(
        kernels, torch.cat([values, -values]) / 4, scale=0.25, model_dtype=model_dtype
    )
    assert torch.equal(found, torch.cat([expected, -expected]) / 4)


@pytest.mark.parametrize("model_dtype", [BF16, torch.float16], ids=str)
def test_what_is_out_of_range_saturates(kernels, model_dtype):
    values = torch.tensor([[232, -250, 6e4, torch.inf, -torch.inf, 224, 0, 32]])
    with_scale = read_back(kernels, values, scale=0.5, model_dtype=model_dtype)
    assert with_scale.tolist() == [[224, -224, 224, 224, -224, 224, 0, 32]]
    without = read_back(kernels, values, model_dtype=model_dtype)
    assert without.tolist() == [[224, -256, 57344, 57344, -57344, 224, 0, 32]]
    assert (
        read_back(kernels, torch.full((1, 8), torch.nan), model_dtype=model_dtype).isfinite().all()
    )


def test_without_a_checkpoints_scale_each_token_has_its_own(kernels):
    """The largest value is 448 units, so the unit is 3/1024, and 0.3 is 102.4 of them."""
    sizes = torch.tensor([[2.0**-20], [1], [0], [2.0**14]])
    found = read_back(kernels, sizes * torch.tensor([0.3, -1.3125, 0, 0.75]))
    assert torch.equal(found, sizes * torch.tensor([104, -448, 0, 256]) * 3 / 1024)


def exact_rotary(kernels, heads, scaled):
    """Quarter turns round nothing, so no key lands on another code than the reference's."""
    angles = torch.randint(4, (1024, heads.dim // 2)) * (torch.pi / 2)
    table = torch.cat([angles.cos(), angles.sin()], dim=1).round().to(kernels.device)
    if not scaled:
        return Rotary(table)
    key_scales, value_scales = (torch.rand(2, heads.kv) / 100 + 0.003).to(kernels.device)
    return Rotary(table, key_scales=key_scales, value_scales=value_scales)


def dense_attention(qkv, heads, rotary, window):
    queries, keys, values = reference.rope(qkv, heads, rotary)
    keys = reference.through_fp8(keys, rotary.key_scales).to(qkv.dtype)
    values = reference.through_fp8(values, rotary.value_scales).to(qkv.dtype)
    return reference.causal(queries.to(qkv.dtype), keys, values, window)


@pytest.mark.parametrize(
    ("heads", "window", "scaled", "steps", "model_dtype"),
    [
        (Heads(3, 1, 64), None, False, LONG_STEPS, BF16),
        (Heads(4, 2, 6), 5, True, SHORT_STEPS, torch.float16),
        slow(Heads(2, 2, 40), 40, False, LONG_STEPS, torch.float32),
        slow(Heads(4, 1, 128), 130, True, LONG_STEPS, BF16),
        slow(Heads(2, 1, 512), None, False, SHORT_STEPS, torch.float16),
    ],
    ids=lambda value: "steps" if isinstance(value, list) else str(value),
)
def test_mixed_steps_match_dense_attention(kernels, heads, window, scaled, steps, model_dtype):
    rotary = exact_rotary(kernels, heads, scaled)
    sequences = sequences_for(kernels, model_dtype, heads, steps)
    for qkv in sequences:  # Each token and head has a size of its own, so a wrong scale shows.
        by_head = qkv.view(len(qkv), -1, heads.dim)
        by_head *= torch.rand_like(by_head[..., :1]) + 0.3
    outputs = attend_in_steps(kernels, model_dtype, heads, rotary, window, sequences, steps)
    for qkv, out in zip(sequences, outputs, strict=True):
        assert_matches(out, dense_attention(qkv, heads, rotary, window), roundoff(out.dtype))


def test_keys_are_normalised_and_rotated_before_they_are_quantised(kernels):
    heads = Heads(2, 2, 24)
    rotary = rotary_for(kernels, heads, norms=True)
    rotary = replace(rotary, value_norm=rotary.key_norm)
    (qkv,) = sequences_for(kernels, BF16, heads, [(9,)])
    (out,) = attend_in_steps(kernels, BF16, heads, rotary, None, [qkv], [(9,)])
    assert_matches(out, dense_attention(qkv, heads, rotary, None), roundoff(out.dtype))


@pytest.mark.slow
def test_pages_behind_the_window_are_never_read(kernels):
    heads = Heads(2, 1, 16)
    steps = [(95,), (1,), (1,), (40,), (1,)]
    sequences = sequences_for(kernels, BF16, heads, steps)
    freed = set()

    def free(cache, entries):
        freed.update(entries.tolist())
        spoil(cache, entries)

    (kept,) = attend_in_steps(kernels, BF16, heads, Rotary(None), 33, sequences, steps)
    (out,) = attend_in_steps(kernels, BF16, heads, Rotary(None), 33, sequences, steps, free=free)
    assert len(freed) >= 3
    assert torch.equal(out, kept)


def test_a_head_has_the_same_bits_alone_and_in_chunks_as_among_other_heads(kernels):
    heads = Heads(6, 3, 24)
    rotary = rotary_for(kernels, heads, norms=True)
    (qkv,) = sequences_for(kernels, BF16, heads, [(40,)])
    (whole,) = attend_in_steps(kernels, BF16, heads, rotary, None, [qkv], [(40,)])
    last = qkv.view(40, -1, 24)[:, [4, 5, 8, 11]].flatten(1)
    steps = [(7,), (1,), (31,), (1,)]
    (alone,) = attend_in_steps(kernels, BF16, Heads(2, 1, 24), rotary, None, [last], steps)
    assert torch.equal(alone, whole[:, -48:])


@pytest.mark.parametrize("window", [None, 600])
def test_threads_that_share_a_long_context_give_the_bits_of_one_thread(window):
    heads = Heads(4, 1, 40)
    qkv = torch.randn(1300, heads.fused_width)

    def attend(threads, steps):
        kernels = cpu_kernels(threads, kv_cache_dtype="fp8")
        return attend_in_steps(kernels, BF16, heads, Rotary(None), window, [qkv], steps)[0]

    whole = attend(1, [(1300,)])
    assert_matches(whole, dense_attention(qkv, heads, Rotary(None), window))
    assert torch.equal(attend(3, [(1023,), (2,), (274,), (1,)]), whole)


def test_layers_with_other_heads_share_a_buffer_and_keep_their_own_scales(kernels):
    """Page 0 has two layers of one large head, and page 1 has a layer of four small heads."""
    attention = kernels.attention
    small = Heads(4, 4, 32)
    large = Heads(1, 1, 64)
    buffer = attention.new_cache(2, small, BF16)
    rows = attention.page_size
    layers = []
    for heads, part, page in [(small, 0, 1), (large, 0, 0), (large, 1, 0)]:
        cache = attention.view_cache(buffer, heads, part)
        pages = torch.tensor([page], dtype=torch.int32, device=kernels.device)
        batch = plan_batch(attention, cache, pages, [(0, range(rows))])
        qkv = activations(kernels, BF16, rows, heads.fused_width)
        attention.rope_and_cache(qkv, Rotary(None), batch, cache)
        layers.append((qkv, batch, cache))
    for qkv, batch, cache in layers:
        out = blank(qkv, rows, cache.heads.query * cache.heads.dim)
        attention.attend(qkv, batch, cache, None, out)
        expected = dense_attention(qkv, cache.heads, Rotary(None), None)
        assert_matches(out, expected, roundoff(out.dtype))
    with pytest.raises(ValueError, match="no place for the scales"):
        attention.view_cache(attention.new_cache(2, large, BF16), Heads(2, 2, 32), 0)


def test_a_cache_takes_the_bytes_that_it_is_sized_by(kernels):
    heads = Heads(9, 3, 64)
    cache = kernels.attention.new_cache(5, heads, BF16)
    tokens = 5 * kernels.attention.page_size
    assert kernels.attention.token_bytes(heads, BF16) == 3 * 2 * 66
    assert cache.keys.nbytes + cache.values.nbytes + cache.scales.nbytes == tokens * 3 * 2 * 66


def test_scales_for_another_number_of_heads_are_refused(kernels):
    heads = Heads(2, 2, 8)
    rotary = Rotary(None, key_scales=torch.ones(1, device=kernels.device))
    sequences = sequences_for(kernels, BF16, heads, [(1,)])
    with pytest.raises(ValueError, match=r"FP8 scales is \(1,\), but it must be \(2,\)"):
        attend_in_steps(kernels, BF16, heads, rotary, None, sequences, [(1,)])


@pytest.mark.slow
def test_the_doctor_passes_it_and_fails_a_cache_of_the_other_type(kernels):
    ours = [check for check in checks.CHECKS if "attention" in check.name or "rope" in check.name]
    outcomes = [checks.run(check, checks.CheckTarget(kernels, BF16)) for check in ours]
    assert [outcome.passed for outcome in outcomes] == [True] * 3, outcomes
    mislabelled = checks.CheckTarget(replace(kernels, kv_cache_dtype="auto"), BF16)
    assert not checks.run(ours[-1], mislabelled).passed
