"""The settings as a command's flags."""

import inspect
from typing import Any

import typer
from typer.core import TyperCommand

from dovetail_engine.from_vllm.given import as_flag
from dovetail_engine.from_vllm.verdicts import Arity
from dovetail_serve.cli.command_line import arity_of_setting, split_command_line
from dovetail_serve.settings import Settings

_SUFFIX = "_flag"
_GIVEN = "dovetail.given_settings"
_LONGEST_WITH_NEGATION = 20
"""Every switch has a --no- form, but at 80 columns the help has no room for a longer one's."""


class SettingsCommand(TyperCommand):
    """A command that takes settings. Typer lists them in the help, and reads everything else."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        options: dict[str, Arity] = {}
        arguments: list[str] = []
        for parameter in self.get_params(ctx):
            name = parameter.name or ""
            if parameter.param_type_name == "argument":
                arguments.append(name)
            elif not name.endswith(_SUFFIX):
                arity = Arity.SWITCH if getattr(parameter, "is_flag", False) else Arity.ONE
                options |= dict.fromkeys([*parameter.opts, *parameter.secondary_opts], arity)
        line = split_command_line(args, options, arguments)
        ctx.meta[_GIVEN] = line.settings
        return super().parse_args(ctx, line.rest)


def add_setting_flags(command: Any) -> Any:
    """Give a command's help one flag for each setting, in the place of its last parameter."""
    signature = inspect.signature(command)
    parameters = list(signature.parameters.values())[:-1]
    for name, field in Settings.model_fields.items():
        kind = bool if arity_of_setting(name) is Arity.SWITCH else str
        spelling = as_flag(name)
        panel = "Settings"
        if kind is bool and len(spelling) <= _LONGEST_WITH_NEGATION:
            spelling += f"/--no-{spelling[2:]}"
            # In one panel with the rest, their second column would get the longest flags cut short.
            panel = "Switches"
        text = field.description or ""
        if field.default not in (None, (), ""):
            text += f" Default: {field.default}."
        option = typer.Option(None, spelling, help=text, metavar="", rich_help_panel=panel)
        keyword = inspect.Parameter.KEYWORD_ONLY
        parameters.append(
            inspect.Parameter(name + _SUFFIX, keyword, default=option, annotation=kind)
        )
        command.__annotations__[name + _SUFFIX] = kind
    command.__signature__ = signature.replace(parameters=parameters)
    return command


def given_settings(context: typer.Context) -> dict[str, Any]:
    """The settings among a command's flags, for `load_settings`."""
    return dict(context.meta[_GIVEN])
