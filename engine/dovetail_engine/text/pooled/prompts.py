"""Chooses the prompt that goes before a request's texts, from those in a model's files."""

from dovetail_engine.protocol.errors import RequestError
from dovetail_engine.protocol.pooling import Pooling, PoolingParams

_INPUT_TYPES = {
    "query": ("query", "search_query"),
    "document": ("document", "passage", "corpus", "search_document"),
}
"""The names that clients and models have for the two sides of a search."""


def input_task(input_type: str | None) -> str | None:
    """Whether an `input_type` means a query or a document."""
    return next((task for task, names in _INPUT_TYPES.items() if input_type in names), None)


def choose_prompt(pooling: Pooling, params: PoolingParams) -> str:
    """Every model has a prompt for queries and one for documents, which may be empty."""
    if params.instruction:
        if pooling.task != "score" or pooling.template is None:
            problem = "is only for a reranker with a chat template, and this model is not one."
            raise RequestError.for_field("instruction", problem)
        return params.instruction
    if params.prompt_name is not None:
        return _named(pooling, "prompt_name", params.prompt_name)
    if params.input_type is None:
        return pooling.prompt
    if task := input_task(params.input_type):
        prompts = (pooling.prompts.get(name) for name in (params.input_type, *_INPUT_TYPES[task]))
        return next(filter(None, prompts), "")
    return _named(pooling, "input_type", params.input_type)


def _named(pooling: Pooling, param: str, name: str) -> str:
    prompts = {**dict.fromkeys(_INPUT_TYPES, ""), **pooling.prompts}
    if name not in prompts:
        problem = f"must be one of {', '.join(prompts)} for this model, not {name!r:.60}."
        raise RequestError.for_field(param, problem)
    return prompts[name]
