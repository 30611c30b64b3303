"""`dovetail tune`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from dovetail_engine.protocol.errors import ModelError
from dovetail_serve.cli.flags import add_setting_flags, given_settings
from dovetail_serve.settings import load_settings


@add_setting_flags
def tune(
    context: typer.Context,
    model: Annotated[str | None, typer.Argument(help="A hub id or a folder.")] = None,
    config: Annotated[Path | None, typer.Option(help="A YAML file of settings.")] = None,
    force: Annotated[
        bool, typer.Option("--force", help="Time again what an earlier run has stored.")
    ] = False,
    **_: Any,
) -> None:
    """Find the fastest tiles for a model on this GPU, and store them for later starts."""
    flag_values = given_settings(context)
    settings = load_settings(flag_values | ({"model": model} if model else {}), config)

    from dovetail_kernels.interface.tuning import TuningError
    from dovetail_serve.cli.tuning.running import tune_models

    try:
        finished = tune_models(settings, force)
    except TuningError as error:  # `main` cannot name it without importing torch.
        raise ModelError(str(error)) from None
    if not finished:
        raise typer.Exit(130)
