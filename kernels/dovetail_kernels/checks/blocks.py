"""Checks of the operations that a back end may fuse: the blocks, and the experts."""

import torch
from torch import Tensor

from dovetail_kernels.checks.target import (
    CONTEXT,
    EPS,
    ROWS,
    TOKENS,
    WIDTH,
    CheckTarget,
    Pairs,
)
from dovetail_kernels.interface.blocks import GatedWeights, PackedLinear, PendingNorm
from dovetail_kernels.interface.experts import Gate
from dovetail_kernels.interface.rowwise import SILU, Norm
from dovetail_kernels.reference import experts, linear, rowwise

_EXPERTS = 5
_TOP_K = 3
_INNER = 45


def _pending_norm(t: CheckTarget) -> tuple[PendingNorm, Tensor]:
    """A norm, and the result that it should have."""
    x, add = t.activations(2, ROWS, WIDTH)
    weight = torch.rand(WIDTH) + 0.5
    pending = PendingNorm(t.put(x), Norm(t.put(weight), EPS), t.blank(ROWS, WIDTH), t.put(add), 0.5)
    total = t.as_kept(rowwise.add_residual(x, add, 0.5))
    return pending, rowwise.rms_norm(total, Norm(weight, EPS))


def _gated_mlp(t: CheckTarget, x: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    gated = rowwise.glu(t.as_kept(linear.matmul(t.as_multiplied(x), gate_up)))
    return linear.matmul(t.as_multiplied(gated), down)


def project(t: CheckTarget) -> Pairs:
    x = t.activations(ROWS, WIDTH)
    matrices = t.matrix(CONTEXT, WIDTH), t.matrix(_INNER, WIDTH)
    packed = PackedLinear(tuple(map(t.kernels.linear.pack, matrices)))
    out = t.blank(ROWS, CONTEXT + _INNER)
    t.kernels.blocks.project(t.put(x), packed, t.batch(ROWS), out)
    yield out, linear.matmul(t.as_multiplied(x), torch.cat(matrices))


def norm_project(t: CheckTarget) -> Pairs:
    pending, normed = _pending_norm(t)
    matrix = t.matrix(CONTEXT, WIDTH)
    packed = PackedLinear((t.kernels.linear.pack(matrix),))
    out = t.blank(ROWS, CONTEXT)
    t.kernels.blocks.norm_project(pending, packed, t.batch(ROWS), out)
    yield pending.out, normed
    yield out, linear.matmul(t.as_multiplied(pending.out.cpu()), matrix)


def gated_mlp(t: CheckTarget) -> Pairs:
    pending, normed = _pending_norm(t)
    gate_up = t.matrix(2 * _INNER, WIDTH)
    down = t.matrix(WIDTH, _INNER)
    mlp = GatedWeights(
        gate_up=PackedLinear((t.kernels.linear.pack(gate_up),)),
        down=PackedLinear((t.kernels.linear.pack(down),)),
        gating=SILU,
    )
    t.kernels.blocks.gated_mlp(pending, mlp, t.batch(ROWS), pending.out)
    yield pending.out, _gated_mlp(t, normed, gate_up, down)


def mix(t: CheckTarget) -> Pairs:
    x = t.activations(TOKENS, WIDTH)
    logits = torch.randn(TOKENS, _EXPERTS) * 2
    logits[2] = logits[2].round()  # ties
    scales = torch.rand(_EXPERTS) + 0.5
    gate_ups = [t.matrix(2 * _INNER, WIDTH) for _ in range(_EXPERTS)]
    downs = [t.matrix(WIDTH, _INNER) for _ in range(_EXPERTS)]
    stacks = GatedWeights(
        gate_up=PackedLinear((t.kernels.linear.pack_stack(gate_ups),)),
        down=PackedLinear((t.kernels.linear.pack_stack(downs),)),
        gating=SILU,
    )
    results = [_gated_mlp(t, x, *pair) for pair in zip(gate_ups, downs, strict=True)]
    by_expert = t.as_kept(torch.stack(results, dim=1))
    for renormalise in (True, False):
        gate = Gate(_TOP_K, renormalise, t.put(scales))
        out = t.put(x)
        t.kernels.experts.mix(out, t.put(logits), gate, stacks, t.batch(TOKENS), out)
        chosen, weights = experts.route(logits, _TOP_K, renormalise)
        copies = by_expert[torch.arange(TOKENS)[:, None], chosen]
        yield out, experts.combine(copies, weights * scales[chosen])
