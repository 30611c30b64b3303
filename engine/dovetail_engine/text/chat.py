"""From chat messages to a prompt's token ids."""

import inspect
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2

from dovetail_engine.errors import ModelError, RequestError
from dovetail_engine.text.markers import Markers
from dovetail_engine.text.messages import Message, normalise
from dovetail_engine.text.tokenizer import Tokenizer

_PROBE, _EARLIER = "DovetailProbe", "DovetailEarlier"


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

        self._keeps_first_system = self._keeps([system, user])
        self._keeps_late_system = self._keeps([user, reply, system, user])
        self._keeps_calls = self._keeps(exchange(_PROBE, "c"))
        self._keeps_results = self._keeps(exchange("c", _PROBE))

    def encode(
        self, messages: Sequence[object], variables: Mapping[str, Any], max_model_len: int
    ) -> list[int]:
        """The template alone decides on BOS and the other special tokens."""
        if not self._exists:
            raise RequestError(
                "This model has no chat template. Set chat_template, or send a plain prompt.",
                "messages",
            )
        if clashes := self._reserved & variables.keys():
            raise RequestError(
                f"chat_template_kwargs cannot set {min(clashes)}.", "chat_template_kwargs"
            )
        adapted = self._adapt([self._hide_markers(m) for m in normalise(messages)])
        try:
            rendered = self._render(adapted, variables)
        except Exception as error:  # A template can raise anything on messages that it dislikes.
            raise RequestError(f"The chat template refused: {error}", "messages") from error
        self._tokenizer.refuse_if_hopeless(len(rendered), max_model_len)
        return self._markers.encode(rendered)

    @property
    def _apply_template(self) -> Any:
        return self._tokenizer.wrapped.apply_chat_template

    def _render(self, messages: list[Message], variables: Mapping[str, Any]) -> str:
        return self._apply_template(
            messages,
            chat_template=self._source,
            tokenize=False,
            add_generation_prompt=True,
            **variables,
        )

    def _keeps(self, messages: list[Message]) -> bool:
        """Whether the probe's text is rendered, and in its place."""
        try:
            rendered = self._render(normalise(messages), {})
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
