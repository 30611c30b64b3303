"""What the command says before it starts anything."""

import re
import tomllib

import pytest
from typer.testing import CliRunner

from dovetail_serve.cli import cli
from tests.released import surface
from tests.serve.running import ROOT


def test_version_prints_the_projects():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    result = CliRunner().invoke(cli, ["--version"])
    assert (result.exit_code, result.output) == (0, f"dovetail {version}\n")


@pytest.mark.parametrize("command", ["serve", "bench", "study"])
def test_help_shows_every_flag_whole_at_80_columns(command):
    narrow = surface.dovetail(command, "--help", COLUMNS="80", TERMINAL_WIDTH="80")
    assert max(map(len, narrow.splitlines())) == 80
    assert "…" not in narrow
    assert set(re.findall(r"--[\w-]+", narrow)) >= surface.flags(command).keys()


@pytest.mark.parametrize(
    ("words", "hint"),
    [
        ("m --tensor-parallel-size 2", "use --stages."),
        ("--tensor_parallel_size=2 m", "use --stages."),
        ("m -tp 2", "use --stages."),
        ("m --no-enable-prefix-caching", "Use --prefix-cache,"),
        ("m --speculative-config.method ngram", "Use --speculation and --draft-model."),
        ("m --trust-remote-code", "Leave it out"),
        ("m --adress auto", "Did you mean --address?"),
    ],
)
def test_an_unknown_flag_gets_a_hint(words, hint):
    assert hint in str(CliRunner().invoke(cli, ["serve", *words.split()]).exception)


@pytest.mark.parametrize(
    ("flags", "value"),
    [([], None), (["--async-scheduling"], True), (["--no-async-scheduling"], False)],
)
def test_a_switch_whose_default_follows_the_device_takes_no_value(monkeypatch, flags, value):
    started = []
    monkeypatch.setattr(
        "dovetail_serve.cli.launch.serve_until_stopped",
        lambda settings, _: started.append(settings),
    )
    assert CliRunner().invoke(cli, ["serve", "m", *flags]).exit_code == 0
    assert [settings.async_scheduling for settings in started] == [value]
