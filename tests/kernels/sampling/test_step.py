"""The fused head gives the tokens that the sampler draws from written logits."""

import math
from unittest import mock

import pytest
import torch
import triton

from benchmarks.no_ops import AbsentChip
from dovetail_kernels import checks
from dovetail_kernels.gpu.backend import triton_kernels
from dovetail_kernels.gpu.sampling import head_problem
from dovetail_kernels.gpu.tuning.check import faults_on_sample
from dovetail_kernels.interface.sampling import Masks
from dovetail_kernels.interface.step import Draws, OutputHead
from dovetail_kernels.quantised import SCHEMES
from dovetail_kernels.random_weights import random_quantised
from dovetail_kernels.reference import sampling as reference
from tests import backends
from tests.kernels.compile_for_chip import call_step
from tests.kernels.machine_code import product_loops
from tests.kernels.resources import resources_of
from tests.kernels.tensors import settings

HEAD_ROWS = 400
SIZE = 389
UNWRITTEN = 12345.0
FILTERS = [
    {"temperature": 0.7},
    {"temperature": 0.0},
    {"top_k": 20, "top_p": 0.95},
    {"temperature": 3.0},
    {"top_p": 0.8},
    {"top_k": 1},
    {"min_p": 0.05},
    {"top_k": 100},
]
NEUTRAL = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}


@pytest.fixture
def kernels(monkeypatch):
    return triton_kernels(torch.device(backends.select("triton", monkeypatch)))


def new_head(kernels, matrix, rows, cap=None, allowed=None):
    logits = torch.full((rows, HEAD_ROWS), UNWRITTEN, device=kernels.device)
    return OutputHead(kernels.linear.pack(matrix), SIZE, cap, allowed, logits)


def mixed_settings(rows, device, filters=FILTERS):
    each = [NEUTRAL | filters[row % len(filters)] for row in range(rows)]
    return settings(rows, device, **{name: [row[name] for row in each] for name in NEUTRAL})


def fused_draw(kernels, hidden, head, given, rows=None):
    """The tokens, and the table that keeps them. Row `r` is at position `r` and has cell `r`."""
    positions = torch.arange(len(hidden), dtype=torch.int32, device=kernels.device)
    rows = positions if rows is None else positions.new_tensor(rows)
    kept = torch.full_like(positions, 777)
    tokens = torch.empty_like(rows, dtype=torch.int64)
    kernels.step.draw(hidden, positions, head, Draws(rows, rows, given), kept, tokens)
    return tokens.tolist(), kept.tolist()


