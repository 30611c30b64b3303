"""What the objects of a request's body are declared with."""

from collections.abc import Callable
from typing import Annotated, Any, ClassVar, TypeVar, get_args

from pydantic import BaseModel, ConfigDict, Field, GetCoreSchemaHandler, model_validator
from pydantic_core import CoreSchema, PydanticCustomError, core_schema

from dovetail_engine.protocol.errors import RequestError

Json = dict[str, Any]

Member = TypeVar("Member")
ListOf = Annotated[list[Member], Field(fail_fast=True)]
"""Stops at its first bad member, so that a million of them cost no more than one."""

UNSUPPORTED = "unsupported_parameter"


class Shape(BaseModel):
    # Null means absent, and unknown fields are ignored.
    model_config = ConfigDict(allow_inf_nan=False, use_attribute_docstrings=True)

    unsupported: ClassVar[dict[str, tuple[Any, ...]]] = {}
    """Known fields that cannot be honoured, each with the values that ask for nothing."""
    advice: ClassVar[dict[str, str]] = {}
    """What to do instead, for some of them."""

    @model_validator(mode="before")
    @classmethod
    def _screen(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        given = {name: value for name, value in given.items() if value is not None}
        for name, harmless in cls.unsupported.items():
            if name in given and given[name] not in harmless:
                message = f"{name} is not supported. {cls.advice.get(name, '')}".rstrip()
                raise RequestError(message, name, UNSUPPORTED)
        return given


class ByType:
    """Annotates a union of shapes: `type` picks one, and any other type is refused by name."""

    def __get_pydantic_core_schema__(
        self, source: Any, handler: GetCoreSchemaHandler
    ) -> CoreSchema:
        tags = {shape: shape.model_fields["type"] for shape in get_args(source) or [source]}
        shapes = {name: s for s, tag in tags.items() for name in get_args(tag.annotation)}
        default = next((tag.default for tag in tags.values() if not tag.is_required()), None)

        def choose(given: Any) -> Shape:
            name = given.get("type") or default if isinstance(given, dict) else None
            if not isinstance(name, str):
                raise PydanticCustomError("typed", "Input should be an object with a type")
            if name not in shapes:
                message = "The type {name} is not supported here, only {known}"
                context = {"known": ", ".join(shapes), "name": f"{name!r:.60}"}
                raise PydanticCustomError(UNSUPPORTED, message, context)
            return shapes[name].model_validate(given)

        return core_schema.no_info_before_validator_function(choose, handler(source))


class OrString:
    """Annotates a list that may also be given as a string, which stands for one member."""

    def __init__(self, member: Callable[[str], Any]) -> None:
        self._member = member

    def __get_pydantic_core_schema__(
        self, source: Any, handler: GetCoreSchemaHandler
    ) -> CoreSchema:
        listed = handler(source)
        return core_schema.no_info_before_validator_function(
            lambda given: [self._member(given)] if isinstance(given, str) else given,
            listed,
            json_schema_input_schema=core_schema.union_schema([core_schema.str_schema(), listed]),
        )


class DescribedAs:
    """Annotates a field that the engine checks by itself, with the type to show in OpenAPI."""

    def __init__(self, shown: Any) -> None:
        self._shown = shown

    def __get_pydantic_core_schema__(
        self, source: Any, handler: GetCoreSchemaHandler
    ) -> CoreSchema:
        return core_schema.no_info_plain_validator_function(
            lambda given: given, json_schema_input_schema=handler.generate_schema(self._shown)
        )
