"""Checks of norms, activations, copies and pooling."""

import torch

from dovetail_kernels.checks.target import (
    CONTEXT,
    EPS,
    ROWS,
    SIZE,
    TOKENS,
    WIDTH,
    CheckTarget,
    Pairs,
)
from dovetail_kernels.interface.rowwise import GELU_TANH, Gating, Norm
from dovetail_kernels.reference import rowwise as reference


def rms_norm(target: CheckTarget) -> Pairs:
    x = target.activations(ROWS, WIDTH)
    add = target.activations(ROWS, WIDTH)
    weight = torch.randn(WIDTH)
    for added, add_scale in [(None, 1.0), (target.put(add), 1.0), (target.put(add), 0.22)]:
        total = x if added is None else reference.add_residual(x, add, add_scale)
        residual = target.put(x)
        out = target.blank(ROWS, WIDTH)
        target.kernels.rowwise.rms_norm(
            residual, Norm(target.put(weight), EPS), out, added, add_scale
        )
        yield residual, total
        yield out, reference.rms_norm(residual.cpu(), Norm(weight, EPS))


def scale(target: CheckTarget) -> Pairs:
    x = target.activations(ROWS, WIDTH)
    scaled = target.put(x)
    target.kernels.rowwise.scale(scaled, 11.3)
    yield scaled, reference.scale(x, 11.3)
    add = target.activations(ROWS, WIDTH)
    scaled = target.put(x)
    target.kernels.rowwise.scale(scaled, 0.7, target.put(add))
    yield scaled, reference.scale(x, 0.7, add)


def softcap(target: CheckTarget) -> Pairs:
    logits = torch.randn(ROWS, SIZE + 5) * 4
    capped = target.put(logits)[:, :SIZE]
    target.kernels.rowwise.softcap(capped, 3.0)
    yield capped, reference.softcap(logits[:, :SIZE], 3.0)


def glu(target: CheckTarget) -> Pairs:
    gate_up = target.activations(ROWS, 2 * WIDTH)
    out = target.blank(ROWS, WIDTH)
    target.kernels.rowwise.glu(target.put(gate_up), out)
    yield out, reference.glu(gate_up)
    for gating in (GELU_TANH, Gating(slope=1.702, limit=0.8, offset=1.0)):
        gates = target.put(gate_up[:, :WIDTH].contiguous())
        ups = target.put(gate_up)[:, WIDTH:]
        out = target.blank(ROWS, WIDTH)
        target.kernels.rowwise.glu(gates, out, gating, ups)
        yield out, reference.glu(gate_up, gating)


def sigmoid_gate(target: CheckTarget) -> Pairs:
    x = target.activations(ROWS, WIDTH)
    add = target.activations(ROWS, WIDTH)
    for gates, added in [(target.activations(ROWS, WIDTH), None), (torch.randn(ROWS, 1), add)]:
        out = target.blank(ROWS, WIDTH)
        target.kernels.rowwise.sigmoid_gate(
            target.put(x), target.put(gates), out, None if added is None else target.put(add)
        )
        yield out, reference.sigmoid_gate(x, gates, added)


def layer_norm(target: CheckTarget) -> Pairs:
    x = target.activations(ROWS, WIDTH) + 1
    add = target.activations(ROWS, WIDTH)
    weight, bias = torch.randn(2, WIDTH)
    norm = Norm(target.put(weight), EPS)
    out = target.put(x)
    target.kernels.rowwise.layer_norm(out, norm, target.put(bias), target.put(add))
    yield out, reference.layer_norm(x, Norm(weight, EPS), bias, add)
    for added in (None, target.put(add)):
        residual = target.put(x)
        out = target.blank(ROWS, WIDTH) if added is None else added
        target.kernels.rowwise.layer_norm(residual, norm, target.put(bias), added, out)
        yield residual, x if added is None else reference.add_residual(x, add)
        yield out, reference.layer_norm(residual.cpu(), Norm(weight, EPS), bias)


def gelu(target: CheckTarget) -> Pairs:
    x = target.activations(ROWS, WIDTH) * 4
    for tanh in (False, True):
        out = target.put(x)
        target.kernels.rowwise.gelu(out, tanh)
        yield out, reference.gelu(x, tanh)


def clamp(target: CheckTarget) -> Pairs:
    wide = target.activations(ROWS, 2 * WIDTH)
    for low, high in [(-0.5, 0.75), (-torch.inf, 0.25)]:
        out = target.blank(ROWS, WIDTH)
        target.kernels.rowwise.clamp(target.put(wide)[:, WIDTH:], low, high, out)
        yield out, reference.clamp(wide[:, WIDTH:], low, high)


def affine(target: CheckTarget) -> Pairs:
    x = target.activations(ROWS, WIDTH)
    weight, bias = torch.randn(2, WIDTH)
    out = target.put(x)
    target.kernels.rowwise.affine(out, target.put(weight), target.put(bias))
    yield out, reference.affine(x, weight, bias)


def take_rows(target: CheckTarget) -> Pairs:
    table = target.activations(TOKENS, WIDTH)
    before = target.activations(ROWS, WIDTH)
    all_ids = torch.randint(TOKENS, (3, ROWS), dtype=torch.int32)
    all_ids[0, 2] = -1
    for ids, axes in [(all_ids[0], None), (all_ids, torch.randint(3, (WIDTH,), dtype=torch.int32))]:
        out = target.put(before)
        target.kernels.rowwise.take_rows(
            target.put(table), target.put(ids), out, None if axes is None else target.put(axes)
        )
        yield out, reference.take_rows(table, ids, before, axes)


def pool(target: CheckTarget) -> Pairs:
    x = target.activations(CONTEXT, WIDTH)
    spans = torch.tensor([[0, TOKENS], [CONTEXT - 1, 1]]).int()
    out = target.blank(2, WIDTH)
    target.kernels.rowwise.pool(target.put(x), target.put(spans), out)
    yield out, reference.pool(x, spans)
