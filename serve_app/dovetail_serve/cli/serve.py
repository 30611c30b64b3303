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
        spelling, text = _flag(name), field.description or ""
        if field.annotation is bool:
            kind, spelling = bool, f"{spelling}/--no-{spelling[2:]}"
        if not field.is_required() and field.default not in (None, ()):
            text += f" Default: {field.default}."
        option = typer.Option(None, spelling, help=text, metavar="", rich_help_panel="Settings")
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
    from dovetail_serve.cli.launch import serve_until_stopped

    for word in [model or "", *context.args]:
        if word.startswith("-"):
            known = map(_flag, [*Settings.model_fields, "config", "address"])
            raise unknown_name(word.partition("=")[0], known)
    if context.args:
        raise SettingsError(f"Unexpected argument {context.args[0]}. Settings are --name value.")
    given = {name.removesuffix("_flag"): value for name, value in flags.items() if value != []}
    serve_until_stopped(load_settings(given | ({"model": model} if model else {}), config), address)
