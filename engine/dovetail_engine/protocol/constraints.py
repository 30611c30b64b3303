"""What a request says about the form of its answer, as plain, hashable data."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, Self

from dovetail_engine.protocol.errors import RequestError

MAX_SCHEMA_BYTES = 1 << 20
MAX_TOOLS = 1024

Phase = Literal["before", "inside", "after"]
"""Where a sequence stands with respect to its thought."""

DEFAULT_THINKING_FORMAT = "think_tags"

_TOOL_NAME = re.compile(r"[\w.:/-]{1,128}")


def _bounded(source: str, param: str) -> str:
    if len(source.encode(errors="replace")) > MAX_SCHEMA_BYTES:
        raise RequestError.for_field(param, f"is over the limit of {MAX_SCHEMA_BYTES >> 20} MiB.")
    return source


def _schema_text(schema: object, param: str) -> str:
    if isinstance(schema, str):
        _bounded(schema, param)
    try:
        schema = json.loads(schema) if isinstance(schema, str) else schema
        schema = {} if schema is True else schema
        text = json.dumps(schema, allow_nan=False) if isinstance(schema, Mapping) else None
    except (ValueError, TypeError, RecursionError):
        text = None
    if text is None:
        raise RequestError.for_field(param, "must be a JSON schema that some value can meet.")
    return _bounded(text, param)


class StructuredOutput(NamedTuple):
    """A form that the answer must have. `param` is the field to blame if it cannot be compiled."""

    kind: str
    source: str
    param: str

    @classmethod
    def of_schema(cls, schema: object, param: str) -> Self:
        return cls("json", _schema_text(schema, param), param)

    @classmethod
    def parse(cls, spec: Mapping[str, Any]) -> Self:
        """Parses a request's `structured_outputs`."""
        kinds = ("json", "json_object", "regex", "choice", "grammar")
        chosen = [kind for kind in kinds if spec.get(kind) not in (None, False)]
        if len(chosen) != 1:
            problem = f"must hold exactly one of {', '.join(kinds)}."
            raise RequestError.for_field("structured_outputs", problem)
        (kind,) = chosen
        value = spec[kind]
        param = f"structured_outputs.{kind}"
        if kind.startswith("json"):
            return cls.of_schema(value if kind == "json" else {"type": "object"}, param)
        if kind == "choice":
            if not (isinstance(value, list | tuple) and {type(text) for text in value} == {str}):
                raise RequestError.for_field(param, "must be a list of strings.")
            value = json.dumps(value)
        if not isinstance(value, str):
            raise RequestError.for_field(param, "must be a string.")
        return cls(kind, _bounded(value, param), param)


class Tool(NamedTuple):
    name: str
    parameters: str
    strict: bool
    param: str


class ToolUse(NamedTuple):
    format: str
    """The name of the model's tool-call format, in `text/formats/registry.py`."""
    tools: tuple[Tool, ...]
    """The tools that may be called."""
    choice: Literal["auto", "required", "none"]
    parallel: bool


class Turn(NamedTuple):
    """How to parse a chat's answer. A plain completion has no turn."""

    thinking: Phase | None = None
    """The phase at the end of the prompt, or None for a model that does not think."""
    tool_use: ToolUse | None = None
    thinking_format: str = DEFAULT_THINKING_FORMAT
    """The name of the model's thinking format, in `text/formats/registry.py`."""
    continues: bool = False
    """Whether the prompt ends inside the assistant's message."""


def _tool(definition: object, where: str) -> Tool:
    if not isinstance(definition, Mapping) or definition.get("type", "function") != "function":
        raise RequestError.for_field(where, "must be a tool of type function.")
    function = definition.get("function")
    where = f"{where}.function"
    name = function.get("name") if isinstance(function, Mapping) else None
    if not (isinstance(function, Mapping) and isinstance(name, str) and _TOOL_NAME.fullmatch(name)):
        raise RequestError.for_field(f"{where}.name", "must be a name without spaces.")
    schema = function.get("parameters") or {"properties": {}, "additionalProperties": False}
    schema = {"type": "object", **schema} if isinstance(schema, Mapping) else None
    param = f"{where}.parameters"
    return Tool(name, _schema_text(schema, param), bool(function.get("strict")), param)


def parse_tool_use(
    tool_format: str, definitions: Sequence[object], choice: object, parallel: bool
) -> ToolUse | None:
    """Parses OpenAI's `tools`, `tool_choice` and `parallel_tool_calls`."""
    if len(definitions) > MAX_TOOLS:
        raise RequestError.for_field("tools", f"is over the limit of {MAX_TOOLS:,} tools.")
    tools = tuple(_tool(tool, f"tools[{i}]") for i, tool in enumerate(definitions))
    if len({tool.name for tool in tools}) < len(tools):
        raise RequestError("Two tools have the same name.", "tools")
    if choice in (None, "auto", "none"):
        kind: Any = choice or "auto"
        return ToolUse(tool_format, tools, kind, parallel) if tools else None
    if choice != "required":
        function = choice.get("function") if isinstance(choice, Mapping) else None
        name = function.get("name") if isinstance(function, Mapping) else None
        tools = tuple(tool for tool in tools if tool.name == name)
        parallel = False
    if not tools:
        problem = "must be auto or none, or else require or name one of the tools."
        raise RequestError.for_field("tool_choice", problem)
    return ToolUse(tool_format, tools, "required", parallel)
