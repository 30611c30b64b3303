"""The benchmarks still run. What they measure is not judged here."""

import importlib
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import gpu_report

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("name", ["decoding", "workloads", "layers", "tail", "paths"])
def test_a_benchmark_prints_its_ratios_at_toy_sizes(name, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [name, "--toy", "--device", "cpu"])
    importlib.import_module(f"benchmarks.{name}").main()
    assert capsys.readouterr().out.count("× |") >= 2


@pytest.mark.slow
def test_the_hosts_step_is_timed_with_no_gpu():
    command = [sys.executable, "-m", "benchmarks.host_step", "--steps", "3", "--runs", "1"]
    compiled = os.environ | {"TRITON_INTERPRET": "0"}
    printed = subprocess.check_output(command, cwd=ROOT, env=compiled, text=True)
    rows = [line.split(" | ") for line in printed.splitlines()[-9:]]
    assert [(row[1], row[4]) for row in rows] == [("1", "1"), ("32", "1"), ("256", "1")] * 3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "rows"),
    [(f"host_engine --runs 1 --beside {ROOT}", 2), ("host_http --runs 1 --rounds 1", 3)],
)
def test_the_hosts_time_for_a_token_is_measured(command, rows):
    arguments = f"-m benchmarks.{command} --streams 4 --tokens 50".split()
    printed = subprocess.check_output([sys.executable, *arguments], cwd=ROOT, text=True)
    assert printed.count("× |") == rows


def test_a_part_of_the_gpu_report_that_runs_out_of_time_leaves_the_next_its_own(
    tmp_path, monkeypatch
):
    (tmp_path / "benchmarks").mkdir()
    for name, source in {"__init__": "", "tail": "while True: pass", "paths": "print(42)"}.items():
        (tmp_path / f"benchmarks/{name}.py").write_text(source)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", os.environ.copy())
    flags = "--rehearse --parts tail paths --seconds 2 --output new/report.md"
    monkeypatch.setattr(sys, "argv", ["gpu_report", *flags.split()])
    with pytest.raises(SystemExit) as ended:
        gpu_report.main()
    report = (tmp_path / "new/report.md").read_text()
    assert ended.value.code
    assert re.search(r"out of time.*paths\n\n42\n\n\nFailed: tail, in", report, re.DOTALL)
    assert report.count("## ") == 2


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
