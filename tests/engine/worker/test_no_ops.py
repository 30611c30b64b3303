"""What the engine would ask of an H100 for Qwen3-8B's shape, with every launch as a no-op."""

import itertools

import pytest
import torch

from tests.capture_check import CaptureError, allocations_of
from tests.engine.worker import no_op_serving as serving

slow = pytest.mark.slow
COPY = "aten::copy_"
QUANTISED = {"scheme": "Q4_K"}
CUBLAS = {"batch_invariant": False}
EXPERTS = {"shape": "Qwen3-30B-A3B"}
NEWER = [{"shape": shape, "scheme": scheme} for shape, scheme in serving.NEWER.items()]


@pytest.mark.parametrize(
    ("layers", "settings"),
    [
        # Layers after the second launch nothing new.
        (2, {"everything": True}),
        (2, QUANTISED),
        *(pytest.param(2, each, marks=slow) for each in (EXPERTS, *NEWER)),
        pytest.param(2, CUBLAS, marks=slow),
        pytest.param(2, {"scheme": "Q8_0"}, marks=slow),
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
def test_a_plain_step_is_one_replay_between_two_copies(uninterpreted, layers, overlapped):
    # Each is a step's decode rows, its prompt tokens and its sampling parameters.
    plain = [
        (1, 0, {"temperature": 0}),
        (32, 0, {"top_k": 20, "top_p": 0.95}),
        (256, 0, {"top_p": 0.9}),
        (1, 33, {}),
        (31, 100, {"min_p": 0.1}),
        (200, 300, {"top_p": 0.9}),
    ]
    ruled = (3, 0, {"logit_bias": {7: 1.0}})
    beyond = (1, 4000, {})
    steps = [*plain, ruled, beyond]
    *graphed, two_parts, eager = uninterpreted(serving.launches_of_steps, layers, steps, overlapped)

    # Under `async_scheduling`, a call downloads one step's tokens and then starts the next step.
    expected = [COPY, COPY, "replay"] if overlapped else [COPY, "replay", COPY]
    assert {tuple(step) for run in graphed for step in run} == {tuple(expected)}
    for step in two_parts:
        assert (step.count("replay"), step.count("_matmul_kernel")) == (1, 1)
    assert "replay" not in eager[0]
    assert eager[0].count("_rope_and_cache_kernel") == layers


@pytest.mark.parametrize(
    ("shape", "most", "settings"),
    [
        ("Qwen3-8B", 8, {}),
        ("Qwen3-30B-A3B", 10, {}),
        *(pytest.param("Qwen3-8B", 8, {"scheme": s}, marks=slow) for s in ("UINT4", "Q4_K")),
    ],
    ids=str,
)
def test_a_layer_has_few_launches_in_any_graph(uninterpreted, shape, most, settings):
    """Above the largest graph, experts add up their rows' copies in one more launch."""
    row_counts = [1, 32, 256, 1024]
    for layer in uninterpreted(serving.launches_of_a_layer, shape, row_counts, **settings):
        assert layer["_rope_and_cache_kernel"] == 1
        assert layer.total() <= most, layer


@pytest.mark.parametrize(
    "settings",
    [{}, *(pytest.param(s, marks=slow) for s in (QUANTISED, CUBLAS, EXPERTS, *NEWER))],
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
            [{}, QUANTISED, {"scheme": "Q8_0"}],
        ),
        *((shape, {"scheme": scheme}) for shape, scheme in serving.NEWER.items()),
        *((shape, {}) for shape in serving.NEWER),
    ],
    ids=str,
)
def test_no_variant_that_the_engine_warms_up_spills_on_sm_90(uninterpreted, shape, settings):
    variants = uninterpreted(serving.warm_variants_on_sm_90, shape, **settings)
    assert len(variants) > 10
    assert [variant for variant in variants if variant["spilled"]] == []
