"""The CPU's routing, grouped product and weighted sum, against their references."""

from dataclasses import replace

import pytest
import torch

from dovetail_kernels.backends import new_kernels
from dovetail_kernels.cpu.backend import cpu_kernels
from dovetail_kernels.cpu.experts.sorted_copies import Routing
from dovetail_kernels.quantised import SCHEMES, dequantise
from dovetail_kernels.random_weights import random_quantised
from dovetail_kernels.reference import experts
from tests import backends
from tests.kernels.tensors import activations, assert_matches, blank, multiplied


@pytest.fixture
def device(monkeypatch):
    return backends.select("numba", monkeypatch)


def new_routing(rows, top_k, count, device):
    return Routing(
        experts=torch.empty(rows, top_k, dtype=torch.int32, device=device),
        weights=torch.empty(rows, top_k, dtype=torch.float32, device=device),
        places=torch.empty(rows, top_k, dtype=torch.int32, device=device),
        starts=torch.empty(count + 1, dtype=torch.int32, device=device),
    )


def routed(kernels, logits, top_k, renormalise=True, positions=None):
    rows, count = logits.shape
    positions = torch.tensor(positions or range(rows), dtype=torch.int32, device=kernels.device)
    routing = new_routing(rows, top_k, count, kernels.device)
    kernels.experts.route(logits.to(kernels.device), positions, renormalise, routing)
    return routing


def projected(kernels, x, stack, routing):
    """`[rows, top_k, out_features]`, computed into the middle of a wider tensor."""
    copies = blank(x, routing.places.numel(), x.shape[1])
    wide = blank(x, len(copies), stack.out_features + 32)
    kernels.experts.permute(x, routing, copies)
    kernels.experts.grouped_matmul(copies, stack, routing, wide[:, 16:-16])
    assert wide[:, :16].isnan().all()
    assert wide[:, -16:].isnan().all()
    return wide[:, 16:-16][routing.places]


@pytest.mark.parametrize(
    ("count", "top_k", "renormalise"),
    [(1, 1, False), (5, 5, True), (8, 2, False), (37, 18, False), (37, 18, True), (256, 8, True)],
)
def test_routing_matches_a_sort_with_ties_and_negative_logits(kernels, count, top_k, renormalise):
    logits = torch.randn(6, count) * 3
    logits[1] = logits[1].round()
    logits[2] = 0.5
    logits[3] -= 200
    routing = routed(kernels, logits, top_k, renormalise)
    chosen, weights = experts.route(logits, top_k, renormalise)
    assert routing.experts.tolist() == chosen.tolist()
    assert_matches(routing.weights, weights)
    assert routing.starts.tolist() == [int((chosen < e).sum()) for e in range(count + 1)]
    assert (
        routing.places.flatten().argsort().tolist()
        == chosen.flatten().argsort(stable=True).tolist()
    )


@pytest.mark.filterwarnings("ignore:invalid value")
def test_logits_that_are_not_finite_still_choose_experts_that_exist(kernels):
    nan = torch.nan
    inf = torch.inf
    logits = torch.tensor([[nan] * 5, [nan, 1, nan, -inf, 0], [0, inf, 0, 0, 1], [0, 2, 2, 2, 0]])
    routing = routed(kernels, logits, 2)
    assert routing.experts.tolist() == [[0, 1], [1, 4], [1, 4], [1, 2]]
    assert routing.weights[3].tolist() == [0.5, 0.5]


def test_each_copy_gets_the_lora_entry_of_its_adapter_and_its_expert(kernels):
    logits = torch.tensor([[0.0, 1, 2], [9, 9, 0], [5, 1, 2], [3, 2, 1]], device=kernels.device)
    positions, adapters, entries = (
        torch.tensor(values, dtype=torch.int32, device=kernels.device)
        for values in ([4, 0, -1, 7], [2, -1, 1, 0], [99] * 8)
    )
    routing = replace(new_routing(4, 2, 3, kernels.device), lora_entries=entries)
    kernels.experts.route(logits, positions, True, routing, None, adapters)
    # Expert 0 has the rows 1 and 3, expert 1 has 0, 1 and 3, and expert 2 has row 0.
    assert entries.tolist() == [-1, 0, 7, -1, 1, 8, 99, 99]


def test_padding_goes_to_no_expert_and_comes_back_as_zeros(kernels):
    logits = torch.tensor([[0.0, 1, 2], [9, 9, 0], [0, 1, 1], [torch.nan] * 3])
    routing = routed(kernels, logits, 2, positions=[4, -1, 0, -1])
    assert routing.starts.tolist() == [0, 0, 2, 4]
    assert routing.places.tolist() == [[0, 2], [-1, -1], [1, 3], [-1, -1]]
    x = activations(kernels, torch.float32, 4, 19)
    x[1::2] = torch.nan
    kernels.experts.permute(x, routing, copies := blank(x, 8, 19))
    kernels.experts.combine(copies, routing, out := blank(x, 4, 19))
    assert_matches(out, x.nan_to_num().double())


