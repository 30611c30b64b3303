"""What `/v1/responses` sends."""

from typing import Annotated, Literal, NotRequired

from dovetail_serve.ingress.openai.replies import Error, ReasoningTokens
from dovetail_serve.ingress.openai.responses import request as given
from dovetail_serve.ingress.schema import DescribedAs, Json, ReplyObject

ItemStatus = Literal["in_progress", "completed", "incomplete"]
ResponseStatus = Literal[ItemStatus, "failed"]


class OutputText(ReplyObject):
    type: Literal["output_text"]
    text: str
    annotations: tuple[()]
    logprobs: tuple[()]


class ReasoningText(ReplyObject):
    type: Literal["reasoning_text"]
    text: str


class OutputItemFields(ReplyObject):
    id: str
    status: ItemStatus


class OutputMessage(OutputItemFields):
    type: Literal["message"]
    role: Literal["assistant"]
    content: list[OutputText]


class OutputReasoning(OutputItemFields):
    type: Literal["reasoning"]
    summary: tuple[()]
    content: list[ReasoningText]


class OutputCall(OutputItemFields):
    type: Literal["function_call"]
    call_id: str
    name: str
    namespace: NotRequired[str]
    arguments: str


class OutputCustomCall(OutputItemFields):
    type: Literal["custom_tool_call"]
    call_id: str
    name: str
    namespace: NotRequired[str]
    input: str


OutputItem = OutputReasoning | OutputMessage | OutputCall | OutputCustomCall


class InputTokens(ReplyObject):
    cached_tokens: int
    cache_write_tokens: Literal[0]


class ResponseUsage(ReplyObject):
    input_tokens: int
    input_tokens_details: InputTokens
    output_tokens: int
    output_tokens_details: ReasoningTokens
    total_tokens: int


class ResponseFailure(ReplyObject):
    code: Literal["server_error"]
    message: str


class IncompleteDetails(ReplyObject):
    reason: Literal["max_output_tokens"]


class EchoedFields(ReplyObject):
    """The fields of a request that its response repeats."""

    instructions: NotRequired[str]
    max_output_tokens: NotRequired[int]
    temperature: NotRequired[float]
    top_p: NotRequired[float]
    metadata: Json
    reasoning: Annotated[Json, DescribedAs(given.Reasoning)]
    text: Annotated[Json, DescribedAs(given.TextOptions)]
    tools: list[
        Annotated[Json, DescribedAs(given.FunctionTool | given.CustomTool | given.Namespace)]
    ]
    tool_choice: Annotated[str | Json, DescribedAs(str | given.ChosenFunction)]
    parallel_tool_calls: bool


class Response(EchoedFields):
    """The fields before `id` repeat the request's."""

    id: str
    object: Literal["response"]
    created_at: int
    model: str
    system_fingerprint: str
    status: ResponseStatus
    output: list[OutputItem]
    usage: ResponseUsage | None
    error: ResponseFailure | None
    incomplete_details: IncompleteDetails | None
    store: Literal[False]


class NumberedEvent(ReplyObject):
    sequence_number: int


class ResponseEvent(NumberedEvent):
    """One of the last three types ends every stream."""

    type: Literal[
        "response.created",
        "response.in_progress",
        "response.completed",
        "response.incomplete",
        "response.failed",
    ]
    response: Response


class ItemEvent(NumberedEvent):
    type: Literal["response.output_item.added", "response.output_item.done"]
    output_index: int
    item: OutputItem


class WithinItem(NumberedEvent):
    item_id: str
    output_index: int
    content_index: NotRequired[Literal[0]]


class PartEvent(WithinItem):
    type: Literal["response.content_part.added", "response.content_part.done"]
    part: OutputText | ReasoningText


class DeltaEvent(WithinItem):
    type: Literal[
        "response.output_text.delta",
        "response.reasoning_text.delta",
        "response.function_call_arguments.delta",
        "response.custom_tool_call_input.delta",
    ]
    delta: str
    logprobs: NotRequired[tuple[()]]


class TextDoneEvent(WithinItem):
    type: Literal["response.output_text.done", "response.reasoning_text.done"]
    text: str
    logprobs: NotRequired[tuple[()]]


class ArgumentsDoneEvent(WithinItem):
    type: Literal["response.function_call_arguments.done"]
    arguments: str


class InputDoneEvent(WithinItem):
    type: Literal["response.custom_tool_call_input.done"]
    input: str


class ErrorEvent(NumberedEvent, Error):
    type: Literal["error"]
    message: str
    param: str | None
    code: str | None


ResponseStreamEvent = (
    ResponseEvent
    | ItemEvent
    | PartEvent
    | DeltaEvent
    | TextDoneEvent
    | ArgumentsDoneEvent
    | InputDoneEvent
)
