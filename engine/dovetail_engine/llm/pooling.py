"""Reads the arguments of `embed` and `score`, and folds their results."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypedDict

from dovetail_engine.inputs.processor import InputProcessor
from dovetail_engine.llm.arguments import each, naming, text_or_ids
from dovetail_engine.protocol.errors import RequestError
from dovetail_engine.protocol.outputs import EngineOutput
from dovetail_engine.protocol.pooling import PooledInput, Pooling, PoolingParams, Side
from dovetail_engine.protocol.results import PoolingRequestOutput


class TruncationKeywords(TypedDict, total=False):
    truncate_prompt_tokens: int | None
    truncation_side: Side | None


class EmbedKeywords(TruncationKeywords, total=False):
    dimensions: int | None
    input_type: str | None
    prompt_name: str | None


class ScoreKeywords(TruncationKeywords, total=False):
    max_tokens_per_query: int | None
    max_tokens_per_doc: int | None
    instruction: str | None


def pooling_params(keywords: Mapping[str, Any], declared: type, method: str) -> PoolingParams:
    """Refuses a keyword that `declared` lacks, as Python does for a method's parameters."""
    if unknown := keywords.keys() - declared.__annotations__.keys():
        raise TypeError(f"{method}() got an unexpected keyword argument {min(unknown)!r}")
    return PoolingParams(**keywords)


def read_prompts(
    processor: InputProcessor, prompts: Sequence[object], params: PoolingParams
) -> list[PooledInput]:
    contents = []
    for index, prompt in enumerate(prompts):
        with naming(index):
            contents.append(text_or_ids(prompt))
    with _naming_the_input():
        return processor.embedding_inputs(contents, params)


def read_pairs(
    processor: InputProcessor,
    queries: Sequence[object],
    documents: Sequence[object],
    params: PoolingParams,
) -> list[PooledInput]:
    with naming(0):
        shared_query = _text(queries[0]) if len(queries) == 1 else None
    if shared_query is None:
        queries = each(queries, len(documents), "queries")
    pairs = []
    for index, document in enumerate(documents):
        with naming(index):
            query = _text(queries[index]) if shared_query is None else shared_query
            pairs.append((query, _text(document)))
    with _naming_the_input():
        return processor.scoring_inputs(pairs, params)


def fold_pooled(
    pooling: Pooling, dimensions: int | None, result: PoolingRequestOutput, output: EngineOutput
) -> None:
    if output.pooled is None:
        raise RuntimeError(output.stop_reason)
    if pooling.task == "score":
        result.outputs.score = pooling.score(output.pooled)
    else:
        result.outputs.embedding = pooling.vector(output.pooled, dimensions).tolist()


@contextlib.contextmanager
def _naming_the_input() -> Iterator[None]:
    """The processor says which input an error is about, and this puts that in the message."""
    try:
        yield
    except RequestError as error:
        if error.index is None:
            raise
        with naming(error.index):
            raise


def _text(prompt: object) -> str:
    if not isinstance(text := text_or_ids(prompt), str):
        raise RequestError("A query and a document must be texts.", "prompt")
    return text
