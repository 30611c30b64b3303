"""Errors, and the answers of the routes that generate nothing."""

from typing import Literal

from pydantic import BaseModel, ConfigDict


class Sent(BaseModel):
    # Describes what the server sends. Closed, so that tests notice a field that is not described.
    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True)


class ErrorDetail(Sent):
    message: str
    type: str
    param: str | None
    """The path of the field at fault."""
    code: str | None


class Error(Sent):
    error: ErrorDetail


class ModelCard(Sent):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    max_model_len: int


class ModelList(Sent):
    object: Literal["list"]
    data: list[ModelCard]


class Health(Sent):
    status: Literal["ok"]


class Tokenized(Sent):
    tokens: list[int]
    count: int
    max_model_len: int


class Detokenized(Sent):
    prompt: str


class TokenizerInfo(Sent):
    bos_token: str | None
    eos_token: str | None
    pad_token: str | None
    chat_template: str | None
    vocab_size: int
    max_model_len: int
