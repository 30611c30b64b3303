"""Checks of products and look-ups, with float and quantised weights."""

import torch

from dovetail_kernels.checks.target import ROWS, SIZE, TOKENS, WIDTH, CheckTarget, Pairs
from dovetail_kernels.quantised import Scheme, dequantise
from dovetail_kernels.random_weights import random_quantised
from dovetail_kernels.reference import linear as reference


def embed(target: CheckTarget) -> Pairs:
    table = target.matrix(SIZE, WIDTH)
    out = target.blank(ROWS, WIDTH)
    ids = torch.randint(SIZE, (ROWS,), dtype=torch.int32)
    target.kernels.linear.embed(target.put(ids), target.kernels.linear.pack(table), out)
    yield out, table[ids]


def matmul(target: CheckTarget) -> Pairs:
    matrix = target.matrix(SIZE, WIDTH)
    for rows, bias in [(1, None), (TOKENS, torch.randn(SIZE).to(target.dtype))]:
        x = target.activations(rows, WIDTH)
        out = target.blank(rows, SIZE)
        target.kernels.linear.matmul(target.put(x), target.kernels.linear.pack(matrix, bias), out)
        yield out, reference.matmul(target.as_multiplied(x), matrix, bias)


def overwrite(target: CheckTarget) -> Pairs:
    """On a weight that has only some rows of its matrix."""
    old_bias, bias = torch.randn(2, SIZE).to(target.dtype)
    packed = target.kernels.linear.pack(target.matrix(SIZE, WIDTH), old_bias)
    weight = target.kernels.linear.part_of(packed, whole_rows=4 * SIZE)
    matrix = target.matrix(SIZE, WIDTH)
    target.kernels.linear.overwrite(weight, matrix, bias)
    x = target.activations(ROWS, WIDTH)
    out = target.blank(ROWS, SIZE)
    target.kernels.linear.matmul(target.put(x), weight, out)
    yield out, reference.matmul(target.as_multiplied(x), matrix, bias)


def quantised(scheme: Scheme, target: CheckTarget) -> Pairs:
    """`embed` and `matmul`, on one matrix of a scheme."""
    size = 77
    depth = 3 * scheme.block
    matrix = random_quantised(scheme, size, depth)
    weight = target.kernels.linear.pack(matrix)
    ids = torch.randint(size, (ROWS,), dtype=torch.int32)
    out = target.blank(ROWS, depth)
    target.kernels.linear.embed(target.put(ids), weight, out)
    yield out, target.as_kept(dequantise(matrix))[ids]
    plain = reference.round_weights(matrix, target.activation_dtype)
    for rows in (513, 67, 1):  # A GPU's tiles follow the row count.
        x = target.activations(rows, depth)
        out = target.blank(rows, size)
        target.kernels.linear.matmul(target.put(x), weight, out)
        yield out, reference.matmul(target.as_multiplied(x, scheme), plain)
