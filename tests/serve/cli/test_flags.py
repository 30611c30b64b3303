"""What the command says before it starts anything."""

import re
import tomllib

import pytest
from typer import rich_utils
from typer.main import get_command
from typer.testing import CliRunner

from dovetail_serve.cli import cli
from tests.serve.running import ROOT


def test_version_prints_the_projects():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    result = CliRunner().invoke(cli, ["--version"])
    assert (result.exit_code, result.output) == (0, f"dovetail {version}\n")


@pytest.mark.parametrize("command", ["serve", "tune", "bench", "study"])
def test_help_shows_every_flag_whole_at_80_columns(command, monkeypatch):
    monkeypatch.setattr(rich_utils, "MAX_WIDTH", 80)
    printed = CliRunner().invoke(cli, [command, "--help"]).output
    narrow = re.sub(r"\x1b\[[\d;]*m", "", printed)
    assert max(map(len, narrow.splitlines())) == 80
    assert "…" not in narrow
    options = [each for each in get_command(cli).commands[command].params if not each.hidden]
    flags = {flag for each in options for flag in each.opts if flag.startswith("--")}
    assert len(flags) > 3
    assert set(re.findall(r"--[\w-]+", narrow)) >= flags


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("m --adress auto", "Unknown setting --adress. Did you mean --address?"),
        ("m --max-replica 2", "Unknown setting --max-replica. Did you mean --max-replicas?"),
        ("m --hf-overides x", "Unknown setting --hf-overides. Did you mean --hf-overrides?"),
        ("--vae-use-tiling m", "Unknown setting --vae-use-tiling."),
        ("m n", "Unexpected argument n. Settings are --name value."),
        ("m --port", "--port needs a value."),
        ("m --api-key --port 1", "--api-key needs a value."),
    ],
)
def test_a_mistake_is_named_and_only_a_misspelling_gets_a_guess(words, message):
    assert str(CliRunner().invoke(cli, ["serve", *words.split()]).exception) == message


@pytest.mark.parametrize(
    ("flags", "setting", "value"),
    [
        ([], "async_scheduling", None),
        (["--async-scheduling"], "async_scheduling", True),
        (["--no-async-scheduling"], "async_scheduling", False),
        ([], "batch_invariant", True),
        (["--batch-invariant"], "batch_invariant", True),
        (["--no-batch-invariant"], "batch_invariant", False),
    ],
)
def test_a_switch_takes_no_value_whatever_its_default(monkeypatch, flags, setting, value):
    started = []
    monkeypatch.setattr(
        "dovetail_serve.cli.launch.serve_until_stopped",
        lambda settings, _: started.append(settings),
    )
    assert CliRunner().invoke(cli, ["serve", "m", *flags]).exit_code == 0
    assert [getattr(settings, setting) for settings in started] == [value]
