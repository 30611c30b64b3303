"""The benchmarks still run. What they measure is not judged here."""

import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("name", ["decoding", "layers", "tail", "paths"])
def test_a_benchmark_prints_its_ratios_at_toy_sizes(name):
    command = [sys.executable, "-m", f"benchmarks.{name}", "--toy", "--device", "cpu"]
    assert subprocess.check_output(command, cwd=ROOT, text=True).count("× |") >= 2


@pytest.mark.slow
def test_the_gpu_report_passes_its_rehearsal_with_only_what_a_gpu_machine_has(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
    python, report = tmp_path / "venv/bin/python", tmp_path / "report.md"
    packages = ["torch", "triton", "numba", "transformers", "prometheus-client", "pytest"]
    install = [python, "-m", "pip", "install", "-q", "-c", "constraints.txt", *packages]
    subprocess.run(install, cwd=ROOT, check=True)
    make = ["make", "gpu-report", f"PYTHON={python}", f"ARGS=--rehearse --output {report}"]
    subprocess.run(make, cwd=ROOT, check=True)
    assert "Everything passed" in report.read_text()
