"""A request in OpenAI's Responses protocol, and the chat that it stands for."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from pydantic import Field, PositiveInt, field_validator

from dovetail_engine.images.parts import Detail
from dovetail_engine.protocol.constraints import StructuredOutput
from dovetail_engine.protocol.errors import RequestError
from dovetail_engine.text.chat import Chat
from dovetail_serve.ingress.blocks import ONE_CHOICE
from dovetail_serve.ingress.conversation import (
    OR_A_NOTE,
    ConversationBody,
    Effort,
    Transcript,
    function_tool,
    named_tool,
)
from dovetail_serve.ingress.images import SentImage
from dovetail_serve.ingress.openai.request import json_format
from dovetail_serve.ingress.schema import (
    UNSUPPORTED,
    ByType,
    DescribedAs,
    Json,
    ListOf,
    OrString,
    RequestObject,
)

_STATELESS = "This server stores nothing: send the whole conversation as input."
_LOGPROBS = "message.output_text.logprobs"

CUSTOM_INPUT = "input"
"""The one argument of the function that a custom tool is to the model."""


class TextPart(RequestObject):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "text"]
    text: str


class RefusalPart(RequestObject):
    type: Literal["refusal"]
    text: str = Field(alias="refusal")


class InputImage(RequestObject):
    type: Literal["input_image"]
    image_url: Annotated[Any, DescribedAs(str)] = None
    """A base64 data URL, or an http(s) URL on a host that allowed_media_domains lists."""
    detail: Annotated[Any, DescribedAs(Detail)] = "auto"
    file_id: Any = None
    """This is refused, since the server stores no files."""

    def sent_at(self, path: str) -> SentImage:
        if self.file_id and not self.image_url:
            return SentImage.stored(path, "file_id")
        return SentImage(path=path, url=self.image_url, detail=self.detail)


_AS_TEXT = OrString(lambda text: {"type": "input_text", "text": text})
Parts = Annotated[ListOf[Annotated[TextPart | RefusalPart, ByType()]], _AS_TEXT]
ContentPart = TextPart | RefusalPart | InputImage


class MessageItem(RequestObject):
    type: Literal["message"] = "message"
    role: Literal["user", "assistant", "system", "developer"]
    content: Annotated[ListOf[Annotated[ContentPart, ByType()]], _AS_TEXT]


class ReasoningItem(RequestObject):
    type: Literal["reasoning"]
    content: Parts = []
    summary: Parts = []


class CallItem(RequestObject):
    type: Literal["function_call"]
    call_id: str
    name: str
    namespace: str = ""
    arguments: str | Json = ""


class CustomCallItem(RequestObject):
    type: Literal["custom_tool_call"]
    call_id: str
    name: str
    namespace: str = ""
    input: str = ""

    @property
    def arguments(self) -> Json:
        return {CUSTOM_INPUT: self.input}


class CallOutputItem(RequestObject):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: Annotated[ListOf[Annotated[ContentPart, OR_A_NOTE]], _AS_TEXT] = []


Item = Annotated[MessageItem | ReasoningItem | CallItem | CustomCallItem | CallOutputItem, ByType()]


class FunctionTool(RequestObject):
    type: Literal["function"]
    name: str
    description: str = ""
    parameters: Json | None = None
    strict: bool = False


class CustomFormat(RequestObject):
    type: Literal["text", "grammar"]
    syntax: str | None = None
    definition: str | None = None
    """The model is shown this grammar. It is not enforced."""


class CustomTool(RequestObject):
    """A tool that takes free text. The model sees it as a function of one string."""

    type: Literal["custom"]
    name: str
    description: str = ""
    format: CustomFormat | None = None

    strict: ClassVar[bool] = True

    @property
    def parameters(self) -> Json:
        text = {"type": "string"}
        if self.format and self.format.definition:
            grammar = f"{self.format.syntax or 'formal'} grammar:\n{self.format.definition}"
            text["description"] = f"Text that follows this {grammar}"
        return {
            "type": "object",
            "properties": {CUSTOM_INPUT: text},
            "required": [CUSTOM_INPUT],
            "additionalProperties": False,
        }


class Namespace(RequestObject):
    """The model sees its functions as namespace.function."""

    type: Literal["namespace"]
    name: str
    description: str = ""
    tools: ListOf[Annotated[FunctionTool | CustomTool, ByType()]]


class ChosenFunction(RequestObject):
    type: Literal["function", "custom"]
    name: str


class Reasoning(RequestObject):
    effort: Effort | None = None


class TextFormat(RequestObject):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    schema_: Json | None = Field(None, alias="schema")


class TextOptions(RequestObject):
    format: TextFormat = TextFormat.model_validate({"type": "text"})


def _qualified(namespace: str, name: str) -> str:
    return f"{namespace}.{name}" if namespace else name


class QualifiedFunction(NamedTuple):
    """A tool, with its namespace if it has one, and its path in the request."""

    tool: FunctionTool | CustomTool
    namespace: str
    param: str

    @property
    def name(self) -> str:
        """The name that the model sees."""
        return _qualified(self.namespace, self.tool.name)


class ResponsesBody(ConversationBody):
    unsupported: ClassVar[dict[str, tuple[Any, ...]]] = {
        **ConversationBody.unsupported,
        **ONE_CHOICE,
        "background": (False,),
        "context_management": ([],),
        "conversation": (),
        "previous_input_messages": ([],),
        "previous_response_id": (),
        "prompt": (),
        "truncation": ("disabled",),
    }
    advice: ClassVar = {"conversation": _STATELESS, "previous_response_id": _STATELESS}

    input: Annotated[ListOf[Item], OrString(lambda text: {"role": "user", "content": text})]
    instructions: str | None = None
    max_tokens: PositiveInt | None = Field(None, alias="max_output_tokens")
    """Cut to fit the context window, which is also the default."""
    tools: ListOf[Annotated[FunctionTool | CustomTool | Namespace, ByType()]] = []
    tool_choice: Literal["auto", "required", "none"] | Annotated[ChosenFunction, ByType()] = "auto"
    parallel_tool_calls: bool = True
    reasoning: Reasoning = Reasoning()
    text: TextOptions = TextOptions()
    include: ListOf[str] = []
    metadata: Json = {}
    """Returned as it is."""

    @field_validator("include")
    @classmethod
    def _refuse_logprobs(cls, include: ListOf[str]) -> list[str]:
        if _LOGPROBS in include:
            problem = f"cannot hold {_LOGPROBS}. The chat route has logprobs."
            raise RequestError.for_field("include", problem, UNSUPPORTED)
        return include

    def functions(self) -> Iterator[QualifiedFunction]:
        for number, tool in enumerate(self.tools):
            if not isinstance(tool, Namespace):
                yield QualifiedFunction(tool, "", f"tools[{number}]")
                continue
            for place, member in enumerate(tool.tools):
                yield QualifiedFunction(member, tool.name, f"tools[{number}].tools[{place}]")

    def chat(self) -> Chat:
        transcript = Transcript()
        if self.instructions:
            transcript.say("system", self.instructions)
        for number, item in enumerate(self.input):
            _transcribe(transcript, item, f"input[{number}]")
        self._sent_images = transcript.images
        tools = [
            function_tool(f.name, f.tool.description, f.tool.parameters, f.tool.strict)
            for f in self.functions()
        ]
        choice = self.tool_choice
        as_chat = choice if isinstance(choice, str) else named_tool(choice.name)
        variables = self.chat_template_kwargs
        return Chat(transcript.messages, variables, tools, as_chat, self.parallel_tool_calls)

    def forget_prompt(self) -> None:
        super().forget_prompt()
        self.input = []

    def structure(self) -> StructuredOutput | None:
        form = self.text.format
        return json_format(form.type, form.schema_, "text.format", "text.format.schema")

    def protocol_params(self) -> Json:
        return {"reasoning_effort": self.reasoning.effort}

    def protocol_names(self) -> dict[str, str]:
        tools = {f"tools[{i}].function": f.param for i, f in enumerate(self.functions())}
        return super().protocol_names() | tools | {"prompt": "input", "messages": "input"}


def _contents(parts: Sequence[ContentPart], path: str) -> Iterator[str | SentImage]:
    for place, part in enumerate(parts):
        yield part.sent_at(f"{path}[{place}]") if isinstance(part, InputImage) else part.text


def _transcribe(transcript: Transcript, item: Item, path: str) -> None:
    match item:
        case MessageItem():
            role = "system" if item.role == "developer" else item.role
            transcript.say(role, *_contents(item.content, f"{path}.content"))
        case ReasoningItem() if parts := item.content or item.summary:
            transcript.think("\n".join(part.text for part in parts))
        case CallItem() | CustomCallItem():
            transcript.call(item.call_id, _qualified(item.namespace, item.name), item.arguments)
        case CallOutputItem():
            transcript.result(item.call_id, *_contents(item.output, f"{path}.output"))
