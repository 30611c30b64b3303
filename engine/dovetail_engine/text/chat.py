"""Renders chat messages with the model's template, and tokenises the prompt."""

import datetime
import functools
import inspect
import json
import os
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from dovetail_engine.protocol.constraints import (
    DEFAULT_THINKING_FORMAT,
    Phase,
    Turn,
    parse_tool_use,
)
from dovetail_engine.protocol.errors import ContextLengthError, ModelError, RequestError
from dovetail_engine.protocol.fingerprint import digest_of
from dovetail_engine.protocol.params import SamplingParams
from dovetail_engine.text.adapt import (
    adapt,
    regularise,
    with_a_user,
    with_optional_fields,
    with_system_text,
)
from dovetail_engine.text.carried_text import place_text
from dovetail_engine.text.clock import fixed_clock
from dovetail_engine.text.effort import EffortVariables
from dovetail_engine.text.formats.base import ToolFormat
from dovetail_engine.text.formats.registry import (
    THINKING_FORMATS,
    TOOL_FORMATS,
    detect_thinking_format,
    detect_tool_format,
)
from dovetail_engine.text.habits import Habits, probe_habits, takes_only_parts
from dovetail_engine.text.image_tags import WRITTEN_MARKER, ImageSpelling, TaggedRenderer, has_tags
from dovetail_engine.text.markers import Markers
from dovetail_engine.text.messages import Message, normalise, with_parts_as_content
from dovetail_engine.text.shown_tools import ToolRewriter
from dovetail_engine.text.tokenizer import Tokenizer

_CUT = secrets.token_hex(16)
"""This marks the end of a message that is to be continued."""
_FORMATS_VERSION = "2"
"""Raise this with any change to how thoughts and calls are written or read."""


class Chat(NamedTuple):
    """A conversation, in OpenAI's terms."""

    messages: Sequence[object]
    variables: Mapping[str, Any]
    tools: Sequence[Any] = ()
    tool_choice: object = None
    parallel_tool_calls: bool = True
    continue_final_message: bool = False
    add_generation_prompt: bool = True
    """Whether the prompt ends with the assistant's header. A continued message has its own."""


def read_template(setting: str) -> str:
    """The `chat_template` setting is a template's text, or the path of a file that holds it."""
    if "{{" in setting or "{%" in setting:
        return setting
    path = Path(setting).expanduser()
    return read_template_file(path, "chat_template is neither Jinja nor a readable file")


def read_template_file(path: Path, problem: str) -> str:
    """`problem` begins the message if the file cannot be read."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise ModelError(f"{problem}: {error}") from error


def _prefill(last: Message) -> str:
    """The text that the assistant's last message begins its answer with."""
    if last["role"] != "assistant" or last.get("tool_calls"):
        problem = "must end with the assistant's text, with no tool call, for it to be continued."
        raise RequestError.for_field("messages", problem)
    return last["content"] or last.get("reasoning", "")


def _before_cut(rendered: str) -> str:
    before, cut, _ = rendered.partition(_CUT)
    if not cut:
        raise ValueError("It leaves out the assistant's last message.")
    return before


