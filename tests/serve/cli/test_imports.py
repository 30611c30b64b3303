"""The command starts quickly, because it loads nothing heavy before a subcommand needs it."""

import subprocess
import sys

COMMANDS = ["serve", "batch", "verify", "tune", "bench", "study", "doctor"]
EACH_HELP = """
import contextlib, runpy, sys
for command in sys.argv[1:]:
    sys.argv[1:] = [command, "--help"]
    with contextlib.suppress(SystemExit):
        runpy.run_module("dovetail_serve", run_name="__main__")
"""


def test_help_imports_neither_torch_nor_ray():
    arguments = [sys.executable, "-X", "importtime", "-c", EACH_HELP, *COMMANDS]
    done = subprocess.run(arguments, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert all(f"dovetail {command}" in done.stdout for command in COMMANDS)
    assert "typer" in imported
    assert not imported & {"torch", "ray", "transformers", "numba"}
