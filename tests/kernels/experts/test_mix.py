"""The Triton `mix`: right in every format, and with the same bits in any batch and on any tile."""

from unittest import mock

import pytest
import torch

from dovetail_kernels.checks.target import CheckTarget
from dovetail_kernels.gpu.experts import matmul
from dovetail_kernels.gpu.linear.tile_tables import fitted
from dovetail_kernels.interface.blocks import GatedWeights, PackedLinear
from dovetail_kernels.interface.experts import Gate
from dovetail_kernels.interface.lora import LoraPair, LoraShape
from dovetail_kernels.interface.rowwise import SILU, Gating
from dovetail_kernels.quantised import SCHEMES
from dovetail_kernels.random_weights import random_quantised
from dovetail_kernels.reference import experts, linear, lora, rowwise
from tests import backends
from tests.kernels.tensors import activations, assert_matches, blank, multiplied, roundoff

BF16 = torch.bfloat16
EXPERTS = 4
CLAMPED = Gating(slope=1.702, limit=1.5, offset=1.0)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


class Stack:
    """A matrix and a bias for each expert. `name` is that of a scheme, or None for floats."""

    def __init__(self, kernels, name, dtype, columns, depth):
        self.kernels = kernels
        self.biases = (torch.randn(EXPERTS, columns) / 4).to(dtype)
        if name:
            matrices = [random_quantised(SCHEMES[name], columns, depth) for _ in range(EXPERTS)]
            self.plain = [linear.round_weights(matrix, dtype) for matrix in matrices]
        else:
            self.plain = matrices = [*(torch.randn(EXPERTS, columns, depth) / depth**0.5).to(dtype)]
        self.packed = kernels.linear.pack_stack(matrices, self.biases)

    def times(self, x, expert):
        rounded = multiplied(self.kernels, x, self.packed.scheme)
        return linear.matmul(rounded, self.plain[expert], self.biases[expert]).to(x.dtype)


class Mixture:
    """Its gate and up projections are apart if it is given two formats for them."""

    def __init__(self, kernels, gate_up=(None,), down=None, dtype=BF16, sizes=(70, 37)):
        self.kernels = kernels
        self.dtype = dtype
        self.width, self.inner = sizes
        columns = 2 * self.inner // len(gate_up)
        self.gate_up = [Stack(kernels, n, dtype, columns, self.width) for n in gate_up]
        self.down = Stack(kernels, down, dtype, self.width, self.inner)
        self.gate = Gate(2, False, (torch.rand(EXPERTS) + 0.5).to(kernels.device))
        self.weights = GatedWeights(
            gate_up=PackedLinear(tuple(stack.packed for stack in self.gate_up)),
            down=PackedLinear((self.down.packed,)),
            gating=CLAMPED,
        )

    def inputs(self, rows):
        logits = torch.randn(rows, EXPERTS)
        logits[:, 1] = 3  # This expert has every row.
        logits[:, 2] = -9  # This one has none.
        return activations(self.kernels, self.dtype, rows, self.width), logits

    def mix(self, x, logits, padding=(), adapters=None):
        """The result, which replaces a copy of `x`."""
        device = self.kernels.device
        batch = CheckTarget(self.kernels, self.dtype).batch(len(x))
        batch.positions[[*padding]] = -1
        if adapters:
            batch.adapters = torch.tensor(adapters, dtype=torch.int32, device=device)
        out = x.clone()
        self.kernels.experts.mix(
            out, logits.to(device, copy=True), self.gate, self.weights, batch, out
        )
        return out

    def expected(self, x, logits, pairs=None):
        """`pairs` has an adapter's gate, up and down for each expert."""
        x = x.cpu()
        results = []
        for expert in range(EXPERTS):
            projected = torch.cat([stack.times(x, expert) for stack in self.gate_up], 1)
            if pairs:
                added = torch.cat([lora.lora(x, pair) for pair in pairs[expert][:2]], 1)
                projected = (projected + added).to(x.dtype)
            gated = rowwise.glu(projected, CLAMPED).to(x.dtype)
            result = self.down.times(gated, expert)
            results.append(result + lora.lora(gated, pairs[expert][2]) if pairs else result)
        chosen, weights = experts.route(logits, self.gate.top_k, self.gate.renormalise)
        copies = torch.stack(results, 1)[torch.arange(len(x))[:, None], chosen]
        return experts.combine(copies, weights * self.gate.scales.cpu()[chosen])

    def assert_matches(self, out, expected):
        """A value between the products that is near a tie may be rounded either way.

        Hopper's FP8 sums keep 13 bits, which tips many of those that are then rounded to FP8.
        """
        on_fp8_cores = out.is_cuda and self.kernels.linear.fp8_group(self.down.packed, self.dtype)
        between = torch.float8_e4m3fn if on_fp8_cores else self.dtype
        assert_matches(out, expected, roundoff(between))


