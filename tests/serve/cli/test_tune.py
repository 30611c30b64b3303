"""`dovetail tune`, on a tiny model. With no GPU it is rehearsed in the interpreter."""

import json
import os
import re
import subprocess
import sys

import pytest

from dovetail_engine import LLM, SamplingParams
from dovetail_kernels.gpu.tuning.store import TimedTile
from dovetail_kernels.gpu.tuning.tiles import tile_for
from dovetail_kernels.gpu.tuning.tuner import Tuner
from dovetail_serve.cli import main
from tests import backends, tiny


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.save_random(tmp_path_factory.mktemp("tuned"), "llama", {"num_hidden_layers": 1})


@pytest.fixture
def tune(monkeypatch, capsys, tmp_path):
    """Runs the command in this process, and gives its exit status and all that it printed.

    The weights are bf16, since fp32 has only one tile.
    """

    def run(*words):
        arguments = ["dovetail", "tune", "--tuning-dir", tmp_path, "--dtype", "bfloat16", *words]
        monkeypatch.setattr(sys, "argv", [*map(str, arguments)])
        with pytest.raises(SystemExit) as ending:
            main()
        return ending.value.code, "".join(capsys.readouterr())

    return run


class MadeUpTimes:
    """Stands in for the search: a problem's smallest candidate is twice as fast as its default."""

    def __init__(self, monkeypatch):
        self.cases = []
        self.interrupt_after = None
        monkeypatch.setattr("dovetail_kernels.gpu.tuning.backend.best_tile", self._best_tile)

    def _best_tile(self, problem, rows, timer):
        if len(self.cases) == self.interrupt_after:
            raise KeyboardInterrupt
        self.cases.append((problem.name, rows))
        default = tile_for(problem.default_tiles, rows)
        others = [tile for tile in problem.candidates(rows) if tile != default]
        return TimedTile(min(others, default=default), 4.0, 8.0), {}


def stored(folder):
    (table,) = folder.glob("*.json")
    content = json.loads(table.read_text())
    return {(name, int(rows)): content[name][rows] for name in content for rows in content[name]}


def test_with_nothing_to_tune_it_says_so_before_it_looks_for_the_model(tune, monkeypatch, tmp_path):
    monkeypatch.setenv("DOVETAIL_KERNELS", "numba")
    status, _ = tune(tmp_path / "absent", "--device", "cpu")
    cause = "The device is cpu." if backends.ON_GPU else "finds no GPU."
    assert status.endswith(f"{cause} The CPU's kernels have nothing to tune.")
    assert not [*tmp_path.iterdir()]


def test_so_it_does_if_it_could_not_store_the_table(tune, monkeypatch, tmp_path):
    backends.select("triton", monkeypatch)
    (tmp_path / "file").touch()
    status, _ = tune(tmp_path / "absent", "--tuning-dir", tmp_path / "file" / "tables")
    assert status.startswith(f"dovetail: The table cannot be stored in {tmp_path}/file/tables")


def test_an_interrupted_run_is_continued_and_the_new_tiles_change_no_bit(
    tune, model, monkeypatch, tmp_path
):
    def answer():
        settings = {"dtype": "bfloat16", "tuning_dir": str(tmp_path), "max_batch_tokens": 2}
        llm = LLM(model, device=device, **settings)
        (result,) = llm.generate([5, 6, 7], SamplingParams(seed=1, max_tokens=2, logprobs=3))
        return result.system_fingerprint, result.outputs[0].token_ids, result.outputs[0].logprobs

    def recorded_tile(tuner, problem, rows):
        tiles[problem.name, rows] = tile(tuner, problem, rows)
        return tiles[problem.name, rows]

    device = backends.select("triton", monkeypatch)
    untuned = answer()
    times = MadeUpTimes(monkeypatch)
    times.interrupt_after = 3
    status, printed = tune(model, "--max-num-batched-tokens", 2)
    assert status == 130 and "Interrupted" in printed
    assert stored(tmp_path).keys() == {*times.cases} and len(times.cases) == 3

    times.interrupt_after = None
    status, printed = tune(model, "--max-num-batched-tokens", 2)
    cases = sorted(times.cases)
    assert status == 0 and f"3 of {len(cases)} cases are stored" in printed
    assert sorted(stored(tmp_path)) == cases and {rows for _, rows in cases} == {1, 2}
    assert re.search(r"\n +2 +8\.0 +4\.0 +2\.00x +\d+x\d+x\d+ \d/\d", printed)

    tiles = {}
    tile = Tuner.tile
    monkeypatch.setattr(Tuner, "tile", recorded_tile)
    assert answer() == untuned
    assert tiles and all(tiles[case]._asdict() == stored(tmp_path)[case]["tile"] for case in tiles)

    tune(model, "--max-num-batched-tokens", 2, "--force")
    assert sorted(times.cases) == sorted(2 * cases)


def test_each_stage_of_each_model_is_tuned_and_no_shape_twice(
    tune, model, tiny_model, monkeypatch, tmp_path
):
    backends.select("triton", monkeypatch)
    times = MadeUpTimes(monkeypatch)
    tune(model, "--max-batch-tokens", 1)
    alone = sorted(times.cases)
    times.cases.clear()
    models = [{"model": str(tiny_model()), "stages": 2}, {"model": str(model)}]
    status, printed = tune("--models", json.dumps(models), "--max-batch-tokens", 1, "--force")
    assert status == 0 and "stage 2 of 2" in printed
    assert sorted(times.cases) == alone


@pytest.mark.slow
def test_the_whole_command_runs_with_real_times_and_without_ray(model, tmp_path, monkeypatch):
    backends.select("triton", monkeypatch)
    without_ray = (
        "import sys; sys.modules['ray'] = None; from dovetail_serve.cli import main; main()"
    )
    command = [sys.executable, "-c", without_ray, "tune", model, "--max-batch-tokens", "1"]
    environment = os.environ | {"DOVETAIL_TUNING_DIR": str(tmp_path), "DOVETAIL_DTYPE": "bfloat16"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert f"of {len(stored(tmp_path))} cases get a new tile" in done.stdout
    assert "Left out" not in done.stdout
