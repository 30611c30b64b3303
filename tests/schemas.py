"""Schemas of the kinds that pydantic and agent tools produce."""

import datetime
import enum
import ipaddress
import pathlib
import uuid
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter

Short = Annotated[str, Field(max_length=8)]
Small = Annotated[int, Field(ge=-5, lt=100)]


class Closed(BaseModel):
    model_config = ConfigDict(extra="forbid")


class Colour(enum.Enum):
    RED, GREEN = "red", "grün"


class Cat(Closed):
    kind: Literal["cat"]
    lives: Small


class Dog(Closed):
    kind: Literal["dog"]
    colour: Colour = Colour.RED


class Owner(Closed):
    name: Short
    pet: Annotated[Cat | Dog, Field(discriminator="kind")]


class Chain(Closed):
    value: bool
    next: "Chain | None"


class Tree(Closed):
    children: Annotated[list["Tree"], Field(max_length=1)]


class Open(BaseModel):
    flag: bool


TYPES = [
    *(Cat, Dog, Owner, Chain, Tree, Open, Closed, Colour, bool, None, Small, Short),
    *(datetime.date, datetime.datetime, datetime.time, uuid.UUID, ipaddress.IPv4Address),
    Annotated[pathlib.Path, Field(json_schema_extra={"maxLength": 8})],
    Small | Short | None,
    Literal[1, "one", None],
    tuple[bool, Small],
    Annotated[list[Cat], Field(min_length=1, max_length=2)],
    Annotated[list[Annotated[list[Small], Field(max_length=2)]], Field(max_length=2)],
    Annotated[str, Field(pattern=r"^[A-Z]{2}-\d{3}$")],
    Annotated[str, Field(min_length=3, max_length=5)],
    Annotated[float, Field(gt=0, le=1)],
    Annotated[int, Field(ge=0, le=90, multiple_of=15)],
    dict[str, bool],
    dict[str, Any],
]

WEATHER = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 12}, "unit": {"enum": ["C", "F"]}},
    "required": ["city"],
    "additionalProperties": False,
}

SCHEMAS = [
    *(TypeAdapter(kind).json_schema() for kind in TYPES),
    WEATHER,
    {"type": "object", "properties": {}},
    {"type": ["boolean", "null"]},
    {"const": {"a": [1, 'quote " and \\']}},
    {"allOf": [{"type": "integer", "minimum": 3}, {"maximum": 7}]},
    {"$schema": "http://json-schema.org/draft-07/schema#", **WEATHER, "description": "a\nb"},
]


def tool(name, parameters=None, **more):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **more}}


TOOLS = [tool("weather", WEATHER), tool("adopt", Owner.model_json_schema()), tool("now")]
