"""The examples in docs/clients.md, run as they are written but for the port."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.serve.running import ROOT, dovetail_serve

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
def test_an_agent_runs_its_tool(server, tmp_path):
    assert run(example("OpenAI Agents SDK", server), tmp_path, TOOLS) == "Paris\n"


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
def test_the_harness_gets_the_log_likelihoods_of_its_transformers_back_end(smollm2, tmp_path):
    write_task(tmp_path / "tasks")
    command = ["lm_eval", "run", "--model", "hf", "--device", "cpu", "--tasks", "capitals"]
    command += ["--model_args", f"pretrained={smollm2},dtype=float32", "--include_path", "tasks"]
    run([*command, "--log_samples", "--output_path", "own"], tmp_path, TOOLS)
    own = scores(tmp_path / "own")
    assert len(own) == 32

    def largest_difference(server):
        run(example("lm-evaluation-harness", server), tmp_path, TOOLS)
        served = scores(tmp_path / "served")
        shutil.rmtree(tmp_path / "served")
        assert [greedy for _, greedy in served] == [greedy for _, greedy in own]
        return max(abs(one[0] - other[0]) for one, other in zip(served, own, strict=True))

    options = ["--served-model-name", "smol", "--device", "cpu", "--max-model-len", 2048]
    with dovetail_serve(tmp_path, smollm2, *options, "--dtype", "float32") as exact:
        in_float32 = largest_difference(exact)
    with dovetail_serve(tmp_path, smollm2, *options, "--precision", "precise") as rounded:
        in_bfloat16 = largest_difference(rounded)
    print(f"Largest differences: {in_float32:.2g} in float32, {in_bfloat16:.2g} in bfloat16")
    assert in_float32 < 1e-3
    assert in_bfloat16 < 0.12


@outside
def test_a_load_tool_runs_unchanged(server, tmp_path):
    run(example("GuideLLM", server), tmp_path, TOOLS)
    (benchmark,) = json.loads((tmp_path / "load.json").read_text())["benchmarks"]
    totals = benchmark["metrics"]["request_totals"]
    assert (totals["successful"], totals["errored"]) == (12, 0)
    assert benchmark["metrics"]["output_token_count"]["successful"]["mean"] == 16
