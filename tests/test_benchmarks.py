"""The benchmarks still run. What they measure is not judged here."""

import importlib
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("name", ["decoding", "workloads", "layers", "tail", "paths", "kv_cache"])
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


@pytest.mark.slow
def test_ranks_are_measured_against_one_process(tiny_model):
    command = [sys.executable, "-m", "benchmarks.ranks", tiny_model(), "--runs", "1"]
    printed = subprocess.check_output(command, cwd=ROOT, text=True)
    assert (printed.count("× |"), printed.count("% |")) == (3, 2)
