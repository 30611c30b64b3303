"""`dovetail serve`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from dovetail_serve.cli.flags import add_setting_flags, given_settings
from dovetail_serve.settings import load_settings


@add_setting_flags
def serve(
    context: typer.Context,
    model: Annotated[str | None, typer.Argument(help="A hub id or a folder.")] = None,
    config: Annotated[Path | None, typer.Option(help="A YAML file of settings.")] = None,
    address: Annotated[
        str | None, typer.Option(help="A Ray cluster to join. Default: start one here.")
    ] = None,
    **_: Any,
) -> None:
    """Serve a model behind the OpenAI API."""
    flag_values = given_settings(context)
    settings = load_settings(flag_values | ({"model": model} if model else {}), config)

    from dovetail_serve.cli.launch import serve_until_stopped

    serve_until_stopped(settings, address)
