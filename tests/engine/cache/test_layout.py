"""Layers of different kinds share KV buffers, and never a page of one."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dovetail_engine.cache.layout import CacheLayout
from dovetail_engine.cache.specs import FullAttentionSpec, SlidingWindowSpec
from dovetail_kernels.backends import host_kernels
from dovetail_kernels.interface.attention import Heads

HEADS = Heads(32, 16, 128)
FULL, SLIDING = FullAttentionSpec(HEADS), SlidingWindowSpec(HEADS, 1024)
WIDE = FullAttentionSpec(Heads(16, 2, 256))


def token_bytes(layout):
    return layout.token_bytes(range(len(layout.specs)), host_kernels(1).attention, torch.bfloat16)


@pytest.mark.parametrize(
    ("specs", "groups", "buffers"),
    [
        ([FULL] * 30, 1, 30),
        ([SLIDING, FULL] * 12, 2, 12),
        ([FULL, SLIDING, SLIDING, SLIDING] * 9, 4, 9),
        (([SLIDING] * 5 + [FULL]) * 10 + [SLIDING] * 2, 6, 11),
    ],
)
def test_groups_are_few_and_nearly_full(specs, groups, buffers):
    layout = CacheLayout(specs)
    assert len(layout.groups) == groups
    assert token_bytes(layout) == buffers * 2 * 16 * 128 * 2


@pytest.mark.parametrize(
    ("periods", "sliding_heads", "groups", "buffers"), [(5, 8, 10, 3), (10, 16, 11, 5)]
)
def test_gemma_4s_full_layers_share_pages_two_by_two(periods, sliding_heads, groups, buffers):
    sliding = SlidingWindowSpec(Heads(32, sliding_heads, 256), 1024)
    specs = [*[sliding] * 5, FullAttentionSpec(Heads(32, sliding_heads // 4, 512))] * periods
    layout = CacheLayout(specs)
    assert len(layout.groups) == groups
    assert token_bytes(layout) == buffers * sliding_heads * 1024


@given(st.lists(st.sampled_from([FULL, SLIDING, WIDE]), min_size=1, max_size=70), st.data())
def test_on_any_stage_no_two_layers_of_a_group_share_a_place(specs, data):
    layout = CacheLayout(specs)
    assert [layout.groups[layout.group_of_layer[layer]] for layer in range(len(specs))] == specs
    layers = range(data.draw(st.integers(0, len(specs) - 1)), len(specs))
    buffers = layout.buffers(layers)
    for layer, ((heads, _), part) in buffers.items():
        assert (part + 1) * specs[layer].heads.kv * specs[layer].heads.dim <= heads.kv * heads.dim
        assert specs[layer].heads.dim % heads.dim == 0
    assert len({(buffers[layer], layout.group_of_layer[layer]) for layer in layers}) == len(layers)
