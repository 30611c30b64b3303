"""The `dovetail` command, with one file for each subcommand.

A subcommand imports torch or Ray only when it runs, so that `--help` and a bad flag answer quickly.
"""

import io
import sys
from importlib import metadata
from typing import Annotated

import typer

from dovetail_engine.protocol.errors import ModelError, RequestError
from dovetail_serve.cli import batch, bench, doctor, serve, study, tune
from dovetail_serve.cli.batching.lines import BatchError
from dovetail_serve.cli.benchmarking.load import BenchError
from dovetail_serve.cli.flags import SettingsCommand
from dovetail_serve.settings import SettingsError

cli = typer.Typer(
    help="An LLM inference server on Ray Serve.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"token_normalize_func": lambda name: name.replace("_", "-")},
)
for command in (serve.serve, batch.batch, batch.verify, tune.tune):
    cli.command(cls=SettingsCommand)(command)
cli.command()(bench.bench)
cli.command()(study.study)
cli.command()(doctor.doctor)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"dovetail {metadata.version('dovetail-serve')}")
        raise typer.Exit


@cli.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Declare the flags that come before a subcommand."""


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A model's name that the locale cannot write must not stop the server.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        cli(prog_name="dovetail")
    except (SettingsError, ModelError, RequestError, BenchError, BatchError) as error:
        sys.exit(f"dovetail: {error}")
