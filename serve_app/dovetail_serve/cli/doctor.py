"""`dovetail doctor`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from dovetail_serve.settings import load_settings


def doctor(
    device: Annotated[str | None, typer.Option(help="auto, cpu or cuda.")] = None,
    dtype: Annotated[str | None, typer.Option(help="Of the weights. Default: bfloat16.")] = None,
    kv_cache_dtype: Annotated[str | None, typer.Option(help="auto or fp8.")] = None,
    threads: Annotated[str | None, typer.Option(help="Default: the cores.")] = None,
    config: Annotated[Path | None, typer.Option(help="A YAML file of settings.")] = None,
) -> None:
    """Describe this machine, and check each kernel against its reference on it."""
    from dovetail_serve.cli.diagnostics import examine

    flags = {"device": device, "dtype": dtype, "kv_cache_dtype": kv_cache_dtype, "threads": threads}
    flag_values = {name: value for name, value in flags.items() if value is not None}
    settings = load_settings(flag_values | {"model": "unused", "models": []}, config)
    if failed := examine(settings):
        sys.exit(f"dovetail: These kernels fail on this machine: {', '.join(failed)}.")
