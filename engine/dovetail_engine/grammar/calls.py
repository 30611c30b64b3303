"""The Lark grammar of tool calls, in each model's own format."""

import json
from collections.abc import Callable, Sequence

from dovetail_engine.protocol.constraints import ToolUse
from dovetail_engine.text.tool_calls import SYNTAX


def call_rules(use: ToolUse, arguments: Sequence[str], marker: Callable[[str], str]) -> list[str]:
    """Rules that define `calls`, and `opened`, which is the same without its first opener.

    `arguments` has a rule body for each tool. `marker` spells a marker as a token or as text.
    """
    key = "parameters" if use.format == "llama3" else "arguments"
    calls = [
        f"{json.dumps(tool.name)} {marker('[ARGS]')} arguments_{i}"
        if use.format == "mistral_args"
        else json.dumps(f'{{"name": "{tool.name}", "{key}": ') + f' arguments_{i} "}}"'
        for i, tool in enumerate(use.tools)
    ]
    opener = marker(SYNTAX[use.format].opener) if SYNTAX[use.format].opener else ""
    tagged = f'"\\n" call "\\n" {marker("</tool_call>")}'
    first, another, last = {
        "tagged": (tagged, f'"\\n" {opener} {tagged}', ""),
        "llama3": ("call", '"; " call', ""),
        "mistral": ('" "? "[" call', '", " call', '"]"'),
        "mistral_args": ("call", f"{opener} call", ""),
    }[use.format]
    return [
        f"calls: {opener} opened",
        f"opened: {first} {f'({another})*' if use.parallel else ''} {last}",
        f"call: {' | '.join(calls)}",
        *(f"arguments_{i}: {body}" for i, body in enumerate(arguments)),
    ]


def text_or_calls(use: ToolUse, marker: Callable[[str], str]) -> list[str]:
    """The start rule for an answer that is free until it begins a call."""
    opener, text = SYNTAX[use.format].opener, r"TEXT: /(?s:.*)/"
    if not opener:
        return ["start: calls | TEXT", r"TEXT: /\s{0,8}[^\s{](?s:.*)/"]
    if marker(opener).startswith("<"):
        return ["start: TEXT calls?", text]
    return ["start: TEXT | preamble opened", f"preamble[lazy]: TEXT {marker(opener)}", text]
