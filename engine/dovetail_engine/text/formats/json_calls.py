"""The grammar rules that all formats with JSON arguments share."""

import json
from collections.abc import Callable

from dovetail_engine.protocol.constraints import ToolUse
from dovetail_engine.text.formats.base import LarkTerms


def one_call_rules(use: ToolUse, terms: LarkTerms, call: Callable[[str, str], str]) -> list[str]:
    """Returns the Lark rules that define `call`, which is one call to any of the tools.

    `call` gives a tool's alternative, from its name and the name of the rule for its arguments.
    """
    calls = [call(tool.name, f"arguments_{i}") for i, tool in enumerate(use.tools)]
    arguments = [f"arguments_{i}: {terms.arguments(tool)}" for i, tool in enumerate(use.tools)]
    return [f"call: {' | '.join(calls)}", *arguments]


def object_call_rules(use: ToolUse, terms: LarkTerms, key: str = "arguments") -> list[str]:
    """Returns the Lark rules that define `call` as `{"name": ..., key: ...}`."""

    def call(name: str, arguments: str) -> str:
        return json.dumps(f'{{"name": "{name}", "{key}": ') + f' {arguments} "}}"'

    return one_call_rules(use, terms, call)


def further_calls(use: ToolUse, another: str) -> str:
    """Returns the Lark term for the calls after the first, which is empty if none may follow."""
    return f"({another})*" if use.parallel else ""


def list_call_rules(use: ToolUse, terms: LarkTerms) -> list[str]:
    """Returns the Lark rules that define `opened` as a JSON list of calls."""
    others = further_calls(use, '", " call')
    return [f'opened: " "? "[" call {others} "]"', *object_call_rules(use, terms)]
