"""Compact panels hold every bf16 value exactly, in about three quarters of the memory."""

import mmap

import numpy as np
import pytest
import torch

from dovetail_kernels.cpu.backend import cpu_kernels
from dovetail_kernels.cpu.linear import bf16, compact, tiles
from dovetail_kernels.cpu.linear.panels import PANEL
from dovetail_kernels.cpu.runtime import x86

needs_the_instruction = pytest.mark.skipif(not x86.HAS_BF16, reason="needs AVX-512 BF16")


@pytest.fixture
def kernels(monkeypatch):
    monkeypatch.setattr(compact, "TILES", {bf16.NATIVE})
    monkeypatch.setattr(tiles, "fast_tile", lambda _: bf16.NATIVE)
    return cpu_kernels(2)


@pytest.fixture
def linear(kernels):
    return kernels.linear


def rows_of(linear, weight):
    out = torch.empty(weight.out_features, weight.in_features)
    linear.embed(torch.arange(len(out), dtype=torch.int32), weight, out)
    return out


def as_multiplied(matrix):
    return matrix.float().masked_fill(matrix.abs() < 2.0**-56, 0)


def with_outliers(columns, depth):
    """Each chunk of the nth panel has n values that are far below the rest."""
    matrix = (torch.rand(columns, depth) + 0.5) * torch.randn(columns, depth).sign()
    for panel, rows in enumerate(matrix.split(PANEL)):
        for chunk in rows.split(compact.DEPTH, dim=1):
            places = torch.randperm(chunk.numel())[:panel]
            chunk[places // chunk.shape[1], places % chunk.shape[1]] *= 1e-9
    return matrix.bfloat16()


@pytest.mark.parametrize("order", ["sorted", "shuffled"])
def test_every_bit_pattern_comes_back(linear, order):
    patterns = torch.arange(1 << 16) if order == "sorted" else torch.randperm(1 << 16)
    matrix = patterns.to(torch.uint16).view(torch.bfloat16).view(-1, compact.DEPTH)
    read = rows_of(linear, linear.pack(matrix))
    assert torch.equal(read.view(torch.int32), as_multiplied(matrix).view(torch.int32))


@pytest.mark.parametrize("depth", [1, 6, 128, 131, 324])
def test_any_number_of_outliers_comes_back(linear, depth):
    matrix = with_outliers(PANEL * PANEL - 5, depth)
    assert torch.equal(rows_of(linear, linear.pack(matrix)), matrix.float())


@needs_the_instruction
@pytest.mark.parametrize("depth", [131, 324])
def test_a_product_has_the_bits_of_plain_panels_at_every_row_count(linear, monkeypatch, depth):
    matrix = with_outliers(PANEL * PANEL - 5, depth)
    weight = linear.pack(matrix)
    monkeypatch.setattr(compact, "TILES", ())
    plain = linear.pack(matrix)
    x = torch.randn(100, depth)
    expected = torch.empty(100, len(matrix))
    linear.matmul(x, plain, expected)
    for rows in [*range(1, 27), 100]:
        out = torch.empty(rows, len(matrix))
        linear.matmul(x[:rows], weight, out)
        assert torch.equal(out, expected[:rows]), rows


@needs_the_instruction
def test_a_product_with_the_identity_gives_each_outlier(linear):
    matrix = with_outliers(PANEL * PANEL, 256)
    out = torch.empty(256, len(matrix))
    linear.matmul(torch.eye(256), linear.pack(matrix), out)
    assert torch.equal(out, matrix.float().T)


def test_a_weight_can_be_overwritten_by_one_that_spills_and_back(linear):
    ordinary = torch.randn(64, 256).bfloat16()
    pruned = ordinary * (torch.rand(64, 256) < 0.5)
    weight = linear.pack(ordinary)
    for matrix in (pruned, ordinary):
        linear.overwrite(weight, matrix)
        assert torch.equal(rows_of(linear, weight), matrix.float())


@needs_the_instruction
def test_a_capture_keeps_what_its_weight_spilt(kernels, linear):
    matrix = (torch.randn(64, 128) * (torch.rand(64, 128) < 0.5)).bfloat16()
    out = torch.empty(128, 64)
    weights = [linear.pack(matrix)]
    replay = kernels.runtime.capture(lambda: linear.matmul(torch.eye(128), weights.pop(), out))
    replay()
    assert torch.equal(out, matrix.float().T)


def test_ordinary_weights_take_under_four_fifths_of_their_size(linear):
    matrix = (torch.randn(512, 2048) * 0.02).bfloat16()
    weight = linear.pack(matrix)
    pages = weight.spill.view(torch.uint8).numpy().reshape(-1, mmap.PAGESIZE)
    spilt = np.count_nonzero(pages.any(1)) * mmap.PAGESIZE
    assert weight.data.nbytes + spilt < 0.8 * matrix.nbytes
