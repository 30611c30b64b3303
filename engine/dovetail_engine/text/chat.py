"""From chat messages to a prompt's token ids."""

import hashlib
import inspect
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jinja2

from dovetail_engine.protocol.constraints import Phase, ToolFormat, Turn, parse_tool_use
from dovetail_engine.protocol.errors import ModelError, RequestError
from dovetail_engine.protocol.params import SamplingParams
from dovetail_engine.text.markers import Markers
from dovetail_engine.text.messages import Message, normalise
from dovetail_engine.text.reasoning import CLOSE, OPEN, phase_after
from dovetail_engine.text.tokenizer import Tokenizer

_PROBE, _EARLIER = "DovetailProbe", "DovetailEarlier"

_DEFAULT_FORMAT: ToolFormat = "tagged"
_FORMAT_SIGNS: list[tuple[str, ToolFormat]] = [
    ("<tool_call>", "tagged"),
    ("[ARGS]", "mistral_args"),
    ("[TOOL_CALLS]", "mistral"),
    ("ipython", "llama3"),
]


class Chat(NamedTuple):
    """A conversation, in OpenAI's terms."""

    messages: Sequence[object]
    variables: Mapping[str, Any]
    tools: Sequence[Any] = ()
    tool_choice: object = None
    parallel_tool_calls: bool = True


def read_template(setting: str) -> str:
    """The `chat_template` setting is a template's text, or the path of a file that holds it."""
    if "{{" in setting or "{%" in setting:
        return setting
    try:
        return Path(setting).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise ModelError(f"chat_template is neither Jinja nor a readable file: {error}") from error


def _calls_as_text(message: Message) -> Message:
    blocks = [
        f"<tool_call>\n{json.dumps(call['function'], ensure_ascii=False)}\n</tool_call>"
        for call in message["tool_calls"]
    ]
    return {"role": "assistant", "content": "\n".join(filter(None, [message["content"], *blocks]))}


def _with_tools_as_text(messages: list[Message], tools: Sequence[Any]) -> list[Message]:
    listed = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
    text = (
        f"You can call these functions:\n<tools>\n{listed}\n</tools>\n\nTo call one, write:\n"
        '<tool_call>\n{"name": <its name>, "arguments": <a JSON object>}\n</tool_call>'
    )
    if messages[0]["role"] == "system":
        return [messages[0] | {"content": f"{messages[0]['content']}\n\n{text}"}, *messages[1:]]
    return [{"role": "system", "content": text}, *messages]


def _with_short_ids(message: Message) -> Message:
    """Mistral's templates refuse a call's id unless it is nine letters or digits."""

    def short(name: str) -> str:
        return hashlib.sha256(name.encode()).hexdigest()[:9]

    if "tool_calls" in message:
        return message | {"tool_calls": [c | {"id": short(c["id"])} for c in message["tool_calls"]]}
    if message["role"] == "tool":
        return message | {"tool_call_id": short(message.get("tool_call_id", ""))}
    return message


