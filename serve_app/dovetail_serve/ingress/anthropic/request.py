"""A request in Anthropic's Messages protocol, and the chat that it stands for."""

import re
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, NonNegativeInt

from dovetail_engine.protocol.constraints import StructuredOutput
from dovetail_engine.protocol.errors import ContextLengthError, RequestError
from dovetail_engine.protocol.request import Request
from dovetail_engine.text.chat import Chat
from dovetail_serve.ingress.anthropic.images import ImageBlock, check_not_scaled_down
from dovetail_serve.ingress.blocks import ONE_CHOICE
from dovetail_serve.ingress.conversation import (
    OR_A_NOTE,
    ConversationBody,
    Effort,
    Transcript,
    function_tool,
    named_tool,
)
from dovetail_serve.ingress.schema import ByType, Json, ListOf, OrString, RequestObject
from dovetail_serve.ingress.service import Service

# Claude Code opens its system prompt with this line. It changes with each request, so keeping it
# would leave the prefix cache nothing to share.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n?")


class TextBlock(RequestObject):
    type: Literal["text"]
    text: str


_AS_TEXT = OrString(lambda text: {"type": "text", "text": text})
TextBlocks = Annotated[ListOf[Annotated[TextBlock, ByType()]], _AS_TEXT]


class ThinkingBlock(RequestObject):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class ToolUseBlock(RequestObject):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json | str = {}


class ToolResultBlock(RequestObject):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[ListOf[Annotated[TextBlock | ImageBlock, OR_A_NOTE]], _AS_TEXT] = []
    is_error: bool = False


InputBlock = Annotated[
    TextBlock | ImageBlock | ThinkingBlock | ToolUseBlock | ToolResultBlock, ByType()
]


class InputMessage(RequestObject):
    role: Literal["user", "assistant", "system"]
    content: Annotated[ListOf[InputBlock], _AS_TEXT]


class ClientTool(RequestObject):
    type: Literal["custom"] = "custom"
    name: str
    description: str = ""
    input_schema: Json | None = None
    strict: bool = False


class ToolChoice(RequestObject):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool = False


class Thinking(RequestObject):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: NonNegativeInt | None = None


class OutputFormat(RequestObject):
    type: Literal["json_schema"]
    schema_: Json = Field(alias="schema")


class OutputConfig(RequestObject):
    effort: Effort | None = None
    format: OutputFormat | None = None


class MessagesBody(ConversationBody):
    unsupported: ClassVar[dict[str, tuple[Any, ...]]] = {
        **ConversationBody.unsupported,
        **ONE_CHOICE,
        "container": (),
        "mcp_servers": ([],),
    }

    messages: ListOf[InputMessage] = Field(min_length=1)
    system: TextBlocks = []
    stop: ListOf[str] = Field([], alias="stop_sequences")
    tools: ListOf[Annotated[ClientTool, ByType()]] = []
    tool_choice: ToolChoice = ToolChoice(type="auto")
    thinking: Annotated[Thinking, ByType()] | None = None
    """If absent, thinking is off, unless an extension that controls it is given."""
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None
    """The earlier name of output_config.format."""

    @property
    def _thinks(self) -> bool:
        if self.output_config.effort == "none":
            return False
        if self.thinking:
            return self.thinking.type != "disabled"
        asked = self.chat_template_kwargs.get("enable_thinking")
        controlled = self.thinking_token_budget is not None or self.confidence_stop
        return bool(asked or controlled or self.loop_stop)

    def chat(self) -> Chat:
        transcript = Transcript()
        if system := [*filter(None, (_BILLING_LINE.sub("", block.text) for block in self.system))]:
            transcript.say("system", *system)
        for number, message in enumerate(self.messages):
            for place, block in enumerate(message.content):
                _transcribe(transcript, message.role, block, f"messages[{number}].content[{place}]")
        self._sent_images = transcript.images
        tools = [function_tool(t.name, t.description, t.input_schema, t.strict) for t in self.tools]
        choice = self.tool_choice
        as_chat = {"any": "required", "tool": named_tool(choice.name)}.get(choice.type, choice.type)
        variables = {"enable_thinking": self._thinks} | self.chat_template_kwargs
        parallel = not choice.disable_parallel_tool_use
        last = transcript.messages[-1] if transcript.messages else {}
        continues = last.get("role") == "assistant" and "tool_calls" not in last
        return Chat(transcript.messages, variables, tools, as_chat, parallel, continues)

    def check_image_sizes(self, service: Service, request: Request) -> None:
        for image in request.images:
            if self._sent_images[image.param].keeps_size:
                check_not_scaled_down(image, service.pixels_per_token)

    def forget_prompt(self) -> None:
        super().forget_prompt()
        self.messages = []

    def structure(self) -> StructuredOutput | None:
        if form := self.output_config.format:
            return StructuredOutput.of_schema(form.schema_, "output_config.format.schema")
        form = self.output_format
        return StructuredOutput.of_schema(form.schema_, "output_format.schema") if form else None

    def protocol_params(self) -> Json:
        if not self._thinks:
            return {"reasoning_effort": "none", "thinking_token_budget": None}
        params: Json = {"reasoning_effort": self.output_config.effort}
        if self.thinking and self.thinking.budget_tokens is not None:
            params["thinking_token_budget"] = self.thinking.budget_tokens
        return params

    def protocol_names(self) -> dict[str, str]:
        names = super().protocol_names() | {"prompt": "messages"}
        for tool in (f"tools[{number}]" for number in range(len(self.tools))):
            names[f"{tool}.function"] = tool
            names[f"{tool}.function.parameters"] = f"{tool}.input_schema"
        return names

    def in_protocol_terms(self, error: RequestError) -> RequestError:
        if not isinstance(error, ContextLengthError):
            return super().in_protocol_terms(error)
        # Agents look for these words before they shorten their history. A prompt that exactly
        # fills the window is too long as well, because the answer needs a token.
        count = error.prompt_tokens
        message = f"prompt is too long: {count} tokens > {min(error.limit, count - 1)} maximum"
        return RequestError(message, "messages", error.code)


def _transcribe(transcript: Transcript, role: str, block: InputBlock, path: str) -> None:
    match block:
        case TextBlock():
            transcript.say(role, block.text)
        case ImageBlock():
            transcript.say(role, block.sent_at(path))
        case ThinkingBlock() if role == "assistant":
            transcript.think(block.thinking)
        case ToolUseBlock() if role == "assistant":
            transcript.call(block.id, block.name, block.input)
        case ToolResultBlock() if role == "user":
            heading = ["The call failed."] if block.is_error else []
            parts = (
                part.text if isinstance(part, TextBlock) else part.sent_at(f"{path}.content[{i}]")
                for i, part in enumerate(block.content)
            )
            transcript.result(block.tool_use_id, *heading, *parts)
        case _:
            raise RequestError.for_field("messages", f"of the {role} cannot hold {block.type}.")
