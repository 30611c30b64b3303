"""The back end's own problems meet what the start-up check and the timer ask of them."""

import functools

import pytest

from dovetail_engine.protocol.options import EngineOptions
from dovetail_engine.tuning import load_tuning
from dovetail_kernels.gpu.tuning import backend
from dovetail_kernels.gpu.tuning.tuner import Tuner
from tests import tiny

slow = pytest.mark.slow
SHAPE = {
    "num_hidden_layers": 1,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_key_value_heads": 1,
}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}


@pytest.mark.parametrize(
    ("family", "shape", "quantize"),
    [
        pytest.param("llama", SHAPE, None, marks=slow),
        pytest.param("llama", SHAPE, "q8_0", marks=slow),
        pytest.param("mixtral", SHAPE | EXPERTS, None, marks=slow),
        ("mixtral", SHAPE | EXPERTS, "q8_0"),
    ],
    ids=["dense", "quantised", "experts", "quantised experts"],
)
def test_every_default_tile_passes_the_check_on_a_sample_that_could_fail_it(
    triton_device, tmp_path, monkeypatch, family, shape, quantize
):
    monkeypatch.setattr(backend, "Tuner", lambda store, check: Tuner(store, check=True))
    options = EngineOptions(
        device=triton_device.type,
        dtype="bfloat16",
        quantize=quantize,
        max_batch_tokens=2,
        tuning_dir=str(tmp_path),
    )
    tuning = load_tuning(str(tiny.save_random(tmp_path / "model", family, shape)), options, 0)
    assert tuning.tuner.problems and not tuning.dropped_tiles()
    for name, in_use in tuning.tuner.problems.items():
        result = in_use.problem.sample(3)(in_use.problem.plain_tile).float()
        assert not result.isnan().any() and len(result.unique()) > 2, name


def variants_that_only_samples_use(shape, scheme):
    """Run each tile in use on other row counts, as a graph would capture it."""
    from benchmarks.no_ops import no_op_engine, no_op_launches
    from benchmarks.shapes import SHAPES
    from tests.capture_check import allocations_of

    with no_op_launches() as launches:
        engine = no_op_engine(launches, SHAPES[shape] | {"num_hidden_layers": 2}, scheme)
        problems = engine.executor.worker.kernels.tuning.tuner.problems.values()
        assert problems
        launches.variants.clear()
        for in_use in problems:
            for tile in in_use.tiles:
                for rows in (16, 2 * tile.block_m + 5):
                    run = functools.partial(in_use.problem.sample(rows), tile)
                    run()
                    allocations_of(run)
        return [f"{variant.name}: {variant.key}" for variant in launches.variants]


@slow
@pytest.mark.parametrize(
    ("shape", "scheme"), [("Qwen3-8B", None), ("Qwen3-30B-A3B", "FP8"), ("gpt-oss-20b", "MXFP4")]
)
def test_a_sample_can_be_captured_and_runs_the_very_kernels_that_steps_do(
    uninterpreted, shape, scheme
):
    assert uninterpreted(variants_that_only_samples_use, shape, scheme) == []
