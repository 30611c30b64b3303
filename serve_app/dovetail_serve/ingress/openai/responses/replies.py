"""What `/v1/responses` sends."""

from typing import Any, Literal

from dovetail_serve.ingress.openai.chat.replies import ReasoningTokens
from dovetail_serve.ingress.openai.replies import Error, Sent
from dovetail_serve.ingress.openai.responses import request as given


class OutputText(Sent):
    type: Literal["output_text"]
    text: str
    annotations: tuple[()]
    logprobs: tuple[()]


class ReasoningText(Sent):
    type: Literal["reasoning_text"]
    text: str


class OutputItem(Sent):
    id: str
    status: Literal["in_progress", "completed", "incomplete"]


class OutputMessage(OutputItem):
    type: Literal["message"]
    role: Literal["assistant"]
    content: list[OutputText]


class OutputReasoning(OutputItem):
    type: Literal["reasoning"]
    summary: tuple[()]
    content: list[ReasoningText]


class OutputCall(OutputItem):
    type: Literal["function_call"]
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str


class InputTokens(Sent):
    cached_tokens: int
    cache_write_tokens: Literal[0]


class ResponseUsage(Sent):
    input_tokens: int
    input_tokens_details: InputTokens
    output_tokens: int
    output_tokens_details: ReasoningTokens
    total_tokens: int


class ResponseFailure(Sent):
    code: Literal["server_error"]
    message: str


class IncompleteDetails(Sent):
    reason: Literal["max_output_tokens"]


class Response(Sent):
    """The fields from `instructions` on repeat the request's."""

    id: str
    object: Literal["response"]
    created_at: int
    model: str
    status: Literal["in_progress", "completed", "incomplete", "failed"]
    output: list[OutputReasoning | OutputMessage | OutputCall]
    usage: ResponseUsage | None
    error: ResponseFailure | None
    incomplete_details: IncompleteDetails | None
    store: Literal[False]
    instructions: str | None = None
    max_output_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    metadata: dict[str, Any]
    reasoning: given.Reasoning
    text: given.TextOptions
    tools: list[given.FunctionTool | given.Namespace]
    tool_choice: str | given.ChosenFunction
    parallel_tool_calls: bool


class Numbered(Sent):
    sequence_number: int


class ResponseEvent(Numbered):
    """One of the last three types ends every stream."""

    type: Literal[
        "response.created",
        "response.in_progress",
        "response.completed",
        "response.incomplete",
        "response.failed",
    ]
    response: Response


class ItemEvent(Numbered):
    type: Literal["response.output_item.added", "response.output_item.done"]
    output_index: int
    item: OutputReasoning | OutputMessage | OutputCall


class WithinItem(Numbered):
    item_id: str
    output_index: int
    content_index: Literal[0] = 0
    logprobs: tuple[()] = ()


class PartEvent(WithinItem):
    type: Literal["response.content_part.added", "response.content_part.done"]
    part: OutputText | ReasoningText


class DeltaEvent(WithinItem):
    type: Literal[
        "response.output_text.delta",
        "response.reasoning_text.delta",
        "response.function_call_arguments.delta",
    ]
    delta: str


class TextDoneEvent(WithinItem):
    type: Literal["response.output_text.done", "response.reasoning_text.done"]
    text: str


class ArgumentsDoneEvent(WithinItem):
    type: Literal["response.function_call_arguments.done"]
    arguments: str


class ErrorEvent(Numbered, Error):
    type: Literal["error"]
    message: str
    param: str | None
    code: str | None


Event = (
    ResponseEvent
    | ItemEvent
    | PartEvent
    | DeltaEvent
    | TextDoneEvent
    | ArgumentsDoneEvent
    | ErrorEvent
)
