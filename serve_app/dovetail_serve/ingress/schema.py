"""The base classes and annotations with which a protocol declares its requests and replies."""

import itertools
from collections.abc import Callable
from typing import Annotated, Any, ClassVar, TypeVar, get_args

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    GetCoreSchemaHandler,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
    with_config,
)
from pydantic_core import CoreSchema, PydanticCustomError, core_schema
from typing_extensions import TypedDict

from dovetail_engine.protocol.errors import RequestError

Json = dict[str, Any]

Member = TypeVar("Member")
ListOf = Annotated[list[Member], Field(fail_fast=True)]
"""A list whose validation stops at the first bad member, so a million cost no more than one."""

TokenId = Annotated[int, Field(gt=-(2**31), lt=2**31)]
"""The engine checks an id's range. Larger integers can be chosen to collide in a set."""

UNSUPPORTED = "unsupported_parameter"


@with_config(ConfigDict(extra="forbid", use_attribute_docstrings=True))
class ReplyObject(TypedDict):
    """A JSON object that the server sends.

    At run time it is a plain dict, so a token pays nothing for it. mypy checks the code that builds
    it, and the OpenAPI description is made from it. The description forbids other keys, so that
    tests notice one. A field that a subclass inherits loses its docstring there: describe such a
    field with `Field(description=...)`.
    """


class RequestObject(BaseModel):
    # A JSON object in a request. Null means absent, and unknown fields are ignored.
    model_config = ConfigDict(allow_inf_nan=False, use_attribute_docstrings=True)

    unsupported: ClassVar[dict[str, tuple[Any, ...]]] = {}
    """Known fields that cannot be honoured, each with the values that ask for nothing."""
    advice: ClassVar[dict[str, str]] = {}
    """For some of those fields, a sentence that says what to do instead."""

    @model_validator(mode="before")
    @classmethod
    def _screen(cls, raw: Any) -> Any:
        if not isinstance(raw, dict):
            return raw
        raw = {name: value for name, value in raw.items() if value is not None}
        for name, harmless in cls.unsupported.items():
            if name in raw and raw[name] not in harmless:
                problem = f"is not supported. {cls.advice.get(name, '')}".rstrip()
                raise RequestError.for_field(name, problem, UNSUPPORTED)
        return raw


class ByType:
    """Annotates a union of objects. `type` picks one, and any other type is refused by name.

    With `otherwise`, that object takes the place of one of another type.
    """

    def __init__(self, otherwise: Json | None = None) -> None:
        self._otherwise = otherwise

    def __get_pydantic_core_schema__(
        self, source: Any, handler: GetCoreSchemaHandler
    ) -> CoreSchema:
        tags = {model: model.model_fields["type"] for model in get_args(source) or [source]}
        models = {name: s for s, tag in tags.items() for name in get_args(tag.annotation)}
        default = next((tag.default for tag in tags.values() if not tag.is_required()), None)

        def choose(raw: Any) -> RequestObject:
            name = raw.get("type") or default if isinstance(raw, dict) else None
            if not isinstance(name, str):
                raise PydanticCustomError("typed", "Input should be an object with a type")
            if name not in models and self._otherwise:
                return choose(self._otherwise)
            if name not in models:
                message = "The type {name} is not supported here, only {known}"
                context = {"known": ", ".join(models), "name": f"{name!r:.60}"}
                raise PydanticCustomError(UNSUPPORTED, message, context)
            return models[name].model_validate(raw)

        known = handler(source)
        shown = core_schema.union_schema([known, core_schema.dict_schema()])
        return core_schema.no_info_before_validator_function(
            choose, known, json_schema_input_schema=shown if self._otherwise else None
        )


class OrString:
    """Annotates a list that may also be given as a string, which stands for one member."""

    def __init__(self, member: Callable[[str], Any]) -> None:
        self._member = member

    def __get_pydantic_core_schema__(
        self, source: Any, handler: GetCoreSchemaHandler
    ) -> CoreSchema:
        listed = handler(source)
        return core_schema.no_info_before_validator_function(
            lambda raw: [self._member(raw)] if isinstance(raw, str) else raw,
            listed,
            json_schema_input_schema=core_schema.union_schema([core_schema.str_schema(), listed]),
        )


def _validate_in_slices(raw: Any, validate: ValidatorFunctionWrapHandler) -> Any:
    if not isinstance(raw, dict):
        return validate(raw)
    items = iter(raw.items())
    valid = dict[Any, Any]()
    while some := dict(itertools.islice(items, 256)):
        valid |= validate(some)
    return valid


IN_SLICES = WrapValidator(_validate_in_slices)
"""Annotates a dict whose validation stops at the first bad members, as a `ListOf` does."""


class DescribedAs:
    """Annotates a field that pydantic does not validate, with the type to show in OpenAPI."""

    def __init__(self, shown: Any) -> None:
        self._shown = shown

    def __get_pydantic_core_schema__(
        self, source: Any, handler: GetCoreSchemaHandler
    ) -> CoreSchema:
        return core_schema.no_info_plain_validator_function(
            lambda raw: raw, json_schema_input_schema=handler.generate_schema(self._shown)
        )
