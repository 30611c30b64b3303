"""`dovetail doctor`."""

import math
import os
import subprocess
import sys

import pytest
import torch

from dovetail_kernels import checks
from dovetail_kernels.checks import CHECKS
from dovetail_kernels.cpu.linear.tiles import fast_tile
from dovetail_kernels.cpu.rowwise.backend import CpuRowwise
from dovetail_kernels.cpu.sampling.backend import CpuSampling
from dovetail_kernels.gpu.tuning import backend as tuning_backend
from dovetail_kernels.gpu.tuning.tuner import Tuner
from dovetail_kernels.interface.tuning import TuningCase
from dovetail_kernels.quantised import SCHEMES
from dovetail_serve.cli import main
from tests.backends import ON_GPU, select
from tests.kernels.tuning.row_sums import REORDERED, SMALL, RowSums


def complaint(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["dovetail", "doctor", *arguments])
    with pytest.raises(SystemExit) as ending:
        main()
    return ending.value.code


def test_a_sound_machine_is_described_and_passes_without_ray():
    without_ray = (
        "import sys; sys.modules['ray'] = None; from dovetail_serve.cli import main; main()"
    )
    command = [sys.executable, "-c", without_ray, "doctor", "--device", "cpu"]
    environment = os.environ | {"DOVETAIL_THREADS": "3", "DOVETAIL_CPU_LANES": ""}
    report = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert report.returncode == 0, report.stdout + report.stderr
    lines = {line.split()[0]: line for line in report.stdout.splitlines() if line}
    lanes = 16 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 8
    assert f"torch {torch.__version__.partition('+')[0]}" in lines["versions"]
    assert "cpu: " in lines["device"] and f"{lanes} floats" in lines["vectors"]
    assert "3 for each replica" in lines["threads"] and "Numba" in lines["path"]
    assert report.stdout.count("  ok  ") == len(CHECKS)
    assert f"{fast_tile(SCHEMES['Q8_0'])} for Q8_0, Q4_0" in lines["tiles"]
    assert "fp32 for FP8" in lines["tiles"]


def test_a_wrong_kernel_and_one_that_raises_are_named_and_the_rest_still_run(monkeypatch, capsys):
    def refuse(*_):
        raise RuntimeError("no\ncompiler")

    monkeypatch.setattr(CpuRowwise, "layer_norm", lambda *_: None)
    monkeypatch.setattr(CpuSampling, "top_k", refuse)
    line = complaint(monkeypatch, "--device", "cpu")
    assert line == "dovetail: These kernels fail on this machine: layer_norm, top_k."
    report = capsys.readouterr().out
    assert "RuntimeError: no compiler" in report and "checks pass" not in report
    assert report.count("FAILED") == 2 and report.count("  ok  ") == len(CHECKS) - 2


def test_the_kernels_are_checked_under_the_configured_precision(monkeypatch, capsys):
    precisions = []

    def compare(target):
        precisions.append(target.kernels.precision)
        yield from checks.linear.matmul(target)

    monkeypatch.setattr(checks, "CHECKS", [checks.Check("matmul", compare, checks.limits.product)])
    monkeypatch.setenv("DOVETAIL_PRECISION", "precise")
    assert not complaint(monkeypatch, "--device", "cpu")
    assert precisions == ["precise"]
    report = capsys.readouterr().out
    assert "precision is precise" in report and "All 1 checks pass." in report


def test_attention_is_checked_on_the_type_of_cache_that_is_asked_for(monkeypatch, capsys):
    attention = [check for check in CHECKS if "attention" in check.name]
    monkeypatch.setattr(checks, "CHECKS", attention)
    assert not complaint(monkeypatch, "--device", "cpu", "--kv-cache-dtype", "fp8_e4m3")
    report = capsys.readouterr().out
    assert "and an FP8 KV cache" in report and "All 2 checks pass." in report


def test_it_names_the_table_of_tiles_and_each_tile_that_was_dropped(monkeypatch, capsys, tmp_path):
    def compare(target):
        problem = RowSums(target.kernels.device, {4: SMALL, math.inf: REORDERED})
        tile = target.kernels.tuning.tuner.tile(problem, 5)
        target.kernels.tuning.tune(TuningCase(problem.name, 1))
        yield problem.sample(5)(tile), torch.ones(5)

    def report():
        assert not complaint(monkeypatch, "--device", device)
        return dict(line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines() if line)

    device = select("triton", monkeypatch)
    monkeypatch.setattr(tuning_backend, "Tuner", lambda store, check: Tuner(store, check=True))
    monkeypatch.setattr(checks, "CHECKS", [checks.Check("sums", compare, checks.limits.exact)])
    monkeypatch.setenv("DOVETAIL_TUNING_DIR", str(tmp_path))
    before = report()
    (table,) = tmp_path.glob("*.json")
    assert before["tiles"] == f"the defaults, because dovetail tune has not written {table}"
    assert before["dropped"].startswith(f"Dropped the tile {REORDERED} of row sums, because its")
    assert report()["tiles"] == f"tuned for 1 of the kernels' shapes, in {table}"


def test_bad_settings_are_one_line(monkeypatch):
    assert "for threads" in complaint(monkeypatch, "--threads", "0")
    assert "for dtype" in complaint(monkeypatch, "--dtype", "int3")
    if not ON_GPU:
        assert "finds no GPU" in complaint(monkeypatch, "--device", "cuda")
    monkeypatch.setenv("DOVETAIL_KERNELS", "fortran")
    assert "must be numba or triton" in complaint(monkeypatch, "--device", "cpu")
