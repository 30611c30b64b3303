"""The settings as a command's flags."""

import inspect
from typing import Any

import typer

from dovetail_serve.settings import Settings, SettingsError, unknown_name

TAKES_SETTINGS = {"allow_extra_args": True, "ignore_unknown_options": True}
"""Such a command takes unknown flags too, so that it can suggest the nearest setting."""


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def add_setting_flags(command: Any) -> Any:
    """Give a command one flag for each setting. Values stay text: the settings model reads them."""
    signature = inspect.signature(command)
    parameters = list(signature.parameters.values())[:-1]
    for name, field in Settings.model_fields.items():
        kind: Any = list[str] if field.default == () and name != "models" else str
        spelling, text, panel = _flag(name), field.description or "", "Settings"
        if field.annotation in (bool, bool | None):
            # In one panel with the rest, their second column would get the longest flags cut short.
            kind, spelling, panel = bool, f"{spelling}/--no-{spelling[2:]}", "Switches"
        if not field.is_required() and field.default not in (None, (), ""):
            text += f" Default: {field.default}."
        option = typer.Option(None, spelling, help=text, metavar="", rich_help_panel=panel)
        keyword = inspect.Parameter.KEYWORD_ONLY
        parameters.append(
            inspect.Parameter(f"{name}_flag", keyword, default=option, annotation=kind)
        )
        command.__annotations__[f"{name}_flag"] = kind
    command.__signature__ = signature.replace(parameters=parameters)
    return command


def given_settings(context: typer.Context, flags: dict[str, Any], *words: str) -> dict[str, Any]:
    """The settings among a command's flags. `words` are its arguments, which may be stray flags."""
    own = [parameter.name or "" for parameter in context.command.params]
    for word in [*words, *context.args]:
        if word.startswith("-"):
            known = [name for name in own if not name.endswith("_flag")]
            raise unknown_name(word.partition("=")[0], _flag, also_known=known)
    if context.args:
        raise SettingsError(f"Unexpected argument {context.args[0]}. Settings are --name value.")
    given = {name.removesuffix("_flag"): value for name, value in flags.items()}
    return {name: value for name, value in given.items() if value not in (None, [])}
