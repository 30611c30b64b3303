"""Rows of logits that break samplers."""

import torch
from hypothesis import strategies as st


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
