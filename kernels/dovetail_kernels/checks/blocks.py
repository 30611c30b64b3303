"""Checks of the runs of operations that a back end may fuse."""

import torch
from torch import Tensor

from dovetail_kernels.checks.target import CONTEXT, EPS, INNER, ROWS, WIDTH, CheckTarget, Pairs
from dovetail_kernels.interface.blocks import GatedWeights, PackedLinear, PendingNorm
from dovetail_kernels.interface.rowwise import SILU, Norm
from dovetail_kernels.reference import linear, rowwise


def _pending_norm(target: CheckTarget) -> tuple[PendingNorm, Tensor]:
    """A norm, and the result that it should have."""
    x, add = target.activations(2, ROWS, WIDTH)
    weight = torch.rand(WIDTH) + 0.5
    pending = PendingNorm(
        x=target.put(x),
        norm=Norm(target.put(weight), EPS),
        out=target.blank(ROWS, WIDTH),
        add=target.put(add),
        add_scale=0.5,
    )
    total = target.as_kept(rowwise.add_residual(x, add, 0.5))
    return pending, rowwise.rms_norm(total, Norm(weight, EPS))


def expected_mlp(target: CheckTarget, x: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    """A gated MLP, with each value on the way rounded as the back end rounds it."""
    gated = rowwise.glu(target.as_kept(linear.matmul(target.as_multiplied(x), gate_up)))
    return linear.matmul(target.as_multiplied(gated), down)


def project(target: CheckTarget) -> Pairs:
    x = target.activations(ROWS, WIDTH)
    matrices = target.matrix(CONTEXT, WIDTH), target.matrix(INNER, WIDTH)
    packed = PackedLinear(tuple(map(target.kernels.linear.pack, matrices)))
    out = target.blank(ROWS, CONTEXT + INNER)
    target.kernels.blocks.project(target.put(x), packed, target.batch(ROWS), out)
    yield out, linear.matmul(target.as_multiplied(x), torch.cat(matrices))


def norm_project(target: CheckTarget) -> Pairs:
    pending, normed = _pending_norm(target)
    matrix = target.matrix(CONTEXT, WIDTH)
    packed = PackedLinear((target.kernels.linear.pack(matrix),))
    out = target.blank(ROWS, CONTEXT)
    target.kernels.blocks.norm_project(pending, packed, target.batch(ROWS), out)
    yield pending.out, normed
    yield out, linear.matmul(target.as_multiplied(pending.out.cpu()), matrix)


def gated_mlp(target: CheckTarget) -> Pairs:
    pending, normed = _pending_norm(target)
    gate_up = target.matrix(2 * INNER, WIDTH)
    down = target.matrix(WIDTH, INNER)
    mlp = GatedWeights(
        gate_up=PackedLinear((target.kernels.linear.pack(gate_up),)),
        down=PackedLinear((target.kernels.linear.pack(down),)),
        gating=SILU,
    )
    target.kernels.blocks.gated_mlp(pending, mlp, target.batch(ROWS), pending.out)
    yield pending.out, expected_mlp(target, normed, gate_up, down)