@pytest.mark.parametrize(
    ("gate_up", "down", "dtype", "sizes"),
    [
        ((None,), None, BF16, (70, 37)),
        ((None,), None, torch.float32, (40, 21)),
        (("MXFP4",), "MXFP4", BF16, (160, 96)),
        (("FP8",), "FP8", BF16, (128, 128)),
        (("Q4_K", "Q8_0"), "Q5_0", torch.float16, (256, 32)),
        slow((None,), None, torch.float16, (70, 37)),
        slow(("Q8_0",), "MXFP4", torch.float32, (64, 32)),
        *(slow((name,), name, BF16, (256, 256)) for name in SCHEMES),
    ],
    ids=str,
)
def test_a_row_is_right_and_has_the_same_bits_in_any_batch(kernels, gate_up, down, dtype, sizes):
    mixture = Mixture(kernels, gate_up, down, dtype, sizes)
    x, logits = mixture.inputs(35)
    whole = mixture.mix(x, logits)
    mixture.assert_matches(whole, mixture.expected(x, logits))
    for rows in (slice(34, 35), slice(5, 8)):
        assert torch.equal(mixture.mix(x[rows], logits[rows]), whole[rows])


@pytest.mark.parametrize("rows", [1, 19, 131])
def test_padding_gets_zeros_and_changes_no_other_row(kernels, rows):
    mixture = Mixture(kernels)
    x, logits = mixture.inputs(rows)
    tokens = [row for row in range(rows) if row % 3 == 1]
    padding = [row for row in range(rows) if row % 3 != 1]
    x[padding] = torch.nan
    logits[padding] = torch.nan
    out = mixture.mix(x, logits, padding)
    assert (out[padding] == 0).all()
    if tokens:
        assert torch.equal(out[tokens], mixture.mix(x[tokens], logits[tokens]))


@pytest.mark.parametrize("rows", [1, 2])
def test_copies_are_added_in_ascending_order_of_expert(kernels, rows):
    # In fp32, (big - big) + 1 is 1, and any order that does not end with the 1 loses it.
    biases = torch.tensor([[2.0**30], [-(2.0**30)], [4.0], [0.0]], dtype=BF16)
    gate_up = kernels.linear.pack_stack([torch.zeros(2, 1, dtype=BF16)] * 4)
    down = kernels.linear.pack_stack([torch.zeros(1, 1, dtype=BF16)] * 4, biases)
    weights = GatedWeights(PackedLinear((gate_up,)), PackedLinear((down,)), SILU)
    x = activations(kernels, BF16, rows, 1)
    logits = torch.zeros(rows, 4, device=kernels.device)
    kernels.experts.mix(x, logits, Gate(4), weights, CheckTarget(kernels, BF16).batch(rows), x)
    assert (x == 1).all()


