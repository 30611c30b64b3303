"""The examples in docs/clients.md, run as they are written but for the port."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.serve.running import ROOT

SECTIONS = re.split(r"^## ", (ROOT / "docs/clients.md").read_text(), flags=re.MULTILINE)[1:]
EXAMPLES = {
    section.partition("\n")[0]: found.groups()
    for section in SECTIONS
    if (found := re.search(r"```(python|sh)\n(.*?)```", section, re.DOTALL))
}
OUTSIDE = ("OpenAI Agents SDK", "lm-evaluation-harness", "GuideLLM")
TOOLS = os.environ.get("DOVETAIL_TEST_CLIENTS")
"""The folder of the outside tools' programs."""

outside = pytest.mark.skipif(not TOOLS, reason="needs the tools that `make test-clients` installs")

CAPITALS = {
    "France": "Paris",
    "Japan": "Tokyo",
    "Iceland": "Reykjavík",
    "Argentina": "Buenos Aires",
    "Burkina Faso": "Ouagadougou",
    "Moldova": "Chișinău",
    "Malaysia": "Kuala Lumpur",
    "Australia": "Canberra",
}


def run(command, folder, programs):
    offline = ("HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE", "HF_HUB_DISABLE_TELEMETRY")
    env = os.environ | dict.fromkeys(offline, "1") | {"HF_DATASETS_CACHE": str(folder / "cache")}
    env["PATH"] = f"{Path(programs).absolute()}{os.pathsep}{env['PATH']}"
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def example(name, server):
    language, code = EXAMPLES[name]
    program = {"python": "python", "sh": "bash"}[language]
    return [program, "-c", code.replace("http://127.0.0.1:8000", server.url)]


@pytest.mark.parametrize("name", [name for name in EXAMPLES if name not in OUTSIDE])
def test_an_example_answers(server, name, tmp_path, capsys):
    program, _, code = command = example(name, server)
    if program == "python":
        exec(code, {})
    else:
        print(run(command, tmp_path, Path(sys.executable).parent))
    assert "Paris" in capsys.readouterr().out


@outside
def test_an_agent_runs_its_tool_and_reads_the_result(server, tmp_path):
    ran, answer = run(example("OpenAI Agents SDK", server), tmp_path, TOOLS).split("\n", 1)
    assert ran == "The tool ran."
    assert "Paris" in answer


def write_task(folder):
    folder.mkdir()
    cities = [*CAPITALS.values()]
    questions = (
        {"country": country, "choices": (cities * 2)[number : number + 4]}
        for number, country in enumerate(CAPITALS)
    )
    (folder / "capitals.jsonl").write_text("\n".join(map(json.dumps, questions)))
    task = {
        "task": "capitals",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(folder / "capitals.jsonl")}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "Question: What is the capital of {{country}}?\nAnswer:",
        "doc_to_choice": "choices",
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc"}],
    }
    (folder / "capitals.yaml").write_text(json.dumps(task))


def scores(folder):
    """Each choice's log-likelihood, and whether greedy decoding would write it."""
    (path,) = folder.rglob("samples_capitals_*.jsonl")
    samples = sorted(map(json.loads, path.read_text().splitlines()), key=lambda s: s["doc_id"])
    return [(float(score), greedy) for s in samples for score, greedy in s["filtered_resps"]]


@outside
def test_the_harness_gets_the_log_likelihoods_of_its_transformers_back_end(
    server, smollm2, tmp_path
):
    write_task(tmp_path / "tasks")
    run(example("lm-evaluation-harness", server), tmp_path, TOOLS)
    command = ["lm_eval", "run", "--model", "hf", "--device", "cpu", "--tasks", "capitals"]
    command += ["--model_args", f"pretrained={smollm2},dtype=float32", "--include_path", "tasks"]
    run([*command, "--log_samples", "--output_path", "own"], tmp_path, TOOLS)
    pairs = [*zip(scores(tmp_path / "served"), scores(tmp_path / "own"), strict=True)]
    largest = max(abs(served[0] - own[0]) for served, own in pairs)
    print(f"Largest difference in {len(pairs)} log-likelihoods: {largest:.2g}")
    assert len(pairs) == 32
    assert largest < 0.1  # The server's KV cache is in bf16.
    assert all(served[1] == own[1] for served, own in pairs)


@outside
def test_a_load_tool_runs_unchanged(server, tmp_path):
    run(example("GuideLLM", server), tmp_path, TOOLS)
    (benchmark,) = json.loads((tmp_path / "load.json").read_text())["benchmarks"]
    totals = benchmark["metrics"]["request_totals"]
    assert (totals["successful"], totals["errored"]) == (12, 0)
    assert benchmark["metrics"]["output_token_count"]["successful"]["mean"] == 16
