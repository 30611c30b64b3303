"""The draw, against a float64 sort and against the distribution that it should have."""

import math

import pytest
import torch

from dovetail_kernels import sample, top_p_sampling_from_probs
from dovetail_kernels.cpu.backend import cpu_kernels
from dovetail_kernels.reference import sampling as reference
from tests.kernels.tensors import draw, settings


def test_rows_of_one_batch_keep_their_own_settings(kernels):
    logits = (torch.randn(8, 1100) * 3)[:, :1001]
    given = {
        "temperature": [0.0, 1.0, 0.7, 2.0, 1.0, 1.0, 0.5, 1.3],
        "top_k": [0, 0, 5, 300, 0, 40, 0, 1],
        "top_p": [1.0, 0.9, 1.0, 0.5, 1.0, 0.95, 0.2, 1.0],
        "min_p": [0.0, 0.0, 0.0, 0.0, 0.1, 0.01, 0.0, 0.0],
        "counter": range(8),
    }
    expected = reference.sample(logits, settings(8, **given))
    assert torch.equal(draw(kernels, logits, **given), expected)


@pytest.mark.parametrize("top_k", [0, 4])
@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"top_p": 0.49}, {2}),
        ({"top_p": 0.5}, {2, 0}),
        ({"top_p": 0.75}, {2, 0, 1}),
        ({"min_p": 0.5}, {2, 0}),
        ({"min_p": 0.25}, {2, 0, 1, 3}),
    ],
    ids=str,
)
def test_a_token_exactly_on_the_line_is_kept(kernels, top_k, given, expected):
    logits = torch.tensor([1 / 4, 1 / 8, 1 / 2, 1 / 8, 0]).log().expand(24, -1)
    assert set(draw(kernels, logits, top_k=top_k, **given).tolist()) == expected


def test_a_row_with_nothing_to_draw_gives_minus_one_and_spares_the_rest(kernels):
    logits = torch.tensor([[-math.inf] * 3, [math.nan] * 3, [math.nan, 0.0, -math.inf]])
    for filters in ({}, {"temperature": 0.0}, {"top_k": 2}, {"top_p": 0.5, "min_p": 0.1}):
        assert draw(kernels, logits, **filters).tolist() == [-1, -1, 1]


def test_neighbouring_seeds_and_positions_share_no_noise():
    ids = torch.arange(100_000)
    streams = [(7, 1), (8, 0), (7, 0), (8, 1), (7, 1 << 32)]
    correlations = torch.stack([reference.noise(*s, ids) for s in streams]).corrcoef()
    assert (correlations - torch.eye(len(streams))).abs().max() < 0.015


@pytest.mark.parametrize("spread", [0.3, 4.0])
def test_rows_split_over_many_programs_draw_what_numba_draws(kernels, spread):
    logits = torch.randn(6, 9001) * spread
    given = {"top_p": [0.95, 0.5, 0.05, 1.0, 0.9, 0.9], "top_k": [0, 0, 0, 0, 50, 1500]}
    tokens = draw(kernels, logits, **given)
    assert torch.equal(tokens, draw(cpu_kernels(threads=1), logits, **given))
    assert torch.equal(tokens, reference.sample(logits, settings(6, **given)))


@pytest.mark.parametrize(
    ("top_p", "expected"),
    [(-1.0, {1}), (0.375 - 1e-9, {1}), (0.375, {1, 0}), (0.625, {1, 0, 4}), (7.0, {0, 1, 2, 4})],
)
def test_dyadic_probabilities_are_cut_exactly(device, top_p, expected):
    probs = torch.tensor([2.0, 3, 1, 0, 2], device=device).expand(24, -1)
    tokens = top_p_sampling_from_probs(probs, top_p, seed=torch.arange(24))
    assert set(tokens.tolist()) == expected


def draws_to_spare(device, backend):
    if (backend, device) == ("triton", "cpu"):
        pytest.skip("too many draws for the interpreter, where tokens are compared with Numba's")


@pytest.mark.parametrize("along", ["seed", "position"])
@pytest.mark.parametrize(
    "filters", [{}, {"top_p": 0.8}, {"top_k": 12, "temperature": 0.7}], ids=str
)
def test_draws_pass_a_chi_square_test(device, backend, along, filters):
    draws_to_spare(device, backend)
    row = torch.randn(40)
    count = 100_000
    given = {"seed": 1, along: torch.arange(count)} | filters
    tokens = sample(row.to(device).expand(count, -1), **given).cpu()
    temperature = filters.get("temperature", 1.0)
    kept = reference.kept(row, temperature, filters.get("top_k", 0), filters.get("top_p", 1), 0)
    seen = tokens.bincount(minlength=40)[kept]
    expected = (row[kept].double() / temperature).softmax(0) * count
    statistic = ((seen - expected) ** 2 / expected).sum()
    assert seen.sum() == count
    assert torch.special.gammaincc(torch.tensor((len(kept) - 1) / 2), statistic / 2) > 1e-3


@pytest.mark.parametrize(("share", "count"), [(0.01, 10_000), (0.001, 50_000)])
def test_a_long_flat_tail_gets_its_share(device, backend, share, count):
    draws_to_spare(device, backend)
    probs = torch.full((150_001,), share / 150_000, device=device)
    probs[0] = 1 - share
    drawn = sum(
        int(sample(probs.log().expand(len(seeds), -1), seed=seeds).count_nonzero())
        for seeds in torch.arange(count).split(5000)
    )
    assert abs(drawn - share * count) < 3.5 * math.sqrt(share * count)
