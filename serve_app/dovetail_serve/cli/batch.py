"""`dovetail batch` and `dovetail verify`."""

import asyncio
from pathlib import Path
from typing import Annotated, Any

import typer

from dovetail_serve.cli.batching.clients import Connection, url_client
from dovetail_serve.cli.batching.running import run_batch
from dovetail_serve.cli.batching.verifying import verify_batch
from dovetail_serve.cli.flags import add_setting_flags, given_settings
from dovetail_serve.settings import SettingsError, load_settings

Input = Annotated[Path, typer.Argument(metavar="INPUT", help="Requests, in OpenAI's batch JSONL.")]
Url = Annotated[str | None, typer.Option(help="A server to use, in place of --model.")]
Config = Annotated[Path | None, typer.Option(help="A YAML file of settings, in place of --model.")]
Concurrency = Annotated[
    int, typer.Option(min=0, max=4096, help="Requests at once. 0 is 64, or two batches if more.")
]
Partial = Annotated[
    bool, typer.Option("--partial", help="Allow requests that have failed or have not run yet.")
]


def _connection(url: str | None, config: Path | None, flag_values: dict[str, Any]) -> Connection:
    if url is None:
        settings = load_settings(flag_values, config)
        from dovetail_serve.cli.batching.local import local_client

        return local_client(settings)
    for name in sorted(flag_values.keys() - {"api_key"}) + ["config"] * bool(config):
        flag = name.replace("_", "-")
        raise SettingsError(f"--{flag} cannot go with --url: the server has its own settings.")
    key = load_settings(flag_values | {"model": "unused", "models": []}).api_key
    return url_client(url, key.get_secret_value() if key else None)


@add_setting_flags
def batch(
    context: typer.Context,
    source: Input,
    output: Annotated[Path, typer.Option("--output", "-o", help="A later run goes on from it.")],
    url: Url = None,
    config: Config = None,
    concurrency: Concurrency = 0,
    **_: Any,
) -> None:
    """Answer a file of requests, with --model in this process or with a server's --url."""
    connection = _connection(url, config, given_settings(context))
    if not asyncio.run(run_batch(source, output, connection, concurrency)):
        raise typer.Exit(1)


@add_setting_flags
def verify(
    context: typer.Context,
    source: Input,
    output: Annotated[Path, typer.Argument(help="What dovetail batch wrote for them.")],
    url: Url = None,
    config: Config = None,
    concurrency: Concurrency = 0,
    partial: Partial = False,
    **_: Any,
) -> None:
    """Check that each request has one answer: what --model, or the server at --url, gives."""
    connection = _connection(url, config, given_settings(context))
    if not asyncio.run(verify_batch(source, output, connection, concurrency, partial)):
        raise typer.Exit(1)
