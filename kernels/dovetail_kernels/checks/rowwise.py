"""Checks of norms, activations and pooling."""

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


def rms_norm(t: CheckTarget) -> Pairs:
    x = t.activations(ROWS, WIDTH)
    add = t.activations(ROWS, WIDTH)
    weight = torch.randn(WIDTH)
    for added, add_scale in [(None, 1.0), (t.put(add), 1.0), (t.put(add), 0.22)]:
        total = x if added is None else reference.add_residual(x, add, add_scale)
        residual = t.put(x)
        out = t.blank(ROWS, WIDTH)
        t.kernels.rowwise.rms_norm(residual, Norm(t.put(weight), EPS), out, added, add_scale)
        yield residual, total
        yield out, reference.rms_norm(residual.cpu(), Norm(weight, EPS))


def scale(t: CheckTarget) -> Pairs:
    x = t.activations(ROWS, WIDTH)
    t.kernels.rowwise.scale(scaled := t.put(x), 11.3)
    yield scaled, reference.scale(x, 11.3)
    t.kernels.rowwise.scale(scaled := t.put(x), 0.7, t.put(add := t.activations(ROWS, WIDTH)))
    yield scaled, reference.scale(x, 0.7, add)


def softcap(t: CheckTarget) -> Pairs:
    logits = torch.randn(ROWS, SIZE + 5) * 4
    t.kernels.rowwise.softcap(capped := t.put(logits)[:, :SIZE], 3.0)
    yield capped, reference.softcap(logits[:, :SIZE], 3.0)


def glu(t: CheckTarget) -> Pairs:
    gate_up = t.activations(ROWS, 2 * WIDTH)
    out = t.blank(ROWS, WIDTH)
    t.kernels.rowwise.glu(t.put(gate_up), out)
    yield out, reference.glu(gate_up)
    for gating in (GELU_TANH, Gating(slope=1.702, limit=0.8, offset=1.0)):
        gates = t.put(gate_up[:, :WIDTH].contiguous())
        ups = t.put(gate_up)[:, WIDTH:]
        t.kernels.rowwise.glu(gates, out := t.blank(ROWS, WIDTH), gating, ups)
        yield out, reference.glu(gate_up, gating)


def sigmoid_gate(t: CheckTarget) -> Pairs:
    x = t.activations(ROWS, WIDTH)
    add = t.activations(ROWS, WIDTH)
    for gates, added in [(t.activations(ROWS, WIDTH), None), (torch.randn(ROWS, 1), add)]:
        out = t.blank(ROWS, WIDTH)
        t.kernels.rowwise.sigmoid_gate(
            t.put(x), t.put(gates), out, None if added is None else t.put(add)
        )
        yield out, reference.sigmoid_gate(x, gates, added)


def layer_norm(t: CheckTarget) -> Pairs:
    x = t.activations(ROWS, WIDTH) + 1
    add = t.activations(ROWS, WIDTH)
    weight, bias = torch.randn(2, WIDTH)
    t.kernels.rowwise.layer_norm(out := t.put(x), Norm(t.put(weight), EPS), t.put(bias), t.put(add))
    yield out, reference.layer_norm(x, Norm(weight, EPS), bias, add)


def gelu(t: CheckTarget) -> Pairs:
    x = t.activations(ROWS, WIDTH) * 4
    t.kernels.rowwise.gelu(out := t.put(x))
    yield out, reference.gelu(x)


def pool(t: CheckTarget) -> Pairs:
    x = t.activations(CONTEXT, WIDTH)
    spans = torch.tensor([[0, TOKENS], [CONTEXT - 1, 1]]).int()
    t.kernels.rowwise.pool(t.put(x), t.put(spans), out := t.blank(2, WIDTH))
    yield out, reference.pool(x, spans)
