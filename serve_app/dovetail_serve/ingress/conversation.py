"""What the routes that take a conversation share."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

from pydantic import PositiveInt, PrivateAttr

from dovetail_engine.inputs.processor import InputProcessor
from dovetail_engine.protocol.errors import RequestError
from dovetail_engine.protocol.params import EFFORTS, ConfidenceStop
from dovetail_engine.protocol.request import Request
from dovetail_engine.text.messages import UNREADABLE_PART_NOTE
from dovetail_serve.ingress import limits
from dovetail_serve.ingress.fields import GenerationBody
from dovetail_serve.ingress.images import ImageBody, SentImage
from dovetail_serve.ingress.schema import UNSUPPORTED, ByType, DescribedAs, Json

if TYPE_CHECKING:
    Effort = str
else:
    Effort = Literal[*EFFORTS]

OR_A_NOTE = ByType(otherwise={"type": "text", "text": UNREADABLE_PART_NOTE})
"""Annotates the parts of a tool's result, where a note takes the place of a file or the like."""


class ConversationBody(GenerationBody, ImageBody):
    unsupported: ClassVar[dict[str, tuple[Any, ...]]] = GenerationBody.unsupported | {
        "add_generation_prompt": (True,),
        "add_special_tokens": (False,),
        "chat_template": (),
        "continue_final_message": (False,),
        "documents": ([],),
        "echo": (False,),
    }

    max_tokens: PositiveInt | None = None
    """Cut to fit the context window, which is also the default."""
    include_reasoning: bool = True
    """If false, the model still thinks, but its thought is not sent."""
    thinking_token_budget: int | None = None
    """A cap on reasoning tokens."""
    confidence_stop: Annotated[Any, DescribedAs(bool | ConfidenceStop | None)] = None
    """Close a thought once the model has been sure of many tokens in a row."""
    loop_stop: bool = False
    """Close a thought that repeats itself."""
    chat_template_kwargs: Json = {}
    """Variables for the chat template."""

    _sent_images: dict[str, SentImage] = PrivateAttr(default_factory=dict)
    """If `chat` makes a `Transcript`, it keeps that one's images here."""

    def protocol_names(self) -> dict[str, str]:
        paths = {param: image.path for param, image in self._sent_images.items()}
        return super().protocol_names() | paths

    def forget_prompt(self) -> None:
        self._sent_images = {
            param: replace(image, url=None) for param, image in self._sent_images.items()
        }

    def requests(self, processor: InputProcessor, answer_id: str) -> list[Request]:
        params = self.sampling_params()
        chat = self.chat()
        limits.check_arguments(_unparsed_arguments(chat.messages))
        for image in self._sent_images.values():
            if image.fault and processor.takes_images:
                raise image.fault
        try:
            return processor.chat_requests(answer_id, chat, params)
        except RequestError as error:
            if error.param in self._sent_images and not processor.takes_images:
                error.code = UNSUPPORTED  # As for any other type that these protocols refuse.
            raise


def _unparsed_arguments(messages: Iterable[object]) -> Iterator[str]:
    for message in messages:
        match message:
            case {"tool_calls": list(calls)}:
                for call in calls:
                    match call:
                        case {"function": {"arguments": str(text)}}:
                            yield text


class Transcript:
    """Builds chat messages from a protocol's blocks or items, joining neighbours of one role."""

    def __init__(self) -> None:
        self.messages: list[Json] = []
        self.images: dict[str, SentImage] = {}
        """By their places in `messages`, as the engine's errors name them."""

    def say(self, role: str, *parts: str | SentImage) -> None:
        self._turn(role)
        self._add(parts)

    def think(self, text: str) -> None:
        turn = self._turn("assistant")
        turn["reasoning"] = turn.get("reasoning", "") + text

    def call(self, call_id: str, name: str, arguments: str | Json) -> None:
        call = {"id": call_id, "function": {"name": name, "arguments": arguments}}
        self._turn("assistant").setdefault("tool_calls", []).append(call)

    def result(self, call_id: str, *parts: str | SentImage) -> None:
        self.messages.append({"role": "tool", "tool_call_id": call_id, "content": []})
        self._add(parts)

    def _add(self, parts: Iterable[str | SentImage]) -> None:
        last = len(self.messages) - 1
        content = self.messages[last]["content"]
        for part in parts:
            if isinstance(part, SentImage):
                self.images[f"messages[{last}].content[{len(content)}]"] = part
            content.append(part if isinstance(part, str) else part.chat_part())

    def _turn(self, role: str) -> Json:
        if not self.messages or self.messages[-1]["role"] != role:
            self.messages.append({"role": role, "content": []})
        return self.messages[-1]


def function_tool(name: str, description: str, parameters: Json | None, strict: bool) -> Json:
    """Write a tool in the form that the chat route takes."""
    parameters = parameters or {"type": "object", "properties": {}, "additionalProperties": False}
    function: Json = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function | ({"strict": True} if strict else {})}


def named_tool(name: str) -> Json:
    """Write the `tool_choice` that calls one tool, in the form that the chat route takes."""
    return {"type": "function", "function": {"name": name}}
