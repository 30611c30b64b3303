"""What the engine would ask of an H100 for Qwen3-8B's shape, with every launch as a no-op."""

import itertools

import pytest
import torch

from tests.capture_check import CaptureError, allocations_of
from tests.engine.worker import no_op_serving as serving

slow = pytest.mark.slow
QUANTISED, INVARIANT = {"scheme": "Q4_K"}, {"batch_invariant": True}
EXPERTS = {"shape": "Qwen3-30B-A3B"}
NEWER = [{"shape": shape, "scheme": scheme} for shape, scheme in serving.NEWER.items()]


@pytest.mark.parametrize(
    ("layers", "settings"),
    [
        # Layers after the second launch nothing new.
        (2, {"everything": True}),
        (2, QUANTISED),
        *(pytest.param(2, each, marks=slow) for each in (EXPERTS, *NEWER)),
        pytest.param(2, INVARIANT, marks=slow),
        pytest.param(2, INVARIANT | {"scheme": "Q8_0"}, marks=slow),
        pytest.param(2, {"dtype": "float16", "async_scheduling": False}, marks=slow),
        pytest.param(2, {"max_batch_size": 20, "max_batch_tokens": 50}, marks=slow),
        pytest.param(36, {"everything": True}, marks=slow),
    ],
    ids=str,
)
def test_no_kernel_variant_is_new_after_warm_up(uninterpreted, layers, settings):
    served, planted = uninterpreted(serving.late_variants, layers, **settings)
    assert not served, "\n".join(served)
    assert planted, "logits with a new alignment must count as a new variant"


@pytest.mark.parametrize(
    ("layers", "overlapped"), [(3, True), (3, False), pytest.param(36, True, marks=slow)]
)
def test_a_decode_or_mixed_step_is_one_replay_and_the_tail(uninterpreted, layers, overlapped):
    # Each pair is a step's decode rows and prompt tokens.
    within, beyond = [(1, 0), (32, 0), (256, 0), (1, 33), (31, 100), (200, 300)], (1, 4000)
    steps = [*within, beyond]
    *graphed, eager = uninterpreted(serving.launches_of_steps, layers, steps, overlapped)
    assert "replay" not in eager
    assert eager.count("_rope_and_cache_kernel") == layers
    in_layers = {name for name in eager if eager.count(name) >= layers} - {"cuBLAS"}
    for tail in graphed:
        # Under `async_scheduling`, a call launches one step's tail and then the next one's replay.
        assert tail.pop(-1 if overlapped else 0) == "replay"
        assert not {"replay", *in_layers} & {*tail}
        assert 0 < len(tail) <= 8


@pytest.mark.parametrize(
    "settings",
    [{}, *(pytest.param(s, marks=slow) for s in (QUANTISED, INVARIANT, EXPERTS, *NEWER))],
    ids=str,
)
def test_captured_steps_read_nothing_on_the_host_and_allocate_little(uninterpreted, settings):
    graphs = uninterpreted(serving.graph_allocations, **settings)
    assert len(graphs) > 8
    largest = max(graphs, key=lambda graph: sum(size for _, size in graph))
    layers = 2 if settings in NEWER else 1
    assert sum(size for _, size in largest) <= layers * (256 << 20), largest


def test_a_graph_whose_grid_follows_the_host_is_caught(uninterpreted):
    with pytest.raises(CaptureError, match=r"needs .*_scale.*grid=\(3, 1, 1\)"):
        uninterpreted(serving.stale_graph)


HOST_READS = {
    "item": lambda x: x.sum().item(),
    "if": lambda x: bool(x[0]),
    "nonzero": lambda x: x.nonzero(),
    "mask": lambda x: x[x > 0],
    "tolist": lambda x: x.tolist(),
    "cpu": lambda x: x.cpu(),
    "numpy": lambda x: x.numpy(),
    "upload": lambda x: x.copy_(torch.tensor([1.0, 2.0, 3.0])),
}


@pytest.mark.parametrize("fault", HOST_READS)
def test_a_capture_that_needs_the_host_is_caught(fault):
    x = torch.ones(3)
    with pytest.raises(CaptureError):
        allocations_of(lambda: HOST_READS[fault](x))


def test_a_captures_allocations_are_listed_and_its_views_are_not():
    x, index = torch.ones(6), torch.arange(2)
    listed = allocations_of(lambda: (x.view(2, 3).mul_(2), x.new_empty(5), x[index]))
    assert listed == [("aten.new_empty.default", 20), ("aten.index.Tensor", 8)]


@slow
@pytest.mark.parametrize(
    ("shape", "settings"),
    [
        *itertools.product(
            ["Qwen3-0.6B", "Qwen3-8B", "Qwen3-30B-A3B"],
            [{}, QUANTISED, {"scheme": "Q8_0"}, INVARIANT],
        ),
        *((shape, {"scheme": scheme}) for shape, scheme in serving.NEWER.items()),
        *((shape, INVARIANT) for shape in serving.NEWER),
    ],
    ids=str,
)
def test_no_variant_that_the_engine_warms_up_spills_on_sm_90(uninterpreted, shape, settings):
    variants = uninterpreted(serving.warm_variants_on_sm_90, shape, **settings)
    assert len(variants) > 10
    assert [variant for variant in variants if variant["spilled"]] == []
