"""The examples that use Dovetail from other Ray code, each on a private Ray."""

import json
import os
import subprocess
import sys

import pytest

from dovetail_engine import LLM, SamplingParams
from dovetail_serve.cluster import local
from tests.serve.running import ROOT, free_port


def run(folder, example, *arguments):
    environment = os.environ | local.private_environment(folder) | {"RAY_ADDRESS": "local"}
    command = [sys.executable, ROOT / "examples" / example, *arguments]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.slow
def test_another_deployment_gets_answers_streams_and_errors_from_the_handle(smollm2, tmp_path):
    printed = run(tmp_path, "composition.py", smollm2, str(free_port()))
    lines = dict(line.partition(": ")[::2] for line in printed.splitlines())
    assert "Paris" in lines["Whole"]
    assert lines["Streamed"] == lines["Whole"]
    assert lines["Refused"].startswith("400 for temperature: temperature must be")


@pytest.mark.slow
def test_a_ray_data_job_answers_each_row_as_llm_does(tiny_model, tmp_path):
    prompts = [{"id": f"row {number}", "prompt": f"the fox {number}"} for number in range(600)]
    (tmp_path / "in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in prompts))
    run(tmp_path, "ray_data.py", tmp_path / "in.jsonl", tmp_path / "out", "--model", tiny_model())
    files = (tmp_path / "out").iterdir()
    rows = [json.loads(line) for file in files for line in file.read_bytes().splitlines()]
    assert sorted(row["id"] for row in rows) == sorted(row["id"] for row in prompts)
    chats = [[{"role": "user", "content": row["prompt"]}] for row in rows]
    params = [SamplingParams(temperature=0.8, max_tokens=32, seed=row["seed"]) for row in rows]
    expected = LLM(tiny_model()).chat(chats, params)
    assert [row["answer"] for row in rows] == [result.outputs[0].text for result in expected]
