"""The command starts quickly, because it loads nothing heavy before a subcommand needs it."""

import subprocess
import sys

import pytest


@pytest.mark.parametrize("command", ["serve", "batch", "verify", "bench", "study", "doctor"])
def test_help_imports_neither_torch_nor_ray(command):
    arguments = [sys.executable, "-X", "importtime", "-m", "dovetail_serve", command, "--help"]
    done = subprocess.run(arguments, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert f"dovetail {command}" in done.stdout and "typer" in imported
    assert not imported & {"torch", "ray", "transformers", "numba"}
