"""Checks of products and look-ups, with float and quantised weights."""

import torch

from dovetail_kernels.checks.target import CONTEXT, ROWS, SIZE, TOKENS, WIDTH, CheckTarget, Pairs
from dovetail_kernels.quantised import Scheme, dequantise
from dovetail_kernels.random_weights import random_quantised
from dovetail_kernels.reference import linear as reference


def embed(t: CheckTarget) -> Pairs:
    table = t.matrix(SIZE, WIDTH)
    out = t.blank(ROWS, WIDTH)
    ids = torch.randint(SIZE, (ROWS,), dtype=torch.int32)
    t.kernels.linear.embed(t.put(ids), t.kernels.linear.pack(table), out)
    yield out, table[ids]


def matmul(t: CheckTarget) -> Pairs:
    matrix = t.matrix(SIZE, WIDTH)
    for rows, bias in [(1, None), (TOKENS, torch.randn(SIZE).to(t.dtype))]:
        x = t.activations(rows, WIDTH)
        out = t.blank(rows, SIZE)
        t.kernels.linear.matmul(t.put(x), t.kernels.linear.pack(matrix, bias), out)
        yield out, reference.matmul(t.as_multiplied(x), matrix, bias)


def overwrite(t: CheckTarget) -> Pairs:
    """On a weight that has only some rows of its matrix."""
    rows = range(5, CONTEXT)
    old_bias, bias = torch.randn(2, SIZE).to(t.dtype)
    weight = t.kernels.linear.pack(t.matrix(SIZE, WIDTH), old_bias, rows)
    matrix = t.matrix(SIZE, WIDTH)
    t.kernels.linear.overwrite(weight, matrix, bias)
    x = t.activations(ROWS, WIDTH)
    out = t.blank(ROWS, len(rows))
    t.kernels.linear.matmul(t.put(x), weight, out)
    yield out, reference.matmul(t.as_multiplied(x), matrix, bias)[:, rows.start : rows.stop]


def quantised(scheme: Scheme, t: CheckTarget) -> Pairs:
    """`embed`, `matmul` and `head_topk`, on one matrix of a scheme."""
    size = 77
    depth = 3 * scheme.block
    matrix = random_quantised(scheme, size, depth)
    weight = t.kernels.linear.pack(matrix)
    # Triton rounds the weights to the type of the activations.
    plain = t.as_kept(dequantise(matrix))
    ids = torch.randint(size, (ROWS,), dtype=torch.int32)
    t.kernels.linear.embed(t.put(ids), weight, out := t.blank(ROWS, depth))
    yield out, plain[ids]
    for rows in (513, 67, 1):  # A GPU has one kernel for prompts, and several tiles for decode.
        x = t.activations(rows, depth)
        if t.kernels.precision == "fast":  # Rounding these to int8 again changes nothing.
            x = reference.round_to_int8(x)
        out = t.blank(rows, size)
        t.kernels.linear.matmul(t.put(x), weight, out)
        yield out, (logits := reference.matmul(x, plain))
    # Near ties may fall either way, so an id is judged by the logit that it points to.
    best, summary = t.kernels.sampling.head_topk(t.put(x), weight, size, 4, None)
    yield best.values, logits.topk(4).values
    yield best.values, logits.gather(1, best.ids.cpu())
    yield summary.logsumexp, logits.logsumexp(1)
