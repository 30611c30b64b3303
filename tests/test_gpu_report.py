"""`make gpu-report`, with stand-ins for the card, for its tests and for vLLM."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import gpu_report, race
from tests import backends, ordering

ROOT = Path(__file__).parents[1]
GIB = 2**30

MOCK_VLLM = """
import json, os, subprocess, sys, types

SamplingParams = types.SimpleNamespace


class LLM:
    def __init__(self, model, *, load_format, skip_tokenizer_init, max_model_len):
        with open(f"{model}/config.json") as file:
            config = json.load(file)
        self.method = config.get("quantization_config", {}).get("quant_method")
        # Like vLLM's engine, it holds the output open. Unlike that, it never ends by itself.
        subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
        with open(os.path.dirname(__file__) + "/starts", "a") as file:
            print(json.dumps([config, max_model_len]), file=file)

    def generate(self, prompts, params, use_tqdm):
        count = params.max_tokens - (self.method == os.environ.get("LOSES_A_TOKEN_IN", ""))
        output = types.SimpleNamespace(token_ids=[0] * count)
        return [types.SimpleNamespace(outputs=[output]) for _ in prompts]
"""


@pytest.fixture
def vllm_python(tmp_path):
    """The Python of an environment that has a mock of vLLM, and nothing else."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "other"], check=True)
    (site,) = tmp_path.glob("other/lib/*/site-packages")
    (site / "vllm.py").write_text(MOCK_VLLM)
    (site / "vllm-0.0.dist-info").mkdir()
    (site / "vllm-0.0.dist-info/METADATA").write_text("Name: vllm\nVersion: 0.0\n")
    return str(tmp_path / "other/bin/python")


@pytest.fixture
def run_report(tmp_path, monkeypatch):
    """It returns the exit status and the report, of a run in the test's own folder."""

    def run(flags):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(os, "environ", os.environ.copy())
        monkeypatch.setattr(sys, "argv", ["gpu_report", "--output", "new/a.md", *flags.split()])
        with pytest.raises(SystemExit) as ended:
            gpu_report.main()
        report = tmp_path / "new/a.md"
        return ended.value.code, report.read_text() if report.exists() else None

    return run


def stand_ins(folder, **sources):
    (folder / "benchmarks").mkdir()
    for name, source in (sources | {"__init__": ""}).items():
        (folder / f"benchmarks/{name}.py").write_text(source)


def cells(markdown):
    rows = [line.split("|")[1:-1] for line in markdown.splitlines() if line.startswith("|")]
    return [[cell.strip() for cell in row] for row in rows[2:]]


def test_a_part_that_runs_out_of_time_leaves_the_next_its_own(tmp_path, run_report):
    stand_ins(tmp_path, tail="while True: pass", paths="print(42)")
    status, report = run_report("--rehearse --parts tail paths --seconds 2")
    assert status
    assert re.search(r"Failed: tail\..*out of time.*paths\n\n42\n", report, re.DOTALL)


def test_failed_tests_come_first_and_are_saved_before_any_timing(tmp_path, run_report, monkeypatch):
    stand_ins(tmp_path, paths="print(open('new/a.md').read().split()[0], 'was saved')")
    (tmp_path / "test_a.py").write_text("def test_sum(): assert 1 + 1 == 3")
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setattr(gpu_report, "TESTS_OF_TRITON", ["test_a.py"])
    monkeypatch.setattr(gpu_report, "TESTS_OF_EACH_BACK_END", [])
    status, report = run_report("--rehearse --parts paths tests")
    assert status
    assert report.startswith("**CORRECTNESS FAILED")
    assert re.search(r"assert \(1 \+ 1\) == 3.*\*\*CORRECTNESS was saved", report, re.DOTALL)


def test_shards_share_out_a_files_tests():
    tests = list(range(7))
    shards = [tests.copy() for _ in range(3)]
    for number, items in enumerate(shards, 1):
        ordering.keep_shard(items, f"{number}/3")
    assert shards == [[0, 3, 6], [1, 4], [2, 5]]


def test_the_tests_that_it_names_exist():
    files = gpu_report.TESTS_OF_TRITON + gpu_report.TESTS_OF_EACH_BACK_END
    assert [file for file in files if not (ROOT / file).exists()] == []