@pytest.mark.parametrize("name", [None, slow("MXFP4"), slow("FP8")])
def test_every_tile_that_tuning_may_choose_gives_the_plain_tiles_bits(kernels, name):
    mixture = Mixture(kernels, (name,), name, sizes=(128, 128) if name else (40, 21))
    mixture.mix(*mixture.inputs(1))
    problems = [in_use.problem for in_use in kernels.tuning.tuner.problems.values()]
    assert len(problems) == 2
    for problem in problems:
        tiles = {tile for rows in (2, 256) for tile in problem.candidates(rows)}
        tiles |= {*problem.default_tiles.values()}
        if not backends.ON_GPU:  # These matter to the interpreter only in `matmul`'s own tests.
            tiles = {tile._replace(block_k=128, num_warps=4, num_stages=2) for tile in tiles}
        assert {tile.block_m for tile in tiles} == {1, 16, 32, 64, 128}
        run = problem.sample(3)
        out = run(problem.plain_tile)
        expected = out.clone()
        assert expected.isfinite().all()
        for tile in tiles:
            out.fill_(torch.nan)
            tile = fitted(tile, problem.matmul.weight.scheme, problem.matmul.chip)
            assert torch.equal(run(tile), expected)


def test_a_call_that_is_abandoned_after_its_routing_harms_no_later_one(kernels):
    mixture = Mixture(kernels)
    x, logits = mixture.inputs(11)
    before = mixture.mix(x, logits)
    with mock.patch.object(matmul, "_expert_matmul_kernel", None), pytest.raises(TypeError):
        mixture.mix(x, logits.flip(1))
    assert torch.equal(mixture.mix(x, logits), before)


def with_adapters(mixture, slots, filled):
    """Gives the mixture LoRA stacks, and returns the pairs of each slot in `filled`."""
    width = mixture.width
    inner = mixture.inner
    kernels = mixture.kernels.lora

    def pair(columns, depth):
        down = (torch.randn(3, depth) / depth**0.5).to(mixture.dtype)
        return LoraPair(down, torch.randn(columns, 3).to(mixture.dtype), 0.25)

    first = kernels.new_stack(LoraShape(slots * EXPERTS, 4, width, (inner, inner)), mixture.dtype)
    second = kernels.new_stack(LoraShape(slots * EXPERTS, 4, inner, (width,)), mixture.dtype)
    pairs = {slot: [] for slot in filled}
    for slot in filled:
        for expert in range(EXPERTS):
            three = [pair(inner, width), pair(inner, width), pair(width, inner)]
            kernels.fill(first, slot * EXPERTS + expert, three[:2])
            kernels.fill(second, slot * EXPERTS + expert, three[2:])
            pairs[slot].append(three)
    mixture.weights = mixture.weights._replace(
        gate_up=mixture.weights.gate_up._replace(lora=first),
        down=mixture.weights.down._replace(lora=second),
    )
    return pairs


def test_each_row_gets_its_own_adapter_and_the_others_keep_their_bits(kernels):
    mixture = Mixture(kernels, sizes=(40, 21))
    x, logits = mixture.inputs(7)
    unadapted = mixture.mix(x, logits, padding=[3])
    pairs = with_adapters(mixture, slots=5, filled=[0, 4])  # More entries than a block has rows.
    out = mixture.mix(x, logits, padding=[3], adapters=[4, -1, 0, 0, 4, -1, 4])
    assert torch.equal(out[1::2], unadapted[1::2])
    for slot, rows in ((4, [0, 4, 6]), (0, [2])):
        expected = mixture.expected(x[rows], logits[rows], pairs[slot])
        # The rows between an adapter's two products are rounded too.
        assert_matches(out[rows], expected, 2 * roundoff(BF16))
    assert torch.equal(mixture.mix(x[6:], logits[6:], adapters=[4]), out[6:])


def test_tensors_of_the_wrong_size_are_refused(kernels):
    mixture = Mixture(kernels)
    x, logits = mixture.inputs(3)
    with pytest.raises(ValueError, match=r"logits is \(2, 4\), but it must be \(3, 4\)"):
        mixture.mix(x, logits[:2])
    with pytest.raises(ValueError, match=r"input of mix is \(3, 69\), but it must be \(3, 70\)"):
        mixture.mix(blank(x, 3, 69), logits)
    mixture.gate = Gate(2)
    with pytest.raises(ValueError, match=r"logits is \(3, 5\), but it must be \(3, 4\)"):
        mixture.mix(x, torch.randn(3, 5))
    mixture.gate = Gate(5)
    with pytest.raises(ValueError, match="cannot choose 5 of 4"):
        mixture.mix(x, logits)
