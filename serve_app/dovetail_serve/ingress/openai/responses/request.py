"""A request in OpenAI's Responses protocol, and the chat that it stands for."""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from pydantic import Field, PositiveInt, field_validator

from dovetail_engine.protocol.constraints import StructuredOutput
from dovetail_engine.protocol.errors import RequestError
from dovetail_engine.text.chat import Chat
from dovetail_serve.ingress.blocks import ONE_CHOICE
from dovetail_serve.ingress.conversation import (
    ConversationBody,
    Transcript,
    effort,
    function_tool,
    named_tool,
)
from dovetail_serve.ingress.openai.request import json_format
from dovetail_serve.ingress.schema import UNSUPPORTED, ByType, Json, ListOf, OrString, RequestObject

_STATELESS = "This server stores nothing: send the whole conversation as input."
_LOGPROBS = "message.output_text.logprobs"


class TextPart(RequestObject):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "text"]
    text: str


class RefusalPart(RequestObject):
    type: Literal["refusal"]
    text: str = Field(alias="refusal")


Parts = Annotated[
    ListOf[Annotated[TextPart | RefusalPart, ByType()]],
    OrString(lambda text: {"type": "input_text", "text": text}),
]


class MessageItem(RequestObject):
    type: Literal["message"] = "message"
    role: Literal["user", "assistant", "system", "developer"]
    content: Parts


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


class CallOutputItem(RequestObject):
    type: Literal["function_call_output"]
    call_id: str
    output: Parts = []


Item = Annotated[MessageItem | ReasoningItem | CallItem | CallOutputItem, ByType()]


class FunctionTool(RequestObject):
    type: Literal["function"]
    name: str
    description: str = ""
    parameters: Json | None = None
    strict: bool = False


class Namespace(RequestObject):
    """The model sees its functions as namespace.function."""

    type: Literal["namespace"]
    name: str
    description: str = ""
    tools: ListOf[Annotated[FunctionTool, ByType()]]


class ChosenFunction(RequestObject):
    type: Literal["function"]
    name: str


class Reasoning(RequestObject):
    effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None


class TextFormat(RequestObject):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    schema_: Json | None = Field(None, alias="schema")


class TextOptions(RequestObject):
    format: TextFormat = TextFormat.model_validate({"type": "text"})


def _qualified(namespace: str, name: str) -> str:
    return f"{namespace}.{name}" if namespace else name


class QualifiedFunction(NamedTuple):
    """A function tool, with its namespace if it has one, and its path in the request."""

    tool: FunctionTool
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
        "previous_response_id": (),
        "prompt": (),
        "truncation": ("disabled",),
    }
    advice: ClassVar = {"conversation": _STATELESS, "previous_response_id": _STATELESS}

    input: Annotated[ListOf[Item], OrString(lambda text: {"role": "user", "content": text})]
    instructions: str | None = None
    max_tokens: PositiveInt | None = Field(None, alias="max_output_tokens")
    """Cut to fit the context window, which is also the default."""
    tools: ListOf[Annotated[FunctionTool | Namespace, ByType()]] = []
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
            if isinstance(tool, FunctionTool):
                yield QualifiedFunction(tool, "", f"tools[{number}]")
                continue
            for place, member in enumerate(tool.tools):
                yield QualifiedFunction(member, tool.name, f"tools[{number}].tools[{place}]")

    def chat(self) -> Chat:
        transcript = Transcript()
        if self.instructions:
            transcript.say("system", self.instructions)
        for item in self.input:
            _transcribe(transcript, item)
        tools = [
            function_tool(f.name, f.tool.description, f.tool.parameters, f.tool.strict)
            for f in self.functions()
        ]
        choice = self.tool_choice
        as_chat = choice if isinstance(choice, str) else named_tool(choice.name)
        variables = self.chat_template_kwargs
        return Chat(transcript.messages, variables, tools, as_chat, self.parallel_tool_calls)

    def structure(self) -> StructuredOutput | None:
        form = self.text.format
        return json_format(form.type, form.schema_, "text.format", "text.format.schema")

    def protocol_params(self) -> Json:
        return {"reasoning_effort": effort(self.reasoning.effort)}

    def protocol_names(self) -> dict[str, str]:
        tools = {f"tools[{i}].function": f.param for i, f in enumerate(self.functions())}
        return super().protocol_names() | tools | {"prompt": "input", "messages": "input"}


def _transcribe(transcript: Transcript, item: Item) -> None:
    match item:
        case MessageItem():
            role = "system" if item.role == "developer" else item.role
            transcript.say(role, *(part.text for part in item.content))
        case ReasoningItem() if parts := item.content or item.summary:
            transcript.think("\n".join(part.text for part in parts))
        case CallItem():
            transcript.call(item.call_id, _qualified(item.namespace, item.name), item.arguments)
        case CallOutputItem():
            transcript.result(item.call_id, *(part.text for part in item.output))
