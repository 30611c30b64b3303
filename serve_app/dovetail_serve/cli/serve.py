"""`dovetail serve`."""

import inspect
from pathlib import Path
from typing import Annotated, Any

import typer

from dovetail_serve.settings import Settings, SettingsError, load_settings, unknown_name


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _add_setting_flags(command: Any) -> Any:
    """Give a command one flag for each setting. Values stay text: the settings model reads them."""
    signature = inspect.signature(command)
    parameters = list(signature.parameters.values())[:-1]
    for name, field in Settings.model_fields.items():
        kind: Any = list[str] if field.default == () else str
        spelling, text, panel = _flag(name), field.description or "", "Settings"
        if field.annotation in (bool, bool | None):
            # In one panel with the rest, their second column would get the longest flags cut short.
            kind, spelling, panel = bool, f"{spelling}/--no-{spelling[2:]}", "Switches"
        if not field.is_required() and field.default not in (None, ()):
            text += f" Default: {field.default}."
        option = typer.Option(None, spelling, help=text, metavar="", rich_help_panel=panel)
        keyword = inspect.Parameter.KEYWORD_ONLY
        parameters.append(
            inspect.Parameter(f"{name}_flag", keyword, default=option, annotation=kind)
        )
        command.__annotations__[f"{name}_flag"] = kind
    command.__signature__ = signature.replace(parameters=parameters)
    return command


@_add_setting_flags
def serve(
    context: typer.Context,
    model: Annotated[str | None, typer.Argument(help="A hub id or a folder.")] = None,
    config: Annotated[Path | None, typer.Option(help="A YAML file of settings.")] = None,
    address: Annotated[
        str | None, typer.Option(help="A Ray cluster to join. Default: start one here.")
    ] = None,
    **flags: Any,
) -> None:
    """Serve a model behind the OpenAI API."""
    for word in [model or "", *context.args]:
        if word.startswith("-"):
            raise unknown_name(word.partition("=")[0], _flag, also_known=["config", "address"])
    if context.args:
        raise SettingsError(f"Unexpected argument {context.args[0]}. Settings are --name value.")
    given = {name.removesuffix("_flag"): value for name, value in flags.items() if value != []}
    settings = load_settings(given | ({"model": model} if model else {}), config)

    from dovetail_serve.cli.launch import serve_until_stopped

    serve_until_stopped(settings, address)