def written_logits(kernels, hidden, head):
    logits = torch.empty_like(head.logits)
    kernels.linear.matmul(hidden, head.weight, logits)
    if head.cap:
        kernels.rowwise.softcap(logits, head.cap)
    logits = logits[:, :SIZE]
    if head.allowed is not None:
        kernels.sampling.mask(
            logits, Masks(head.allowed[None], head.allowed.new_zeros(len(hidden)))
        )
    return logits


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("stored", "rows", "edited"),
    [
        ("bfloat16", 19, True),
        ("Q6_K", 8, False),
        ("FP8", 8, False),
        slow("float16", 8, False),
        slow("bfloat16", 70, False),
        slow("bfloat16", 135, True),
        *(slow(name, 35, True) for name in SCHEMES),
    ],
)
def test_a_token_is_that_of_the_written_logits_and_only_filtered_rows_write_theirs(
    kernels, stored, rows, edited
):
    """The quantised heads are deep enough to be summed in two spans."""
    if stored in SCHEMES:
        matrix = random_quantised(SCHEMES[stored], HEAD_ROWS, 768, torch.device("cpu"))
    else:
        matrix = (torch.randn(HEAD_ROWS, 200) / 5).to(getattr(torch, stored))
    dtype = torch.float16 if stored == "float16" else torch.bfloat16
    hidden = torch.randn(rows, matrix.shape[1]).to(kernels.device, dtype)
    bits = torch.randint(-(2**31), 2**31, (-(-SIZE // 32),), dtype=torch.int32).to(kernels.device)
    head = new_head(kernels, matrix, rows, *((4.0, bits) if edited else ()))
    given = mixed_settings(rows, kernels.device)

    tokens, kept = fused_draw(kernels, hidden, head, given)
    logits = written_logits(kernels, hidden, head)
    given = given._replace(counter=torch.arange(rows, device=kernels.device))
    assert tokens == kept == kernels.sampling.sample(logits, given).tolist()
    on_host = type(given)(*(column.cpu() for column in given))
    assert tokens == reference.sample(logits.cpu(), on_host).tolist()

    filtered = (given.top_k > 1) | (given.top_p < 1) | (given.min_p > 0)
    assert head.logits[filtered, :SIZE].equal(logits[filtered])
    assert (head.logits[~filtered] == UNWRITTEN).all()


def test_ties_go_to_the_lower_id_or_to_the_noise_and_never_to_the_heads_padding(kernels):
    tied = [130, 140, 300]
    matrix = torch.zeros(HEAD_ROWS, 16, dtype=torch.bfloat16)
    matrix[tied, 0] = 60
    matrix[SIZE:, 0] = 90
    hidden = torch.ones(16, 16, dtype=torch.bfloat16, device=kernels.device)
    hidden[8:] *= 2.0**126  # The tied logits overflow.
    filters = [{"temperature": 0.0}, *[{"temperature": 0.01}] * 7]
    given = mixed_settings(16, kernels.device, filters)
    tokens, _ = fused_draw(kernels, hidden, new_head(kernels, matrix, 16), given)
    noisy = [tied[reference.noise(row, row, torch.tensor(tied)).argmax()] for row in range(16)]
    assert tokens == [130, *noisy[1:8], 130, *noisy[9:]]
    assert {*noisy[1:8], *noisy[9:]} == {*tied}


def test_padding_and_rows_with_nothing_to_draw_spare_the_others(kernels):
    matrix = torch.zeros(HEAD_ROWS, 16, dtype=torch.bfloat16)
    matrix[[5, 200], [0, 1]] = 99
    hidden = torch.eye(6, 16, dtype=torch.bfloat16, device=kernels.device)
    hidden[2:5] = math.nan
    rows = [4, 3, 2, 1, -1, 0]
    head = new_head(kernels, matrix, len(rows))
    given = mixed_settings(len(rows), kernels.device)
    tokens, kept = fused_draw(kernels, hidden, head, given, rows)
    assert tokens == [-1, -1, -1, 200, -1, 5]
    assert kept == [5, 200, 0, 0, 0, 777]
    assert fused_draw(kernels, hidden, head, given, [-1] * 6) == ([-1] * 6, [777] * 6)


def test_the_start_up_check_holds_the_fused_head_to_the_written_logits(kernels, monkeypatch):
    matrix = (torch.randn(HEAD_ROWS, 64) / 3).bfloat16()
    hidden = torch.randn(1, 64).to(kernels.device, torch.bfloat16)
    head = new_head(kernels, matrix, 1, cap=4.0)
    fused_draw(kernels, hidden, head, mixed_settings(1, kernels.device))
    (in_use,) = kernels.tuning.tuner.problems.values()
    run = in_use.problem.sample(21)
    plain = in_use.problem.plain_tile
    tiles = in_use.tiles[:1]
    assert faults_on_sample(run, plain, tiles) == {}
    monkeypatch.setattr(head_problem, "softcap", lambda logits, cap: None)
    assert [*faults_on_sample(run, plain, tiles)] == tiles


@pytest.mark.parametrize(("method", "check"), [("begin", "copies"), ("draw", "sample")])
def test_the_doctor_catches_a_step_kernel_that_does_nothing(kernels, monkeypatch, method, check):
    monkeypatch.setattr(kernels.step, method, lambda *_: None)
    (check,) = (each for each in checks.CHECKS if each.name == check)
    outcome = checks.run(check, checks.CheckTarget(kernels, torch.bfloat16))
    assert outcome.detail.startswith("wrong ids")


def compiled_head(rows):
    """The product's loop in Qwen3-8B's fused head on an H100, and what the kernel uses."""
    triton.runtime.driver.set_active(AbsentChip(90))
    run = triton.JITFunction.run
    compiled = []

    def compile_only(kernel, *arguments, **options):
        if kernel.__name__ == "_fused_head_kernel":
            compiled.append(run(kernel, *arguments, **options | {"warmup": True}))

    with mock.patch.object(triton.JITFunction, "run", compile_only):
        call_step(rows)
    (loop,) = product_loops(*compiled)
    return loop, resources_of(*compiled)


@pytest.mark.parametrize("rows", [slow(1), slow(32), slow(64), 256])
def test_two_programs_fit_a_multiprocessor_and_the_product_streams(uninterpreted, rows):
    loop, used = uninterpreted(compiled_head, rows)
    assert loop["HGMMA"] > 0 and loop["LDGSTS"] > 0
    assert loop["LDG"] == loop["STS"] == used["spilled"] == 0
    assert 2 * used["registers"] * 32 * used["warps"] <= 1 << 16
    assert 2 * (used["shared"] + 1024) <= 228 << 10
