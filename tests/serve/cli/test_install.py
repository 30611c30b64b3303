"""Dovetail works once installed, away from the checkout."""

import subprocess
import sys

import pytest

from tests.serve.running import ROOT, free_port, launched


@pytest.mark.slow
def test_a_wheel_and_a_git_url_each_install_a_server_that_answers(smollm2, tmp_path):
    subprocess.run([sys.executable, "-m", "build", "--wheel", "-o", tmp_path, ROOT], check=True)
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
    pip, dovetail = tmp_path / "venv/bin/pip", tmp_path / "venv/bin/dovetail"
    for source in (next(tmp_path.glob("*.whl")), f"git+{ROOT.as_uri()}"):
        subprocess.run([pip, "install", "-q", "-c", ROOT / "constraints.txt", source], check=True)
        port = free_port()
        with launched([dovetail, "serve", smollm2, "--port", port], port, tmp_path) as server:
            body = {"prompt": "The capital of France is", "temperature": 0}
            assert "Paris" in server.post("/v1/completions", **body).json()["choices"][0]["text"]
        subprocess.run([pip, "uninstall", "-qy", "dovetail-serve"], check=True)
