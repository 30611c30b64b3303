"""Summaries, top-k, edits and the fused head, against float64 and against each other."""

import numpy as np
import pytest
import torch

from dovetail_kernels import head_topk, pack_head, sample, top_p_sampling_from_probs
from dovetail_kernels.cpu.backend import cpu_kernels
from dovetail_kernels.interface.rowwise import Norm
from dovetail_kernels.interface.sampling import Changes, Masks, PenaltyCounts
from dovetail_kernels.reference import linear as linear_reference
from dovetail_kernels.reference import rowwise as rowwise_reference
from dovetail_kernels.reference import sampling as reference
from tests.kernels.tensors import assert_matches, roundoff

# Numba compiles two heads for each type, which takes seconds.
weight_types = pytest.mark.parametrize(
    "stored",
    [
        torch.bfloat16,
        pytest.param(torch.float16, marks=pytest.mark.slow),
        pytest.param(torch.float32, marks=pytest.mark.slow),
    ],
    ids=str,
)


def awkward_logits(size):
    logits = (torch.randn(5, size + 3) * 3)[:, :size]
    logits[1] = logits[1].round()
    logits[2, ::2] = torch.nan
    logits[3, :-1] = -torch.inf
    logits[4] = -torch.inf
    return logits


@pytest.mark.parametrize("size", [1, 70, 2500])
def test_summaries_and_top_k_match_the_reference(kernels, size):
    logits = awkward_logits(size)
    on_device = logits.to(kernels.device)
    for pair in zip(
        kernels.sampling.summarise(on_device), reference.summarise(logits), strict=True
    ):
        assert_matches(*pair)
    for k in (1, 20):
        for actual, expected in zip(
            kernels.sampling.top_k(on_device, k), reference.top_k(logits, k), strict=True
        ):
            assert actual.tolist() == expected.tolist()


def test_penalties_match_a_hand_calculation(kernels):
    # Unseen, in the prompt, in the output twice, and in the prompt and once in the output.
    counts = torch.zeros(2, 1099)
    counts[1, -4:] = torch.tensor([0, 0.5, 2, 1.5])
    logits = torch.tensor([[6.0], [-6.0], [6.0]]).repeat(1, 1100).to(kernels.device)
    settings = [np.full(3, 2, np.float32), np.full(3, 0.25), np.full(3, 1.0)]
    columns = kernels.runtime.upload([counts.numpy(), np.array([1, 1, -1]), *settings])
    kernels.sampling.penalise(logits[:, :1099], PenaltyCounts(*columns))
    assert logits[:, -5:].tolist() == [[6, 3, 1.5, 1.75, 6], [-6, -12, -13.5, -13.25, -6], [6] * 5]
    assert (logits[:, :-5].abs() == 6).all()


