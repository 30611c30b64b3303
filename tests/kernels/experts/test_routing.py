"""The Triton routing, against a sort."""

import pytest
import torch

from dovetail_kernels.gpu.arrivals import ArrivalCounters
from dovetail_kernels.gpu.experts.routing import RoutedRows
from dovetail_kernels.interface.experts import Gate
from dovetail_kernels.reference import experts
from tests.kernels.tensors import assert_matches


def route(device, logits, top_k, renormalise=True, positions=None):
    positions = torch.tensor(positions or range(len(logits)), dtype=torch.int32, device=device)
    counters = ArrivalCounters(torch.device(device))
    routed = RoutedRows(logits.to(device), positions, Gate(top_k, renormalise), counters)
    routed.route()
    assert not counters.take(1).any()
    return routed


def copies_by_expert(routed):
    counts, copies = routed.route()
    return [sorted(row[:count]) for row, count in zip(copies.tolist(), counts, strict=True)]


@pytest.mark.parametrize(
    ("rows", "count", "top_k", "renormalise"),
    [
        (6, 1, 1, False),
        (6, 5, 5, True),
        (27, 8, 2, False),
        (6, 37, 18, False),
        (9, 37, 18, True),
        (16, 256, 8, True),
    ],
)
def test_routing_matches_a_sort_with_ties_and_negative_logits(
    device, rows, count, top_k, renormalise
):
    logits = torch.randn(rows, count) * 3
    logits[1] = logits[1].round()
    logits[2] = 0.5
    logits[3] -= 200
    logits[4] *= 0  # Zeros of both signs are a tie.
    routed = route(device, logits, top_k, renormalise)
    chosen, weights = experts.route(logits, top_k, renormalise)
    assert routed.topk_ids.tolist() == chosen.tolist()
    assert_matches(routed.topk_weights, weights)
    by_copy = chosen.flatten()
    assert copies_by_expert(routed) == [
        (by_copy == e).nonzero()[:, 0].tolist() for e in range(count)
    ]


@pytest.mark.filterwarnings("ignore:invalid value")
def test_logits_that_are_not_finite_still_choose_experts_that_exist(device):
    nan = torch.nan
    inf = torch.inf
    logits = torch.tensor([[nan] * 5, [nan, 1, nan, -inf, 0], [0, inf, 0, 0, 1], [0, 2, 2, 2, 0]])
    routed = route(device, logits, 2)
    assert routed.topk_ids.tolist() == [[0, 1], [1, 4], [1, 4], [1, 2]]
    assert routed.topk_weights[3].tolist() == [0.5, 0.5]


def test_padding_is_in_no_experts_list(device):
    logits = torch.tensor([[0.0, 1, 2], [9, 9, 0], [0, 1, 1], [torch.nan] * 3])
    routed = route(device, logits, 2, positions=[4, -1, 0, -1])
    assert routed.topk_ids.tolist() == [[1, 2], [-1, -1], [1, 2], [-1, -1]]
    assert copies_by_expert(routed) == [[], [0, 4], [1, 5]]
