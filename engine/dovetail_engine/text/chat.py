"""Renders chat messages with the model's template, and tokenises the prompt."""

import inspect
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jinja2

from dovetail_engine.protocol.constraints import (
    DEFAULT_THINKING_FORMAT,
    Phase,
    Turn,
    parse_tool_use,
)
from dovetail_engine.protocol.errors import ModelError, RequestError
from dovetail_engine.protocol.params import SamplingParams
from dovetail_engine.text.formats.base import ToolWriter
from dovetail_engine.text.formats.registry import (
    DEFAULT_TOOL_FORMAT,
    THINKING_FORMATS,
    TOOL_FORMATS,
    detect_thinking_format,
    detect_tool_format,
)
from dovetail_engine.text.markers import Markers
from dovetail_engine.text.messages import Message, normalise
from dovetail_engine.text.tokenizer import Tokenizer

_PROBE, _EARLIER = "DovetailProbe", "DovetailEarlier"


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


def _calls_as_text(message: Message, writer: ToolWriter) -> Message:
    blocks = map(writer.write_call, message["tool_calls"])
    return {"role": "assistant", "content": "\n".join(filter(None, [message["content"], *blocks]))}


def _with_system_text(messages: list[Message], text: str) -> list[Message]:
    if messages[0]["role"] == "system":
        return [messages[0] | {"content": f"{messages[0]['content']}\n\n{text}"}, *messages[1:]]
    return [{"role": "system", "content": text}, *messages]


class ChatTemplate:
    """A model's chat template, which is probed at load to find out what it drops.

    Whatever it would drop is written into the content of a message instead.
    """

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

        source = self._source or tokenizer.wrapped.chat_template or ""
        text = "\n".join(source.values()) if isinstance(source, dict) else source
        thinking = detect_thinking_format(text, {a.content for a in tokenizer.added.values()})
        self.thinks = thinking is not None
        self.thinking_format = thinking or DEFAULT_THINKING_FORMAT
        self.tool_format = detect_tool_format(text)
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
        """Returns the prompt for a conversation, and how its answer is to be parsed."""
        use = parse_tool_use(
            self.tool_format, chat.tools, chat.tool_choice, chat.parallel_tool_calls
        )
        variables = dict(chat.variables)
        if params.reasoning_effort == "none":
            variables.setdefault(THINKING_FORMATS[self.thinking_format].switch, False)
        ids, phase = self.encode(chat.messages, variables, max_model_len, chat.tools)
        return ids, Turn(phase, use, self.thinking_format)

    def encode(
        self,
        messages: Sequence[object],
        variables: Mapping[str, Any],
        max_model_len: int,
        tools: Sequence[Any] = (),
    ) -> tuple[list[int], Phase | None]:
        """Returns the prompt and the thinking phase at its end. Only the template adds BOS."""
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
            chat = _with_system_text(chat, self._writer.write_tools(tools))
        adapted = self._adapt(chat)
        try:
            rendered = self._render(adapted, variables)
            history = self._render(adapted, variables, header=False) if self.thinks else ""
        except Exception as error:  # A template can raise anything on messages that it dislikes.
            raise RequestError(f"The chat template refused: {error}", "messages") from error
        self._tokenizer.refuse_if_hopeless(len(rendered), max_model_len)
        header = rendered[len(os.path.commonprefix([rendered, history])) :]  # noqa: RUF071
        thinking = THINKING_FORMATS[self.thinking_format]
        # If a template always writes its header, only the end of the prompt can show the phase.
        header = header or rendered.rstrip()[-len(thinking.closer) :]
        return self._markers.encode(rendered), thinking.phase_after(header) if self.thinks else None

    @property
    def _writer(self) -> ToolWriter:
        own = TOOL_FORMATS[self.tool_format]
        return own if isinstance(own, ToolWriter) else DEFAULT_TOOL_FORMAT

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
        """Whether the template renders the probe's text, and leaves it in its place."""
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
            message = TOOL_FORMATS[self.tool_format].adapt_message(message)
            if "tool_calls" in message and not self._keeps_calls:
                message = _calls_as_text(message, self._writer)
            elif role == "tool" and not self._keeps_results:
                message = {"role": "user", "content": self._writer.write_result(content)}
            elif role == "system" and not keeps_system:
                message = {"role": "user", "content": content}
            # Some templates need roles to alternate, so a recast message joins its neighbours.
            recast = message["role"] != role
            if (recast or joins_next) and adapted[-1:] and adapted[-1]["role"] == message["role"]:
                adapted[-1]["content"] += "\n\n" + message["content"]
            else:
                adapted.append(message)
            joins_next = recast
        return adapted
