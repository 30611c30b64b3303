"""The public samplers on rows that break samplers, against a float64 sort."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from dovetail_kernels import sample, top_p_sampling_from_probs
from dovetail_kernels.reference import sampling as reference
from tests.kernels.tensors import settings

SEEDS = st.integers(-(2**63), 2**63 - 1)
TOP_P = st.sampled_from([0.0, 0.01, 0.3, 0.5, 0.95, 1.0])
LAYOUTS = st.sampled_from(
    [
        lambda row: row[None],
        lambda row: torch.stack([row, row], dim=1).T[1:],  # transposed
        lambda row: torch.cat([row, row, row])[None, len(row) : -len(row)],  # sliced
        lambda row: row.repeat_interleave(2)[None, ::2],
    ]
)


@st.composite
def awkward_rows(draw):
    size = draw(st.sampled_from([1, 2, 15, 17, 128, 129, 1000, 4099]))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 2**32)))
    row = torch.randn(size, generator=generator) * draw(st.sampled_from([0.0, 0.1, 1.0, 5.0, 1e4]))
    if draw(st.booleans()):
        row = row.round()  # ties, and both zeros
    if draw(st.booleans()):
        row = row.sort(descending=draw(st.booleans())).values
    for value in draw(st.lists(st.sampled_from([-torch.inf, torch.nan, torch.inf]), max_size=2)):
        share = draw(st.sampled_from([0.01, 0.5, 0.999]))
        row[torch.rand(size, generator=generator) < share] = value
    return row


def nearby(top_p):
    return [top_p, top_p + 1e-5, top_p - 1e-5] if 0 < top_p < 1 else [top_p]


@given(
    row=awkward_rows(),
    layout=LAYOUTS,
    filters=st.fixed_dictionaries(
        {
            "temperature": st.sampled_from([0.0, 1e-30, 1e-5, 0.3, 0.8, 1.0, 2.0, 100.0]),
            "top_k": st.sampled_from([0, 0, 0, -1, 1, 2, 40, 64, 65, 700, 10**9]),
            "top_p": TOP_P,
            "min_p": st.sampled_from([0.0, 0.0, 0.02, 0.5, 1.0]),
            "seed": SEEDS,
        }
    ),
    position=st.integers(0, 2**40),
)
def test_sample_draws_the_oracles_token(device, row, layout, filters, position):
    logits = layout(row.to(device))
    before = logits.clone()
    expected = {
        int(reference.sample(row[None], settings(1, counter=position, **filters | moved)))
        for p in nearby(filters["top_p"])
        for moved in ({"top_p": p}, {"top_p": p, "min_p": filters["min_p"] * (1 - 1e-5)})
    }
    assert int(sample(logits, position=position, **filters)) in expected
    assert torch.equal(logits.nan_to_num(), before.nan_to_num())


@given(
    row=awkward_rows(),
    layout=LAYOUTS,
    total=st.sampled_from([1.0, 0.37, 1e-30, 1e30]),
    top_p=TOP_P,
    seed=SEEDS,
)
def test_top_p_from_probs_draws_the_oracles_token(device, row, layout, total, top_p, seed):
    probs = (row - row.nan_to_num(-1e9, -1e9, -1e9).max()).exp() * total
    expected = {reference.top_p_from_probs(probs, p, seed) for p in nearby(top_p)}
    drawn = top_p_sampling_from_probs(layout(probs.to(device)), top_p, seed=torch.tensor([seed]))
    assert int(drawn) in expected
