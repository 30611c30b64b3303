"""A call that is written as one JSON object, which holds its name and its arguments."""

import json
from typing import Any, NamedTuple

from dovetail_engine.text.parsing.json_repair import repaired

_ARGUMENT_KEYS = ("arguments", "parameters")
_OTHER_ARGUMENT_KEYS = ("args", "input", "params")
_OWN_KEYS = ("name", "type", "id")


class WholeCall(NamedTuple):
    name: str
    arguments: str
    """A JSON object."""


def _given_arguments(call: dict[str, Any]) -> Any:
    for key in _ARGUMENT_KEYS:
        if key in call:
            return call[key] or {}
    others = {key: value for key, value in call.items() if key not in _OWN_KEYS}
    for key in _OTHER_ARGUMENT_KEYS:
        if others.keys() == {key} and isinstance(others[key], dict):
            return others[key]
    return others  # They stand beside the name.


def _as_object(arguments: Any) -> str | None:
    """Arguments that are no object are put in one, as a template gets them in a past call."""
    spells_object = isinstance(arguments, str) and arguments.lstrip().startswith("{")
    if spells_object and (text := repaired(arguments)):
        return text
    if not isinstance(arguments, dict):
        arguments = {"arguments": arguments}
    return repaired(json.dumps(arguments))  # Python writes NaN, which is not JSON.


def call_in(text: str) -> WholeCall | None:
    """Returns the call that a JSON text holds, whatever the order of its keys."""
    try:
        call = json.loads(text)
        if not (isinstance(call, dict) and isinstance(name := call.get("name"), str)):
            return None
        arguments = _as_object(_given_arguments(call))
        if not (arguments and name.strip()):
            return None
        (name + arguments).encode()  # An escape may have spelled a lone surrogate.
    except (ValueError, RecursionError):
        return None
    return WholeCall(name, arguments)
