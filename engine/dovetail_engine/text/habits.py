"""Probes a chat template with small conversations, to find out what it drops or refuses."""

from collections.abc import Callable
from dataclasses import dataclass

import jinja2

from dovetail_engine.protocol.errors import ModelError
from dovetail_engine.text.carried_text import carry_text
from dovetail_engine.text.messages import Message, normalise

_PROBE = "DovetailProbe"
_EARLIER = "DovetailEarlier"
_ID = "123456789"  # Mistral's templates take only ids of this length.
_OTHER_ID = "987654321"

Render = Callable[[list[Message], list[Message]], str]
"""Renders messages and tools."""


@dataclass(frozen=True)
class Habits:
    """What a template keeps. With the defaults, it gets nothing but user and assistant text."""

    tools: bool = False
    tools_without_user: bool = False
    first_system: bool = False
    late_system: bool = False
    system_without_last_user: bool = False
    calls: bool = False
    several_calls: bool = False
    text_with_call: bool = False
    text_with_earlier_call: bool = False
    """An earlier call is one after which the assistant has answered."""
    carried_text: bool = False
    """Whether the text that it drops beside a call can be put back before the call's opener."""
    text_arguments: bool = False
    """A call that was cut off has text for its arguments."""
    list_arguments: bool = False
    results: bool = False
    result_without_call: bool = False
    result_with_other_id: bool = False
    repeats_tools: bool = False
    """Whether it lists the tools again at each message that equals the last user message."""


def _say(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def _call(name: str = "f", arguments: object = None, call_id: str = _ID) -> Message:
    return {"id": call_id, "function": {"name": name, "arguments": arguments or {"x": 1}}}


def _calling(*calls: Message, content: str = "") -> Message:
    return _say("assistant", content) | {"tool_calls": list(calls)}


def _result(content: str = "c", call_id: str = _ID) -> Message:
    return _say("tool", content) | {"tool_call_id": call_id}


def _tool(name: str) -> Message:
    return {"type": "function", "function": {"name": name, "description": "", "parameters": {}}}


def takes_only_parts(render: Render) -> bool:
    """Whether a template drops or refuses a string as a message's content, but keeps a list."""

    def keeps(content: object) -> bool:
        try:
            return _PROBE in render([{"role": "user", "content": content}], [])
        except Exception:  # `probe_habits` reports a broken template.
            return False

    return not keeps(_PROBE) and keeps([{"type": "text", "text": _PROBE}])


def probe_habits(render: Render, with_tools: bool) -> Habits:
    """Many templates take another path when tools are offered, so each case is probed apart."""
    offered = [_tool("f")] if with_tools else []

    def rendered(messages: list[Message], tools: list[Message]) -> str:
        try:
            return render(messages, tools)
        except jinja2.TemplateSyntaxError as error:
            raise ModelError(f"The chat template has an error: {error}") from error
        except Exception:  # A template can raise anything on messages that it dislikes.
            return ""

    def keeps(*messages: Message, tools: list[Message] = offered) -> bool:
        """Whether the template renders the probe's text, and leaves it in its place."""
        text = rendered(normalise(messages), tools)
        return text.find(_PROBE) > text.find(_EARLIER)

    def always_keeps(*messages: Message) -> bool:
        return keeps(*messages, tools=[]) and keeps(*messages)

    user = _say("user", "a")
    reply = _say("assistant", "b")
    system = _say("system", _PROBE)
    talking = [_say("user", _EARLIER), _calling(_call(), content=_PROBE), _result()]
    carried = rendered([*map(carry_text, normalise(talking))], offered)
    answered = [_say("user", _PROBE), reply]
    two_calls = _calling(_call(), _call(_PROBE, call_id=_OTHER_ID))
    once, twice = (rendered(chat, [_tool(_PROBE)]) for chat in ([user], [user, reply, user]))
    return Habits(
        tools=keeps(user, tools=[_tool(_PROBE)]),
        tools_without_user=keeps(_say("system", "s"), tools=[_tool(_PROBE)]),
        first_system=always_keeps(system, user),
        late_system=always_keeps(user, _say("assistant", _EARLIER), system, user),
        system_without_last_user=keeps(system, user, reply) or not keeps(*answered),
        calls=always_keeps(user, _calling(_call(_PROBE)), _result()),
        several_calls=keeps(user, two_calls, _result(), _result(call_id=_OTHER_ID)),
        text_with_call=keeps(*talking)
        and keeps(user, _calling(_call(_PROBE), content="b"), _result()),
        text_with_earlier_call=keeps(*talking, reply, user),
        carried_text=carried.count(_PROBE) == 1 and carried.find(_PROBE) > carried.find(_EARLIER),
        text_arguments=keeps(user, _calling(_call(arguments=_PROBE)), _result()),
        list_arguments=keeps(user, _calling(_call(arguments=[_PROBE])), _result()),
        results=always_keeps(user, _calling(_call("c")), _result(_PROBE)),
        result_without_call=keeps(user, reply, _result(_PROBE)),
        result_with_other_id=keeps(user, _calling(_call()), _result(_PROBE, _OTHER_ID)),
        repeats_tools=twice.count(_PROBE) > once.count(_PROBE),
    )