def test_masks_and_changes_match_the_reference_to_the_bit(kernels):
    logits = torch.randn(4, 1100)
    bits = torch.randint(-(2**31), 2**31, (2, 35), dtype=torch.int32)
    masks = Masks(bits, torch.tensor([1, -1, 0, 1], dtype=torch.int32))
    places = torch.randperm(4 * 1099, dtype=torch.int32)[:1500]
    changes = Changes(places // 1099, places % 1099, torch.rand(1500) + 0.5, torch.randn(1500))
    edited = logits.to(kernels.device, copy=True)
    kernels.sampling.mask(
        edited[:, :1099], Masks(*kernels.runtime.upload([t.numpy() for t in masks]))
    )
    kernels.sampling.change(
        edited[:, :1099], Changes(*kernels.runtime.upload([t.numpy() for t in changes]))
    )
    (edited,) = map(torch.tensor, kernels.runtime.download([edited]))
    assert torch.equal(edited[:, :1099], reference.edit(logits[:, :1099], masks, changes))
    assert torch.equal(edited[:, 1099], logits[:, 1099])


@weight_types
@pytest.mark.parametrize(
    ("rows", "size", "depth", "k"), [(1, 5, 3, 8), (3, 1300, 40, 64), (50, 530, 300, 1)]
)
def test_head_topk_is_the_dense_top_k_with_masks_and_ties(device, stored, rows, size, depth, k):
    # Small integers make every product exact, and ties everywhere.
    hidden, weight = (torch.randint(-1, 2, (n, depth)).to(stored) for n in (rows, size))
    allowed = torch.rand(rows, size) < 0.5
    allowed[-1, 3:] = False
    logits = linear_reference.matmul(hidden, weight)
    padded = torch.nn.functional.pad(allowed, (0, -size % 32)).unflatten(1, (-1, 32))
    bitmask = (padded.long() << torch.arange(32)).sum(-1).int()
    strided = weight.to(device).repeat(1, 2)[:, :depth]
    for head, mask in [(strided, None), (strided, allowed), (pack_head(strided), bitmask)]:
        values, ids, logsumexp = head_topk(hidden.to(device), head, k, allowed=mask)
        seen = logits if mask is None else logits.masked_fill(~allowed, -torch.inf)
        assert [values.tolist(), ids.tolist()] == [x.tolist() for x in reference.top_k(seen, k)]
        assert_matches(logsumexp, logits.logsumexp(-1))


@weight_types
def test_head_topk_applies_the_final_norm_and_on_a_cpu_rounds_no_input(device, backend, stored):
    hidden = torch.randn(2, 50) * 9
    weight = (torch.randn(200, 50) / 7).to(stored)
    norm = Norm(torch.rand(50) + 0.5, 40.0)  # `eps` is half of the mean square.
    values, _, _ = head_topk(
        hidden.to(device), weight.to(device), 5, norm_weight=norm.weight, eps=norm.eps
    )
    expected = (
        linear_reference.matmul(rowwise_reference.rms_norm(hidden, norm), weight).topk(5).values
    )
    # Triton rounds the normalised rows to the weight's type.
    assert_matches(values, expected, roundoff(stored) if backend == "triton" else 0.0)


@pytest.mark.parametrize(("threads", "precision"), [(1, "fast"), (3, "fast"), (3, "precise")])
def test_on_a_cpu_the_fused_head_is_the_dense_one_to_the_bit(threads, precision):
    cpu = cpu_kernels(threads, precision)
    hidden = torch.randn(7, 300)
    matrix = torch.randn(5003, 300).bfloat16()
    weight = cpu.linear.pack(matrix)
    logits = torch.empty(7, 5003)
    cpu.linear.matmul(hidden, weight, logits)
    dense = [*cpu.sampling.top_k(logits[:, :4990], 33), *cpu.sampling.summarise(logits[:, :4990])]
    # Only the public function gives a matrix that is not packed, and it never rounds its inputs.
    for head in [weight] if precision == "fast" else [weight, matrix]:
        best, summary = cpu.sampling.head_topk(hidden, head, 4990, 33, None)
        assert all(map(torch.equal, [*best, *summary], dense))


def test_empty_batches_and_missing_seeds_work(device):
    assert sample(torch.zeros(0, 9, device=device)).shape == (0,)
    assert head_topk(*(torch.zeros(n, 4, device=device) for n in (0, 9)), 3)[1].shape == (0, 3)
    flat = torch.ones(8, 1000, dtype=torch.bfloat16, device=device)
    assert len({*sample(flat).tolist(), *top_p_sampling_from_probs(flat, 1).tolist()}) > 12


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: sample(torch.zeros(9)), "logits must be a floating-point matrix"),
        (lambda: sample(torch.zeros(2, 9), top_p=torch.ones(3)), r"top_p must be .* \[2\]"),
        (lambda: sample(torch.zeros(2, 9), top_k=1.5), "top_k must be an integer"),
        (lambda: head_topk(torch.zeros(2, 4), torch.zeros(9, 4), 65), "k must be from 1 to 64"),
        (lambda: head_topk(torch.zeros(2, 5), torch.zeros(9, 4), 1), r"hidden must be \[B, 4\]"),
        (
            lambda: head_topk(torch.zeros(2, 4), torch.zeros(9, 4), 1, allowed=torch.ones(2, 9)),
            "allowed must be",
        ),
    ],
)
def test_a_bad_argument_is_named(call, words):
    with pytest.raises(ValueError, match=words):
        call()
