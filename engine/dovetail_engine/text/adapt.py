"""Rewrites a conversation into a form of which a template drops and refuses nothing.

A message that the template would keep is left as it is. No function changes its arguments.
"""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from dovetail_engine.text.carried_text import carry_text
from dovetail_engine.text.formats.base import ToolFormat
from dovetail_engine.text.habits import Habits
from dovetail_engine.text.messages import Message, with_short_ids

_FILLERS = {"user": "Go on.", "assistant": "OK."}  # Some templates refuse an empty turn.
_NO_THOUGHT = {"reasoning_content": ""}


def adapt(messages: list[Message], habits: Habits, writer: ToolFormat) -> list[Message]:
    """Works around the habits that probing has found."""
    if habits.calls:
        if not habits.several_calls:
            messages = list(_one_call_a_turn(messages))
        messages = list(_with_whole_calls(messages, habits))
    messages = _recast(messages, habits, writer)
    if messages[0]["role"] == "system" and not habits.system_without_last_user:
        messages = _system_to_last_user(messages)
    if habits.repeats_tools:  # This makes no two messages equal.
        messages = [message | {"position": at} for at, message in enumerate(messages)]
    return messages


def regularise(messages: list[Message]) -> list[Message]:
    """Returns the form that the strictest templates ask for.

    A user speaks first, and then the two sides take turns, not counting calls and their results.
    Ids have nine characters, a result names its tool, and an assistant has a thought, if empty.
    """
    runs: list[list[Message]] = []
    for message in _with_tool_names(messages):
        role = message["role"]
        last = runs[-1][-1] if runs else {}
        if role == "assistant" and not (message["content"] or "tool_calls" in message):
            continue
        speech = role != "tool" and "tool_calls" not in message and "tool_calls" not in last
        if speech and last.get("role") == role:
            runs[-1].append(message)
        else:
            runs.append([message])
    regular = []
    due = "user"
    begun = False
    for message in map(_joined, runs):
        role = message["role"]
        counts = role in _FILLERS and "tool_calls" not in message
        if role != due and (counts or (role != "system" and not begun)):
            regular.append({"role": due, "content": _FILLERS[due]})
            due = "assistant"
        if counts:
            due = "assistant" if role == "user" else "user"
        begun = begun or role != "system"
        regular.append(with_short_ids(message))
    return with_a_user([_NO_THOUGHT | m if m["role"] == "assistant" else m for m in regular])


def with_a_user(messages: list[Message]) -> list[Message]:
    if any(message["role"] == "user" for message in messages):
        return messages
    return [*messages, {"role": "user", "content": _FILLERS["user"]}]


def with_system_text(messages: list[Message], text: str) -> list[Message]:
    if messages[0]["role"] == "system":
        return [messages[0] | {"content": f"{messages[0]['content']}\n\n{text}"}, *messages[1:]]
    return [{"role": "system", "content": text}, *messages]


def with_optional_fields(tool: Mapping[str, Any]) -> Message:
    """Fills in the fields of a tool that a caller may leave out, and that templates read."""
    function = {key: value for key, value in tool["function"].items() if value is not None}
    schema = {"type": "object", "properties": {}, "required": [], **function.get("parameters", {})}
    if isinstance(schema["properties"], Mapping):
        schema["properties"] = {
            name: {**field, "description": field.get("description") or ""}
            if isinstance(field, Mapping)
            else field
            for name, field in schema["properties"].items()
        }
    filled = {"description": function.get("description", ""), "parameters": schema}
    return {"type": "function", **tool, "function": function | filled}


def _joined(run: Sequence[Message]) -> Message:
    return run[0] | {"content": "\n\n".join(message["content"] for message in run)}