def test_more_copies_than_a_block_of_the_sort_keep_their_order(kernels):
    logits = torch.randn(70, 17)
    routing = routed(kernels, logits, 15)
    chosen, _ = experts.route(logits, 15, True)
    assert (
        routing.places.flatten().argsort().tolist()
        == chosen.flatten().argsort(stable=True).tolist()
    )


def assert_multiplies_by_own_experts(kernels, stored, rows):
    logits = torch.randn(rows, 6)
    logits[:, 1] = 9  # This expert has every row.
    logits[:, 3] = -9  # This one has none.
    x = activations(kernels, stored, rows, 70)
    matrices = [(torch.randn(37, 70) / 8).to(stored) for _ in range(6)]
    chosen, _ = experts.route(logits, 2, True)
    out = projected(kernels, x, kernels.linear.pack_stack(matrices), routed(kernels, logits, 2))
    assert_matches(out, experts.project(multiplied(kernels, x, stored), matrices, chosen))


@pytest.mark.parametrize(
    ("stored", "rows"),
    [
        (torch.bfloat16, 1),
        (torch.bfloat16, 5),
        (torch.bfloat16, 101),
        (torch.float32, 5),
        (torch.float32, 101),
        pytest.param(torch.float16, 5, marks=pytest.mark.slow),
        pytest.param(torch.float16, 101, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_each_row_is_multiplied_by_its_own_experts(kernels, stored, rows):
    assert_multiplies_by_own_experts(kernels, stored, rows)


def test_precise_experts_take_their_rows_unrounded():
    assert_multiplies_by_own_experts(cpu_kernels(2, "precise"), torch.bfloat16, 101)


def quantised_products(kernels, scheme):
    """The kernel's products, and the reference's."""
    logits = torch.randn(9, 3)
    x = activations(kernels, torch.float32, 9, 256)
    matrices = [random_quantised(scheme, 37, 256) for _ in range(3)]
    chosen, _ = experts.route(logits, 2, True)
    out = projected(kernels, x, kernels.linear.pack_stack(matrices), routed(kernels, logits, 2))
    dequantised = [dequantise(matrix) for matrix in matrices]
    return out, experts.project(multiplied(kernels, x, scheme), dequantised, chosen)


def schemes(quick):
    """Each scheme costs a compilation on the CPU, so most are left to `make test-full`."""
    return [pytest.param(name, marks=() if name in quick else pytest.mark.slow) for name in SCHEMES]


@pytest.mark.parametrize("scheme", schemes(quick=["Q8_0", "MXFP4"]))
def test_quantised_experts_match_their_dequantised_values(kernels, scheme):
    out, expected = quantised_products(kernels, SCHEMES[scheme])
    # Under `fast`, fp32 scales leave an integer sum off by under one unit: see `dots.unpack_run`.
    inexact = kernels.precision == "fast" and scheme in ("INT4", "UINT4")
    assert_matches(out, expected, 2e-3 if inexact else 0.0)


@pytest.mark.parametrize("scheme", schemes(quick=["Q8_0"]))
def test_precise_quantised_experts_match_their_dequantised_values(scheme):
    out, expected = quantised_products(cpu_kernels(2, "precise"), SCHEMES[scheme])
    assert_matches(out, expected, 3e-4)  # Each row of activations is rounded to 16 bits.


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16], ids=str)
def test_a_rows_bits_depend_on_neither_its_neighbours_nor_the_threads(device, stored):
    one = new_kernels(torch.device(device), threads=1, batch_invariant=True)
    many = new_kernels(torch.device(device), threads=3, batch_invariant=True)
    logits = torch.randn(40, 4)
    x = activations(one, stored, 40, 70)
    stack = one.linear.pack_stack([torch.randn(37, 70).to(stored) for _ in range(4)])
    together = projected(many, x, stack, routed(many, logits, 3))
    for row in (0, 17, 39):
        alone = projected(one, x[row : row + 1], stack, routed(one, logits[row : row + 1], 3))
        assert torch.equal(alone[0], together[row])


def test_copies_are_added_in_ascending_order_of_expert(kernels):
    # In fp32, (big - big) + 1 is 1, and any order that does not end with the 1 loses it.
    routing = routed(kernels, torch.zeros(1, 4), 4)
    copies = torch.tensor([[2.0**30], [-(2.0**30)], [4.0], [0.0]], device=kernels.device)
    kernels.experts.combine(copies, routing, out := blank(copies, 1, 1))
    assert out.item() == 1


def test_a_buffer_of_the_wrong_size_is_refused(kernels):
    routing = routed(kernels, torch.randn(3, 4), 2)
    x = activations(kernels, torch.float32, 3, 8)
    with pytest.raises(ValueError, match=r"permuted rows is \(5, 8\), but it must be \(6, 8\)"):
        kernels.experts.permute(x, routing, blank(x, 5, 8))
    stack = kernels.linear.pack_stack([torch.randn(8, 8)] * 3)
    with pytest.raises(ValueError, match="starts"):
        kernels.experts.grouped_matmul(blank(x, 6, 8), stack, routing, blank(x, 6, 8))
    with pytest.raises(ValueError, match="cannot choose 5 of 4"):
        routed(kernels, torch.randn(3, 4), 5)
