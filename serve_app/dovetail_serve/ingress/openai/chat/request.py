"""The parts of a chat request that the engine reads by itself."""

from typing import Any, Literal

from pydantic import BaseModel


class ChatTextPart(BaseModel):
    type: Literal["text"]
    text: str


class PastFunction(BaseModel):
    name: str
    arguments: str | dict[str, Any] = ""


class PastCall(BaseModel):
    id: str = ""
    function: PastFunction


class PromptingMessage(BaseModel):
    role: Literal["system", "developer", "user", "tool"]
    content: str | list[ChatTextPart]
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


ChatMessage = PromptingMessage | AssistantMessage
ChatToolChoice = Literal["auto", "required", "none"] | NamedChatTool