class ChatTemplate:
    """A model's template, probed at load. What it would drop is written into the content."""

    def __init__(self, tokenizer: Tokenizer, override: str | None = None) -> None:
        self._tokenizer = tokenizer
        self._source = read_template(override) if override else None
        self._markers = Markers(tokenizer)
        self._reserved = {"messages", *inspect.signature(self._apply_template).parameters}
        self._exists = bool(self._source or tokenizer.wrapped.chat_template)

        user, reply = {"role": "user", "content": "a"}, {"role": "assistant", "content": _EARLIER}
        system = {"role": "system", "content": _PROBE}

        def exchange(name: str, result: str) -> list[Message]:
            call = {"id": "123456789", "function": {"name": name, "arguments": {"x": 1}}}
            answer = {"role": "tool", "tool_call_id": call["id"], "content": result}
            return [user, {"role": "assistant", "tool_calls": [call]}, answer]

        source = json.dumps(self._source or tokenizer.wrapped.chat_template)
        self.thinks = OPEN in source or any(a.content == OPEN for a in tokenizer.added.values())
        self.tool_format = next((f for sign, f in _FORMAT_SIGNS if sign in source), _DEFAULT_FORMAT)
        tool = {
            "type": "function",
            "function": {"name": _PROBE, "description": "", "parameters": {}},
        }
        self._keeps_tools = self._keeps([user], tools=[tool])
        self._keeps_first_system = self._keeps([system, user])
        self._keeps_late_system = self._keeps([user, reply, system, user])
        self._keeps_calls = self._keeps(exchange(_PROBE, "c"))
        self._keeps_results = self._keeps(exchange("c", _PROBE))

    @property
    def source(self) -> str | None:
        """The Jinja text of the template that a chat without tools gets."""
        source = self._source or self._tokenizer.wrapped.chat_template
        return source.get("default") if isinstance(source, dict) else source

    def prompt(
        self, chat: Chat, params: SamplingParams, max_model_len: int
    ) -> tuple[list[int], Turn]:
        """The prompt for a conversation, and how its answer is to be read."""
        use = parse_tool_use(
            self.tool_format, chat.tools, chat.tool_choice, chat.parallel_tool_calls
        )
        variables = dict(chat.variables)
        if params.reasoning_effort == "none":
            variables.setdefault("enable_thinking", False)
        ids, phase = self.encode(chat.messages, variables, max_model_len, chat.tools)
        return ids, Turn(phase, use)

    def encode(
        self,
        messages: Sequence[object],
        variables: Mapping[str, Any],
        max_model_len: int,
        tools: Sequence[Any] = (),
    ) -> tuple[list[int], Phase | None]:
        """The prompt, and how it leaves the thought. The template alone decides on BOS."""
        if not self._exists:
            raise RequestError(
                "This model has no chat template. Set chat_template, or send a plain prompt.",
                "messages",
            )
        if clashes := self._reserved & variables.keys():
            raise RequestError(
                f"chat_template_kwargs cannot set {min(clashes)}.", "chat_template_kwargs"
            )
        chat = [self._hide_markers(message) for message in normalise(messages)]
        if tools and self._keeps_tools:
            variables = {**variables, "tools": list(tools)}
        elif tools:
            chat = _with_tools_as_text(chat, tools)
        adapted = self._adapt(chat)
        try:
            rendered = self._render(adapted, variables)
            history = self._render(adapted, variables, header=False) if self.thinks else ""
        except Exception as error:  # A template can raise anything on messages that it dislikes.
            raise RequestError(f"The chat template refused: {error}", "messages") from error
        self._tokenizer.refuse_if_hopeless(len(rendered), max_model_len)
        header = rendered[len(os.path.commonprefix([rendered, history])) :]  # noqa: RUF071
        # A template that always writes its header leaves only the prompt's end to go by.
        header = header or rendered.rstrip()[-len(CLOSE) :]
        return self._markers.encode(rendered), phase_after(header) if self.thinks else None

    @property
    def _apply_template(self) -> Any:
        return self._tokenizer.wrapped.apply_chat_template

    def _render(
        self, messages: list[Message], variables: Mapping[str, Any], header: bool = True
    ) -> str:
        return self._apply_template(
            messages,
            chat_template=self._source,
            tokenize=False,
            add_generation_prompt=header,
            **variables,
        )

    def _keeps(self, messages: list[Message], **variables: Any) -> bool:
        """Whether the probe's text is rendered, and in its place."""
        try:
            rendered = self._render(normalise(messages), variables)
        except jinja2.TemplateSyntaxError as error:
            raise ModelError(f"The chat template has an error: {error}") from error
        except Exception:
            return False
        return rendered.find(_PROBE) > rendered.find(_EARLIER)

    def _hide_markers(self, message: Message) -> Message:
        if message["role"] not in ("user", "tool"):
            return message
        return {field: self._markers.hide(text) for field, text in message.items()}

    def _adapt(self, messages: list[Message]) -> list[Message]:
        adapted: list[Message] = []
        joins_next = False
        for index, message in enumerate(messages):
            role, content = message["role"], message["content"]
            keeps_system = self._keeps_late_system if index else self._keeps_first_system
            if self.tool_format.startswith("mistral"):
                message = _with_short_ids(message)
            if "tool_calls" in message and not self._keeps_calls:
                message = _calls_as_text(message)
            elif role == "tool" and not self._keeps_results:
                message = {
                    "role": "user",
                    "content": f"<tool_response>\n{content}\n</tool_response>",
                }
            elif role == "system" and not keeps_system:
                message = {"role": "user", "content": content}
            # A message recast as the user's joins its neighbours: some templates insist on turns.
            recast = message["role"] != role
            if (recast or joins_next) and adapted[-1:] and adapted[-1]["role"] == message["role"]:
                adapted[-1]["content"] += "\n\n" + message["content"]
            else:
                adapted.append(message)
            joins_next = recast
        return adapted