@pytest.mark.skipif(backends.ON_GPU, reason="needs a machine with no GPU")
def test_what_a_machine_lacks_is_said_plainly(run_report, vllm_python):
    assert "finds no GPU" in run_report("")[0]
    command = [vllm_python, "-m", "benchmarks.gpu_report"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.stderr.startswith(f"{vllm_python} lacks torch, triton, numba,")


@pytest.mark.parametrize(
    ("gib", "skipped"),
    [(79, []), (40, [2, 6]), (23.6, [1, 2, 6]), (15.6, [0, 1, 2, 3, 6, 7])],
)
def test_rows_that_do_not_fit_the_card_are_skipped(gib, skipped):
    rows = cells(race.Race(race.CASES, gib * GIB, None).markdown())
    assert len(rows) == 8
    assert [at for at, row in enumerate(rows) if row[2].startswith("skipped: needs")] == skipped


def test_vllm_runs_in_another_environment_and_its_failure_costs_one_row(vllm_python, monkeypatch):
    monkeypatch.chdir(ROOT)
    monkeypatch.setenv("LOSES_A_TOKEN_IN", "fp8")
    monkeypatch.setattr(race, "DEFAULT", None)
    monkeypatch.setattr(race, "NOT_INVARIANT", None)
    contest = race.Race(race.CASES[1:], 79 * GIB, vllm_python)
    list(contest.run(seconds=100))

    figures = [row[3] for row in cells(contest.markdown())]
    assert figures[0] == "failed"
    assert all(re.fullmatch(r"[\d,]+ \(.*\)", figure) for figure in figures[1:])
    assert "15 tokens came, and not 16" in contest.markdown()
    (log,) = Path(vllm_python).parents[1].glob("lib/*/site-packages/starts")
    configs, windows = zip(*map(json.loads, log.read_text().splitlines()), strict=True)
    assert [config["num_hidden_layers"] for config in configs] == [36, 36, 48, 24]
    assert configs[3]["architectures"] == ["GptOssForCausalLM"]
    assert configs[3]["quantization_config"] == {"quant_method": "mxfp4"}
    assert set(windows) == {None}


def test_an_engine_that_runs_out_of_time_is_stopped(tmp_path, monkeypatch):
    stand_ins(tmp_path, contender="import time; time.sleep(600)")
    monkeypatch.chdir(tmp_path)
    contest = race.Race(race.CASES[1:2], 79 * GIB, None)
    list(contest.run(seconds=0.1))
    assert list(contest.failures.values()) == ["Stopped: out of time.\n"] * 2


def test_the_ratios_follow_from_the_seconds_and_warnings_are_shown(tmp_path, monkeypatch):
    source = """
import json, sys
job = json.loads(sys.argv[1])
middle = 2 if job["engine"] == "vllm" else 1 if job["batch_invariant"] else 0.8
print("Dovetail warns: no graphs.")
for load in job["loads"]:
    print("RESULT", json.dumps([load, [middle, 4, 0.5]]))
"""
    stand_ins(tmp_path, contender=source)
    monkeypatch.chdir(tmp_path)
    contest = race.Race(race.CASES[:1], 79 * GIB, sys.executable)
    list(contest.run(seconds=100))
    _, streams, _, prompt = cells(contest.markdown())
    assert streams[2:] == [
        "32,768 (8,192–65,536)",
        "16,384 (8,192–65,536)",
        "2.00×",
        "3,910 (vLLM)",
        "4,200",
        "7.80×",
        "40,960 (8,192–65,536)",
        "1.25×",
    ]
    assert prompt[2] == "8,192 (2,048–16,384)"
    assert contest.markdown().endswith("|\n\n- On Qwen3-8B bf16, Dovetail warns: no graphs.")


@pytest.mark.slow
def test_it_passes_its_rehearsal_with_only_what_a_gpu_machine_has(tmp_path, vllm_python):
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
    python = tmp_path / "venv/bin/python"
    report = tmp_path / "report.md"
    install = [python, "-m", "pip", "install", "-q", "-c", "constraints.txt", *gpu_report.PACKAGES]
    subprocess.run(install, cwd=ROOT, check=True)
    flags = f"--rehearse --output {report} --vllm-python {vllm_python}"
    subprocess.run(
        ["make", "gpu-report", f"PYTHON={python}", f"ARGS={flags}"], cwd=ROOT, check=True
    )
    assert re.match(r"Correctness passed.*Nothing failed", report.read_text(), re.DOTALL)