class ChatTemplate:
    """A model's chat template, which is probed at load to find out what it drops.

    If `date` is given, the template sees that day in place of today. `variables` are the
    defaults of its variables, which a request's own and its `reasoning_effort` outrank.
    Only a model that can read images has an `image_spelling`.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        override: str | None = None,
        date: str | None = None,
        *,
        variables: Mapping[str, Any] | None = None,
        image_spelling: ImageSpelling | None = None,
    ) -> None:
        self._tokenizer = tokenizer
        self._source = read_template(override) if override else None
        self._image_spelling = image_spelling
        self._markers = Markers(tokenizer, image_spelling or ())
        self._reserved = {"messages", *inspect.signature(self._apply_template).parameters}
        self.variables: Mapping[str, Any] = dict(variables or {})
        if clashes := self._reserved & self.variables.keys():
            names = ", ".join(sorted(clashes))
            raise ModelError(f"The chat template's default variables cannot set {names}.")
        self._exists = bool(self._source or tokenizer.wrapped.chat_template)
        self._clock = fixed_clock(date) if date else ""

        source = self._source or tokenizer.wrapped.chat_template or ""
        text = "\n".join(source.values()) if isinstance(source, dict) else source
        self._date = date
        self._prints_date = "strftime_now" in text
        self._digest = digest_of([source, tokenizer.wrapped.special_tokens_map])
        thinking = detect_thinking_format(text, {a.content for a in tokenizer.added.values()})
        self.thinks = thinking is not None
        self.thinking_format = thinking or DEFAULT_THINKING_FORMAT
        self.tool_format = detect_tool_format(text)
        self._takes_only_parts = False  # The probe itself renders.
        self._takes_only_parts = takes_only_parts(self._render_probe)
        self._habits, self._habits_with_tools = (
            probe_habits(self._render_probe, with_tools) for with_tools in (False, True)
        )
        self._tool_rewriter = ToolRewriter(lambda tool: self._try_render([tool], {}))
        self._effort = EffortVariables(
            lambda variables: self._try_render(None, variables),
            THINKING_FORMATS[thinking] if thinking else None,
        )
        self._has_conventions = (
            self.thinks
            or self._format.detect(text)
            or self._tool_rewriter.rewrites
            or "enable_thinking" in text
        )

    def warm_up(self) -> None:
        """Builds the tokenizer that treats markers as text. In a request, that holds the GIL."""
        self._markers.warm_up()

    def fingerprint_parts(self, day: datetime.date | None = None) -> dict[str, str]:
        """`day` is when the prompt was rendered, which is today by default."""
        parts = {"template": self._digest}
        if self._has_conventions:
            parts["chat_formats"] = _FORMATS_VERSION
        if self._prints_date:
            parts["date"] = self._date or (day or datetime.date.today()).isoformat()
        if self.variables:
            # A template can print a mapping's items in their order, so only names are sorted.
            by_name = sorted(self.variables.items())
            parts["template_variables"] = digest_of(json.dumps(by_name, default=str))
        return parts

    @property
    def source(self) -> str | None:
        """The Jinja text of the template that a chat without tools gets."""
        source = self._source or self._tokenizer.wrapped.chat_template
        return source.get("default") if isinstance(source, dict) else source

    def prompt(
        self, chat: Chat, params: SamplingParams, max_model_len: int
    ) -> tuple[list[int], Turn]:
        """Returns the prompt for a conversation, and how its answer is to be parsed."""
        rendered, turn = self.render(chat, params, max_model_len)
        return self.tokenise(rendered), turn

    def tokenise(self, rendered: str) -> list[int]:
        return self._markers.encode(rendered)

    def render(self, chat: Chat, params: SamplingParams, max_model_len: int) -> tuple[str, Turn]:
        """As `prompt`, but gives the text for `tokenise`, in which each image is still its tag."""
        use = parse_tool_use(
            self.tool_format, chat.tools, chat.tool_choice, chat.parallel_tool_calls
        )
        variables = self._effort.of(params.reasoning_effort, chat.variables)
        messages = chat.messages
        continues = chat.continue_final_message
        adds_header = chat.add_generation_prompt or continues
        if continues and not _prefill(normalise(messages)[-1]):
            messages = messages[:-1]
            continues = False
        if continues and (params.structured_outputs or (use and use.choice == "required")):
            problem = "cannot end with the assistant's text if a format or a tool call is required."
            raise RequestError.for_field("messages", problem, "unsupported_parameter")
        rendered, phase = self._render_chat(
            messages, variables, max_model_len, chat.tools, continues, adds_header
        )
        return rendered, Turn(phase, use, self.thinking_format, continues)

    def encode(
        self,
        messages: Sequence[object],
        variables: Mapping[str, Any],
        max_model_len: int,
        tools: Sequence[Any] = (),
        continues: bool = False,
        add_generation_prompt: bool = True,
    ) -> tuple[list[int], Phase | None]:
        """Returns the prompt and the thinking phase at its end. Only the template adds BOS."""
        rendered, phase = self._render_chat(
            messages, variables, max_model_len, tools, continues, add_generation_prompt
        )
        return self.tokenise(rendered), phase

    def _render_chat(
        self,
        messages: Sequence[object],
        variables: Mapping[str, Any],
        max_model_len: int,
        tools: Sequence[Any],
        continues: bool,
        add_generation_prompt: bool,
    ) -> tuple[str, Phase | None]:
        if not self._exists:
            raise RequestError(
                "This model has no chat template. Set chat_template, or send a plain prompt.",
                "messages",
            )
        if clashes := self._reserved & variables.keys():
            raise RequestError(
                f"chat_template_kwargs cannot set {min(clashes)}.", "chat_template_kwargs"
            )
        chat = normalise(messages)
        self._refuse_if_hopeless(chat, tools, max_model_len)
        chat = [self._format.adapt_message(self._hide_markers(message)) for message in chat]
        if continues:
            chat[-1] = chat[-1] | {"content": chat[-1]["content"] + _CUT}
        rendered, history = self._render_first_accepted(
            chat, list(tools), variables, continues, add_generation_prompt and not continues
        )
        self._tokenizer.refuse_if_hopeless(self._markers.reveal(rendered), max_model_len)
        header = rendered[len(os.path.commonprefix([rendered, history])) :]  # noqa: RUF071
        thinking = THINKING_FORMATS[self.thinking_format]
        # If a template always writes its header, only the end of the prompt can show the phase.
        header = header or rendered.rstrip()[-len(thinking.closer) :]
        phase = thinking.phase_after(header) if self.thinks else None
        rendered = self._hide_image_tokens(rendered, has_tags(chat))
        return rendered, "after" if continues and phase == "before" else phase

    @property
    def _format(self) -> ToolFormat:
        return TOOL_FORMATS[self.tool_format]

    @property
    def _apply_template(self) -> Any:
        return self._tokenizer.wrapped.apply_chat_template

    def _refuse_if_hopeless(
        self, chat: list[Message], tools: Sequence[Any], max_model_len: int
    ) -> None:
        """Refuses a chat that cannot fit before a template spends time on it.

        An assistant's text is not counted, because templates drop the thoughts in it.
        """
        items = len(chat) + len(tools) + sum(len(m.get("tool_calls", ())) for m in chat)
        if items > max_model_len:
            raise ContextLengthError(max_model_len, items, exact=False)
        texts = [text for m in chat if m["role"] != "assistant" for text in m.values()]
        self._tokenizer.refuse_if_hopeless("\n".join(texts), max_model_len)

    def _hide_markers(self, message: Message) -> Message:
        if message["role"] not in ("user", "tool"):
            return message
        return {field: self._markers.hide(text) for field, text in message.items()}

    def _hide_image_tokens(self, rendered: str, has_images: bool) -> str:
        """Images are still tags, so these spellings are text, whoever wrote them.

        In a chat without images they stay tokens, if the model has an embedding for them.
        """
        spellings = [
            spelling
            for spelling in self._image_spelling or ()
            if has_images
            or self._tokenizer.backend.token_to_id(spelling) >= self._tokenizer.vocabulary.size
        ]
        return self._markers.hide_only(rendered, spellings)

    def _forms(
        self, chat: list[Message], tools: list[Any]
    ) -> Iterator[tuple[list[Message], list[Any] | None]]:
        """Yields the messages and tools to try, from the closest to what was sent to plain text."""
        if tools and self._habits.tools:
            shown = [*map(self._tool_rewriter.rewrite, tools)]
            adapted = adapt(chat, self._habits_with_tools, self._format)
            if not self._habits.tools_without_user:
                adapted = with_a_user(adapted)
            yield adapted, shown
            yield adapted, (filled := [*map(with_optional_fields, shown)])
            yield (regular := regularise(adapted)), shown
            yield regular, filled
        if tools:
            chat = with_system_text(chat, self._format.write_tools(tools))
        yield (adapted := adapt(chat, self._habits, self._format)), None
        yield regularise(adapted), None
        yield (plain := regularise(adapt(chat, Habits(), self._format))), None
        yield plain, []  # A template that is meant for tools may loop over them unasked.

    def _render_first_accepted(
        self,
        chat: list[Message],
        tools: list[Any],
        variables: Mapping[str, Any],
        continues: bool,
        header: bool,
    ) -> tuple[str, str]:
        """Returns the prompt, and for a model that thinks, also what precedes the model's turn."""
        refusals = []
        for messages, offered in self._forms(chat, tools):
            try:
                rendered = self._render(messages, offered, variables, header)
                rendered = _before_cut(rendered) if continues else rendered
                earlier = messages[:-1] if continues else messages
                thinks = self.thinks and earlier
                history = self._render(earlier, offered, variables, False) if thinks else ""
            except Exception as error:  # A template can raise anything on what it dislikes.
                refusals.append(error)
            else:
                return rendered, history
        raise RequestError(f"The chat template refused: {refusals[0]}", "messages") from refusals[0]

    def _try_render(self, tools: list[Message] | None, variables: Mapping[str, Any]) -> str:
        try:
            return self._render([{"role": "user", "content": "a"}], tools, variables)
        except Exception:  # A template can raise anything on what it dislikes.
            return ""

    def _render_probe(self, messages: list[Message], tools: list[Any]) -> str:
        return self._render(messages, tools or None, {})

    def _render(
        self,
        messages: list[Message],
        tools: list[Any] | None,
        variables: Mapping[str, Any],
        header: bool = True,
    ) -> str:
        source = self._tokenizer.wrapped.get_chat_template(self._source, tools)
        variables = {**self.variables, **variables}
        call = functools.partial(self._call, tools=tools, header=header)
        render: Callable[[list[Message]], str] = functools.partial(call, source, variables)
        if self._image_spelling and has_tags(messages):
            marker = self._image_spelling.marker
            special_tokens = self._tokenizer.wrapped.special_tokens_map
            marking = {
                role: WRITTEN_MARKER for role in special_tokens if special_tokens[role] == marker
            }
            render_marking = functools.partial(
                call, source.replace(marker, WRITTEN_MARKER), variables | marking
            )
            render = TaggedRenderer(marker, render, render_marking, self._markers.count)
        return place_text(render(messages), self._format.text_before_call)

    def _call(
        self,
        source: str,
        variables: Mapping[str, Any],
        messages: list[Message],
        *,
        tools: list[Any] | None,
        header: bool,
    ) -> str:
        return self._apply_template(
            [*map(with_parts_as_content, messages)] if self._takes_only_parts else messages,
            tools=tools,
            chat_template=self._clock + source,
            tokenize=False,
            add_generation_prompt=header,
            **variables,
        )