def _one_call_a_turn(messages: list[Message]) -> Iterator[Message]:
    """Gives each call a turn of its own, and puts its result straight after it."""
    waiting = deque(messages)
    while waiting:
        message = waiting.popleft()
        if len(message.get("tool_calls", ())) < 2:
            yield message
            continue
        results: dict[str, deque[Message]] = defaultdict(deque)
        while waiting and waiting[0]["role"] == "tool":
            results[waiting[0].get("tool_call_id", "")].append(waiting.popleft())
        for call in message["tool_calls"]:
            yield message | {"tool_calls": [call]}
            message = {"role": "assistant", "content": ""}
            if call_results := results[call["id"]] or results[""]:
                yield call_results.popleft()
        for others in results.values():
            yield from others


def _with_kept_arguments(call: Message, habits: Habits) -> Message:
    arguments = call["function"]["arguments"]
    kept = habits.text_arguments if isinstance(arguments, str) else habits.list_arguments
    if kept or isinstance(arguments, Mapping):
        return call
    return call | {"function": call["function"] | {"arguments": {"arguments": arguments}}}


def _is_answer(message: Message) -> bool:
    return message["role"] == "assistant" and "tool_calls" not in message


def _with_whole_calls(messages: list[Message], habits: Habits) -> Iterator[Message]:
    """Keeps the arguments of each call, and the text beside it."""
    last_answer = max((at for at, m in enumerate(messages) if _is_answer(m)), default=0)
    for at, message in enumerate(messages):
        if calls := message.get("tool_calls"):
            message = message | {"tool_calls": [_with_kept_arguments(c, habits) for c in calls]}
        kept = habits.text_with_call and (at > last_answer or habits.text_with_earlier_call)
        kept = kept and "thinking" not in message  # gpt-oss's template has one place for both.
        if kept or not (calls and message["content"].strip()):
            yield message
        elif habits.carried_text:
            yield carry_text(message)
        else:
            yield {"role": "assistant", "content": message["content"]}
            yield message | {"content": ""}


def _keeps_result(result: Message, call_ids: set[str], habits: Habits) -> bool:
    if not call_ids:
        return habits.results and habits.result_without_call
    answers_a_call = result.get("tool_call_id") in call_ids
    return habits.results and (answers_a_call or habits.result_with_other_id)


def _recast(messages: Iterable[Message], habits: Habits, writer: ToolFormat) -> list[Message]:
    """Writes what the template has no place for as the text of a user or of the assistant."""
    runs: list[list[Message]] = []
    call_ids: set[str] = set()
    joins_next = False
    for index, message in enumerate(messages):
        role = message["role"]
        content = message["content"]
        if "tool_calls" in message and not habits.calls:
            blocks = [content, *map(writer.write_call, message["tool_calls"])]
            message = {"role": "assistant", "content": "\n".join(filter(None, blocks))}
        elif role == "tool" and not _keeps_result(message, call_ids, habits):
            message = {"role": "user", "content": writer.write_result(content)}
        elif role == "system" and not (habits.late_system if index else habits.first_system):
            message = {"role": "user", "content": content}
        if message["role"] != "tool":
            call_ids = {call["id"] for call in message.get("tool_calls", ())}
        # Some templates need roles to alternate, so a recast message joins its neighbours.
        recast = message["role"] != role
        if (recast or joins_next) and runs and runs[-1][0]["role"] == message["role"]:
            runs[-1].append(message)
        else:
            runs.append([message])
        joins_next = recast
    return [*map(_joined, runs)]


def _system_to_last_user(messages: list[Message]) -> list[Message]:
    """Puts the system text where the template put it while that user's message was the last."""
    system, *others = messages
    users = [at for at, message in enumerate(others) if message["role"] == "user"]
    if not users:
        return [system | {"role": "user"}, *others]
    if users[-1] == len(others) - 1:
        return messages
    others[users[-1]] = _joined([system, others[users[-1]]]) | {"role": "user"}
    return others


def _with_tool_names(messages: list[Message]) -> Iterator[Message]:
    names: dict[str, str] = {}
    for message in messages:
        names |= {call["id"]: call["function"]["name"] for call in message.get("tool_calls", ())}
        if message["role"] == "tool":
            yield {"name": names.get(message.get("tool_call_id", ""), "")} | message
        else:
            yield message
