"""The body of a chat request.

The engine validates messages and tools itself, for the Python API too. The models of them here
serve only the OpenAPI description.
"""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, Field, PositiveInt

from dovetail_engine.images.parts import Detail
from dovetail_engine.protocol.errors import RequestError
from dovetail_engine.protocol.params import MAX_TOP_LOGPROBS
from dovetail_engine.text.chat import Chat
from dovetail_serve.ingress.conversation import ConversationBody, Effort
from dovetail_serve.ingress.openai.request import ChoicesBody
from dovetail_serve.ingress.schema import UNSUPPORTED, DescribedAs, Json


class ChatTextPart(BaseModel):
    type: Literal["text"]
    text: str


class ImageUrl(BaseModel):
    url: str = Field(
        description="A base64 data URL, or an http(s) URL on a host in allowed_media_domains."
    )
    detail: Detail = "auto"


class ChatImagePart(BaseModel):
    type: Literal["image_url"]
    image_url: ImageUrl


class PastFunction(BaseModel):
    name: str
    arguments: str | dict[str, Any] = ""


class PastCall(BaseModel):
    id: str = ""
    function: PastFunction


class InstructingMessage(BaseModel):
    role: Literal["system", "developer"]
    content: str | list[ChatTextPart]
    name: str | None = None


class PromptingMessage(BaseModel):
    role: Literal["user", "tool"]
    content: str | list[ChatTextPart | ChatImagePart]
    name: str | None = None
    tool_call_id: str | None = None


class AssistantMessage(BaseModel):
    role: Literal["assistant"]
    content: str | list[ChatTextPart] | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[PastCall] = []


class FunctionName(BaseModel):
    name: str


class ChatFunction(FunctionName):
    description: str = ""
    parameters: dict[str, Any] | None = None
    strict: bool = False


class ChatTool(BaseModel):
    type: Literal["function"] = "function"
    function: ChatFunction


class NamedChatTool(BaseModel):
    type: Literal["function"] = "function"
    function: FunctionName


ChatMessage = InstructingMessage | PromptingMessage | AssistantMessage
ChatToolChoice = Literal["auto", "required", "none"] | NamedChatTool


_PREFILL_FIELDS = ("add_generation_prompt", "continue_final_message")


class ChatBody(ConversationBody, ChoicesBody):
    unsupported: ClassVar = {
        **{k: v for k, v in ConversationBody.unsupported.items() if k not in _PREFILL_FIELDS},
        "audio": (),
        "function_call": ("none", "auto"),
        "functions": ([],),
        "modalities": (["text"],),
        "prediction": (),
        "web_search_options": (),
    }

    messages: list[Annotated[Any, DescribedAs(ChatMessage)]]
    max_completion_tokens: PositiveInt | None = None
    """Takes the place of max_tokens."""
    tools: list[Annotated[Any, DescribedAs(ChatTool)]] = []
    tool_choice: Annotated[Any, DescribedAs(ChatToolChoice)] = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = None
    continue_final_message: bool = False
    """Go on from the end of the last message, which is the assistant's."""
    add_generation_prompt: bool | None = None
    """If false, the prompt ends with the last message, with no header for an answer."""
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)] = 0

    def chat(self) -> Chat:
        if self.add_generation_prompt and self.continue_final_message:
            problem = "and continue_final_message cannot both be true."
            raise RequestError.for_field("add_generation_prompt", problem, UNSUPPORTED)
        return Chat(
            self.messages,
            self.chat_template_kwargs,
            self.tools,
            self.tool_choice,
            self.parallel_tool_calls,
            continue_final_message=self.continue_final_message,
            add_generation_prompt=self.add_generation_prompt is not False,
        )

    def forget_prompt(self) -> None:
        self.messages = []

    def protocol_params(self) -> Json:
        if self.top_logprobs and not self.logprobs:
            raise RequestError.for_field("top_logprobs", "needs logprobs to be true.")
        return super().protocol_params() | {
            "logprobs": self.top_logprobs if self.logprobs else None
        }

    def protocol_names(self) -> dict[str, str]:
        return super().protocol_names() | {"prompt": "messages"}
