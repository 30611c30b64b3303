"""The draw, against a float64 sort and against the distribution that it should have."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dovetail_kernels.reference import sampling as reference
from tests.kernels.rows import awkward_rows
from tests.kernels.tensors import settings


def draw(kernels, logits, **given):
    on_device = logits.to(kernels.device)
    return kernels.sample(on_device, settings(len(logits), kernels.device, **given)).cpu()


def oracle_tokens(row, given):
    """The oracle's tokens for thresholds within 1e-5 of those asked."""
    return {
        int(reference.sample(row[None], settings(1, **given | {"top_p": p, "min_p": m})))
        for p in (given["top_p"], *([given["top_p"] + 1e-5] if given["top_p"] else []))
        for m in (given["min_p"], given["min_p"] * (1 - 1e-5))
    }


@given(
    row=awkward_rows(),
    given=st.fixed_dictionaries(
        {
            "temperature": st.sampled_from([0.0, 1e-30, 1e-5, 0.3, 0.8, 1.0, 2.0, 100.0]),
            "top_k": st.sampled_from([0, 0, 0, -1, 1, 2, 40, 64, 65, 700, 10**9]),
            "top_p": st.sampled_from([0.0, 0.01, 0.3, 0.5, 0.95, 1.0]),
            "min_p": st.sampled_from([0.0, 0.0, 0.02, 0.5, 1.0]),
            "seed": st.integers(-(2**63), 2**63 - 1),
            "counter": st.integers(0, 2**40),
        }
    ),
)
def test_a_draw_is_the_float64_sorts(kernels, row, given):
    assert int(draw(kernels, row[None], **given)) in oracle_tokens(row, given)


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
    logits = torch.tensor([1 / 4, 1 / 8, 1 / 2, 1 / 8, 0]).log().expand(48, -1)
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
