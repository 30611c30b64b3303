"""Scores of pairs: `/v1/rerank` in Cohere's shape, and `/score` in vLLM's."""

import asyncio
from typing import Annotated, ClassVar, Literal, NotRequired, TypeVar

from pydantic import Field, NonNegativeInt, StrictInt

from dovetail_engine.protocol.errors import RequestError
from dovetail_engine.protocol.pooling import PooledInput, PoolingParams, Task
from dovetail_serve.ingress.limits import MAX_POOLED_INPUTS
from dovetail_serve.ingress.openai.pooling import (
    PoolingBody,
    PoolingCall,
    PoolingReply,
    PoolingUsage,
    check_size,
)
from dovetail_serve.ingress.schema import ListOf, OrString, ReplyObject, RequestObject
from dovetail_serve.ingress.service import Service

_QUERY_FIELDS = ("queries", "text_1", "data_1")
_DOCUMENT_FIELDS = ("documents", "items", "text_2", "data_2")

Texts = Annotated[ListOf[str], Field(max_length=MAX_POOLED_INPUTS), OrString(str)]


class ScoringBody(PoolingBody):
    unsupported: ClassVar = PoolingBody.unsupported | {"chat_template_kwargs": ({},)}
    advice: ClassVar = {"chat_template_kwargs": "Use instruction."}

    max_tokens_per_query: StrictInt | None = None
    """Cut each query to this many tokens. 0 is no limit."""
    max_tokens_per_doc: StrictInt | None = None
    """Cut each document to this many tokens. 0 is no limit."""
    instruction: str | None = None
    """What to judge, for a reranker with a chat template. It replaces the model's prompt."""


class DocumentObject(RequestObject):
    text: str


class RerankBody(ScoringBody):
    unsupported: ClassVar = ScoringBody.unsupported | {
        "max_chunks_per_doc": (1,),
        "rank_fields": ([], ["text"]),
    }

    query: str
    documents: Annotated[
        ListOf[str | DocumentObject],
        Field(min_length=1, max_length=MAX_POOLED_INPUTS),
        OrString(str),
    ]
    top_n: NonNegativeInt = 0
    """How many results to return. 0 is all."""
    return_documents: bool = True


class ScoreBody(ScoringBody):
    queries: Texts = []
    """One query for all the documents, or one for each."""
    documents: Texts = []
    text_1: Texts = []
    """Another name for `queries`."""
    text_2: Texts = []
    """Another name for `documents`."""
    data_1: Texts = []
    """Another name for `queries`."""
    data_2: Texts = []
    """Another name for `documents`."""
    items: Texts = []
    """Another name for `documents`."""

    def name_used(self, names: tuple[str, ...]) -> str:
        """Which of these names for one field the request uses."""
        used = [name for name in names if name in self.model_fields_set]
        if len(used) > 1:
            raise RequestError.for_field(used[1], f"is another name for {used[0]}. Send only one.")
        if not used or not getattr(self, used[0]):
            raise RequestError.for_field((used or names)[0], "must hold at least one text.")
        return used[0]


class RankedDocument(ReplyObject):
    text: str


class RerankResult(ReplyObject):
    index: int
    relevance_score: float
    document: NotRequired[RankedDocument]


class Reranking(PoolingReply):
    results: list[RerankResult]
    """The most relevant comes first."""


class Score(ReplyObject):
    object: Literal["score"]
    index: int
    score: float


class ScoreUsage(PoolingUsage):
    completion_tokens: int


class ScoreList(ReplyObject):
    id: str
    object: Literal["list"]
    created: int
    model: str
    system_fingerprint: str
    data: list[Score]
    usage: ScoreUsage


Query = TypeVar("Query")


def _for_each(queries: list[Query], documents: int) -> list[Query]:
    """A single query serves every document."""
    return queries * documents if len(queries) == 1 else queries


class RerankCall(PoolingCall[RerankBody, Reranking]):
    task = "score"
    id_prefix = "rerank"

    def inputs(self, params: PoolingParams) -> list[PooledInput]:
        self._texts = [each if isinstance(each, str) else each.text for each in self.body.documents]
        check_size([self.body.query, *self._texts], "documents")
        pairs = [(self.body.query, document) for document in self._texts]
        return self.processor.scoring_inputs(pairs, params, field="documents")

    async def reply(self) -> Reranking:
        results: list[RerankResult] = [
            {"index": index, "relevance_score": self.processor.pooling.score(pooled)}
            async for index, pooled in self.results()
        ]
        results.sort(key=lambda result: (-result["relevance_score"], result["index"]))
        results = results[: self.body.top_n or None]
        for result in results if self.body.return_documents else ():
            result["document"] = {"text": self._texts[result["index"]]}
        return {"results": results, **self.envelope()}


class ScoreCall(PoolingCall[ScoreBody, ScoreList]):
    """An embedder's score is the cosine. Its inputs are the queries and then the documents."""

    task: Task = "score"
    other_tasks = ("embed",)
    id_prefix = "score"

    def __init__(self, service: Service, body: ScoreBody) -> None:
        if service.processor.task in self.other_tasks:
            self.task = service.processor.task
        super().__init__(service, body)

    def inputs(self, params: PoolingParams) -> list[PooledInput]:
        query_field = self.body.name_used(_QUERY_FIELDS)
        document_field = self.body.name_used(_DOCUMENT_FIELDS)
        queries = getattr(self.body, query_field)
        documents = getattr(self.body, document_field)
        if len(queries) not in (1, len(documents)):
            problem = f"must hold one text, or one for each of the {len(documents)} documents."
            raise RequestError.for_field(query_field, problem)
        check_size([*queries, *documents], document_field)
        self._query_count = len(queries)
        if self.task == "score":
            pairs = [*zip(_for_each(queries, len(documents)), documents, strict=True)]
            return self.processor.scoring_inputs(pairs, params, field=document_field)
        read = self.processor.embedding_inputs
        return [
            *read(queries, params, field=query_field, max_tokens=params.max_tokens_per_query),
            *read(documents, params, field=document_field, max_tokens=params.max_tokens_per_doc),
        ]

    async def reply(self) -> ScoreList:
        by_index = {index: pooled async for index, pooled in self.results()}
        results = [by_index[index] for index in range(len(by_index))]
        if self.task == "score":
            scores = [self.processor.pooling.score(pooled) for pooled in results]
        else:
            scores = await asyncio.to_thread(self._cosines, results)
        envelope = self.envelope()
        return {
            "id": envelope["id"],
            "object": "list",
            "created": self.created,
            "model": envelope["model"],
            "system_fingerprint": envelope["system_fingerprint"],
            "data": [
                {"object": "score", "index": index, "score": score}
                for index, score in enumerate(scores)
            ],
            "usage": {**envelope["usage"], "completion_tokens": 0},
        }

    def _cosines(self, vectors: list[bytes]) -> list[float]:
        documents = vectors[self._query_count :]
        queries = _for_each(vectors[: self._query_count], len(documents))
        return [*map(self.processor.pooling.cosine, queries, documents)]
