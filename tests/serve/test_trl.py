"""TRL's own trainer, unchanged, against the real server. `make test-clients` installs it."""

import json
import os
import statistics
import sys
from pathlib import Path

import pytest

from tests.serve.ingress.test_client_examples import TOOLS, outside, run
from tests.serve.running import ROOT, dovetail_serve

pytestmark = [outside, pytest.mark.ray]


@pytest.fixture(scope="module")
def train(smollm2, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trl")
    run([sys.executable, ROOT / "examples/vllm_stand_in.py", folder / "stand-in"], folder, TOOLS)
    flags = ["--weight-update-dir", folder, "--dtype", "float32", "--precision", "precise"]
    flags += ["--logprobs-mode", "processed_logprobs", "--return-sampling-mask"]
    path = os.pathsep.join([str(folder / "stand-in"), os.environ.get("PYTHONPATH", "")])
    with dovetail_serve(folder, smollm2, *flags) as server:

        def steps(name, *arguments):
            command = ["env", f"PYTHONPATH={path}", Path(TOOLS).absolute() / "python"]
            command += [ROOT / "examples/trl_grpo.py", smollm2, folder / name, "--url", server.url]
            lines = run([*command, *arguments], folder, TOOLS).splitlines()
            print(*(found := [line for line in lines if line.startswith('{"step"')]), sep="\n")
            return [*map(json.loads, found)]

        yield steps


def test_grpo_raises_its_reward_on_the_servers_own_logprobs(train):
    steps = train("plain")
    assert len(steps) == 12
    assert max(step["max_gap"] for step in steps) < 1e-3
    rewards = [step["reward"] for step in steps]
    assert statistics.mean(rewards[-3:]) > statistics.mean(rewards[:3]) + 0.2


def test_grpo_agrees_under_a_cut_off_and_a_temperature(train):
    steps = train("masked", "--steps", "3", "--top-k", "20", "--temperature", "0.7")
    assert len(steps) == 3
    assert max(step["max_gap"] for step in steps) < 1e-3
