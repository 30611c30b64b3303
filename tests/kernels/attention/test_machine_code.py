"""What attention's inner loops are made of on sm_90, and that its tiles fit each chip."""

import re
from unittest import mock

import pytest
import torch
import triton

from benchmarks.no_ops import CHIPS, AbsentChip
from dovetail_kernels.gpu.arrivals import ArrivalCounters
from dovetail_kernels.gpu.attention import paged
from dovetail_kernels.gpu.attention.problem import AttentionProblem
from dovetail_kernels.gpu.tuning.tiles import tile_for
from dovetail_kernels.interface.attention import Heads
from tests.kernels.machine_code import product_loops
from tests.kernels.resources import resources_of

META = torch.device("meta")
QWEN3_8B = Heads(32, 8, 128)
PUBLISHED_HEADS = [
    Heads(64, 8, 64),
    Heads(32, 8, 80),
    QWEN3_8B,
    Heads(16, 8, 256),
    Heads(16, 2, 512),
]
TOWER_HEADS = [Heads(12, 12, 64), Heads(16, 16, 72)]
SM_REGISTERS = 64 << 10
SM_SHARED_BYTES = 228 << 10
RESERVED_SHARED_BYTES = 1 << 10


def compiled_tile(heads, rows, chip=90, scale_pitch=0):
    """The resources of the default tile for this many rows, with its loops and its code."""
    triton.runtime.driver.set_active(AbsentChip(chip))
    kernel = paged._paged_attention_kernel
    kernel.device_caches.clear()  # They are for the chip of an earlier call.
    run = kernel.run
    found = []

    def compile_only(*arguments, **options):
        found.append(run(*arguments, **options | {"warmup": True}))

    problem = AttentionProblem(heads, torch.bfloat16, META, 264, ArrivalCounters(META), scale_pitch)
    with mock.patch.object(kernel, "run", compile_only):
        problem.sample(1)(tile_for(problem.default_tiles, rows))
    (compiled,) = found
    loops = product_loops(compiled, shortest_path=True)
    return resources_of(compiled) | {
        "decode": next(loop for loop in loops if not loop["HGMMA"]),
        "prefill": next((loop for loop in loops if loop["HGMMA"]), None),
        "ttgir": compiled.asm["ttgir"],
    }


@pytest.fixture(scope="module")
def tiles(uninterpreted):
    return {rows: uninterpreted(compiled_tile, QWEN3_8B, rows) for rows in (1, 256, 8192)}


def test_an_unmasked_block_of_a_prompt_is_little_more_than_its_products_and_its_softmax(tiles):
    """A thread has 32 scores, and 16 bytes of each of four keys and values."""
    loop = tiles[8192]["prefill"]
    assert loop["HGMMA"] == 128 // 16 + 64 // 16
    assert loop["WARPGROUP"] == 3  # Each product is started, and only the scores' is waited for.
    assert loop["LDGSTS"] == 8
    assert loop["MUFU"] == 32 + 2
    assert loop["FSEL"] == loop["STS"] == 0
    assert loop.total() <= 400


def test_decode_rows_get_a_tile_of_16_queries_with_async_copies_in_every_launch(tiles):
    for tile in tiles.values():
        loop = tile["decode"]
        threads = 32 * tile["warps"]
        assert loop["LDGSTS"] * 16 * threads == 2 * 64 * 128 * 2
        # Each warp has its share of both products, and four steps for the rows' sums.
        assert loop["HMMA"] == 2 * 64 // tile["warps"] + 4
        assert loop.total() * tile["warps"] <= 1900


def test_up_to_a_full_batch_two_programs_share_a_multiprocessor(tiles):
    for tile in (tiles[1], tiles[256]):
        assert 2 * 32 * tile["warps"] * tile["registers"] <= SM_REGISTERS
        assert 2 * (tile["shared"] + RESERVED_SHARED_BYTES) <= SM_SHARED_BYTES
    assert tiles[256]["prefill"]["WARPGROUP"] == 3


@pytest.fixture(scope="module")
def fp8_tile(uninterpreted):
    """It has both a decode loop and a prefill loop."""
    return uninterpreted(compiled_tile, QWEN3_8B, 256, scale_pitch=16)


def test_an_fp8_cache_is_copied_as_bytes_and_multiplied_in_16_bits(fp8_tile):
    """A thread copies 16 bytes of each of four keys and values, and one pair of scales."""
    assert fp8_tile["prefill"]["HGMMA"] == 128 // 16 + 64 // 16
    for loop in (fp8_tile["decode"], fp8_tile["prefill"]):
        assert loop["LDGSTS"] == 4 + 4 + 1
        assert loop["HFMA2"] == 64
        assert loop["QGMMA"] == 0
        assert loop.total() <= 880


def test_no_sum_follows_the_layout_of_its_tile(tiles, fp8_tile):
    """The interpreter cannot show this. `kWidth` is how `mma.sync` groups the terms of a sum."""
    for tile in [*tiles.values(), fp8_tile]:
        reductions = re.findall(r'"tt\.reduce".*?arith\.(\w+)', tile["ttgir"], re.DOTALL)
        assert set(reductions) == {"maxnumf"}
        assert set(re.findall(r"kWidth = (\d+)", tile["ttgir"])) == {"2"}
        assert tile["spilled"] == 0


@pytest.mark.slow
@pytest.mark.parametrize("chip", [80, 86, 90, 100])
@pytest.mark.parametrize("heads", PUBLISHED_HEADS, ids=str)
def test_no_default_tile_of_an_fp8_cache_spills(uninterpreted, heads, chip):
    for rows in (1, 256, 8192):
        tile = uninterpreted(compiled_tile, heads, rows, chip, scale_pitch=16)
        assert tile["shared"] <= CHIPS[chip][1] << 10
        assert tile["spilled"] == 0
        assert set(re.findall(r"kWidth = (\d+)", tile["ttgir"])) == {"2"}


@pytest.mark.slow
@pytest.mark.parametrize("chip", [80, 86, 90, 100])
@pytest.mark.parametrize("heads", PUBLISHED_HEADS + TOWER_HEADS, ids=str)
def test_every_default_tile_fits_its_chip(uninterpreted, heads, chip):
    for rows in (1, 256, 8192):
        tile = uninterpreted(compiled_tile, heads, rows, chip)
        assert tile["shared"] <= CHIPS[chip][1] << 10
        if chip == 90:
            assert tile["spilled"] == 0
            assert tile["prefill"] is None or tile["prefill"]["WARPGROUP"] == 3
