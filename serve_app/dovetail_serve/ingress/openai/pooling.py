"""`/v1/embeddings`, and `/v1/rerank` in Cohere's shape."""

import asyncio
import base64
import uuid
from abc import abstractmethod
from collections.abc import AsyncIterator, Iterable, Mapping
from typing import Annotated, Any, ClassVar, Literal, NotRequired, TypeVar, cast

from pydantic import Field, NonNegativeInt, StrictInt

from dovetail_engine.protocol.errors import RequestError
from dovetail_engine.protocol.pooling import check_dimensions
from dovetail_engine.protocol.request import Request
from dovetail_engine.text.pooled_text import PooledInput, PooledText, Window, pooled_requests
from dovetail_serve.ingress.encoding import EncodedList
from dovetail_serve.ingress.engine_call import EngineCall
from dovetail_serve.ingress.fields import EngineBody
from dovetail_serve.ingress.limits import MAX_POOLED_INPUTS, MAX_PROMPT_LIST_BYTES
from dovetail_serve.ingress.openai.completions import listed_prompts
from dovetail_serve.ingress.schema import DescribedAs, ListOf, ReplyObject, RequestObject
from dovetail_serve.ingress.service import Service

_RESULTS_PER_TURN = 8
"""After encoding this many vectors at once, other requests get a turn."""


class PoolingBody(EngineBody):
    unsupported: ClassVar[dict[str, tuple[Any, ...]]] = {
        "add_special_tokens": (True,),
        "normalize": (),
        "stream": (False,),
        "truncation_side": ("right",),
        "use_activation": (True,),
    }

    truncate_prompt_tokens: StrictInt | None = None
    """Cut each input to this many tokens, or with -1 to the window, instead of refusing it."""


class EmbeddingBody(PoolingBody):
    unsupported: ClassVar = PoolingBody.unsupported | {
        "embed_dtype": ("float32",),
        "endianness": ("native", "little"),
        "messages": (),
    }

    input: Annotated[Any, DescribedAs(str | list[int] | list[str | list[int]])]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: StrictInt | None = None
    """Keep only the first of the vector's values, and normalise them."""


class DocumentObject(RequestObject):
    text: str


class RerankBody(PoolingBody):
    unsupported: ClassVar = PoolingBody.unsupported | {
        "max_chunks_per_doc": (1,),
        "max_tokens_per_doc": (),
        "rank_fields": ([], ["text"]),
    }
    advice: ClassVar = {"max_tokens_per_doc": "Use truncate_prompt_tokens."}

    query: str
    documents: ListOf[str | DocumentObject] = Field(min_length=1, max_length=MAX_POOLED_INPUTS)
    top_n: NonNegativeInt = 0
    """How many results to return. 0 is all."""
    return_documents: bool = True


class PoolingUsage(ReplyObject):
    prompt_tokens: int
    total_tokens: int


class PoolingReply(ReplyObject):
    id: str
    model: str
    system_fingerprint: str
    usage: PoolingUsage


class Embedding(ReplyObject):
    object: Literal["embedding"]
    index: int
    embedding: list[float] | str
    """With base64, the bytes are little-endian float32."""


class EmbeddingList(PoolingReply):
    object: Literal["list"]
    data: list[Embedding]


class RankedDocument(ReplyObject):
    text: str


class RerankResult(ReplyObject):
    index: int
    relevance_score: float
    document: NotRequired[RankedDocument]


class Reranking(PoolingReply):
    results: list[RerankResult]
    """The most relevant comes first."""


PoolingBodyT = TypeVar("PoolingBodyT", bound=PoolingBody)
PoolingReplyT = TypeVar("PoolingReplyT", bound=Mapping[str, object])


def _check_size(texts: Iterable[object], param: str) -> None:
    if sum(len(text.encode()) for text in texts if isinstance(text, str)) > MAX_PROMPT_LIST_BYTES:
        problem = f"can hold at most {MAX_PROMPT_LIST_BYTES >> 20} MiB of text."
        raise RequestError.for_field(param, problem)


class PoolingCall(EngineCall[PoolingBodyT, PoolingReplyT]):
    id_prefix: ClassVar[str]

    def make_requests(self, service: Service) -> list[Request]:
        assert service.pooling and service.pooled_text
        self.pooling, self._width, body = service.pooling, service.hidden_size, self.body
        window = Window(service.max_model_len, body.truncate_prompt_tokens)
        inputs = self.inputs(service.pooled_text, window)
        name = f"{self.id_prefix}-{uuid.uuid4().hex}"
        return pooled_requests(name, inputs, body.priority, body.cache_salt)

    @abstractmethod
    def inputs(self, text: PooledText, window: Window) -> list[PooledInput]: ...

    async def results(self) -> AsyncIterator[tuple[int, bytes]]:
        """Yield each input's index and what was pooled for it, in any order."""
        async for outputs in self.answer:
            for count, output in enumerate(outputs, 1):
                assert output.pooled is not None
                yield output.sequence, output.pooled
                if count % _RESULTS_PER_TURN == 0:
                    await asyncio.sleep(0)

    def envelope(self) -> PoolingReply:
        tokens = self.answer.prompt_tokens
        return {
            "id": self.id,
            "model": self.model,
            "system_fingerprint": self.fingerprint,
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
        }


class EmbeddingCall(PoolingCall[EmbeddingBody, EmbeddingList]):
    task, id_prefix = "embed", "embd"

    def inputs(self, text: PooledText, window: Window) -> list[PooledInput]:
        check_dimensions(self.body.dimensions, self._width)
        given = listed_prompts(self.body.input, "input")
        if len(given) > MAX_POOLED_INPUTS:
            raise RequestError.for_field("input", f"can list at most {MAX_POOLED_INPUTS} inputs.")
        _check_size(given, "input")
        return text.texts(given, window._replace(param="input"))

    async def reply(self) -> EmbeddingList:
        data: list[Embedding] = [
            {"object": "embedding", "index": index, "embedding": self._encode(pooled)}
            async for index, pooled in self.results()
        ]
        data.sort(key=lambda embedding: embedding["index"])
        return {"object": "list", "data": data, **self.envelope()}

    def _encode(self, pooled: bytes) -> list[float] | str:
        vector = self.pooling.vector(pooled, self.body.dimensions)
        if self.body.encoding_format == "base64":
            return base64.b64encode(vector.astype("<f4").tobytes()).decode()
        (floats := EncodedList()).extend(vector.tolist())
        return cast(list[float], floats)


class RerankCall(PoolingCall[RerankBody, Reranking]):
    task, id_prefix = "score", "rerank"

    def inputs(self, text: PooledText, window: Window) -> list[PooledInput]:
        self._texts = [each if isinstance(each, str) else each.text for each in self.body.documents]
        _check_size([self.body.query, *self._texts], "documents")
        pairs = [(self.body.query, document) for document in self._texts]
        return text.pairs(pairs, window._replace(param="documents"))

    async def reply(self) -> Reranking:
        results: list[RerankResult] = [
            {"index": index, "relevance_score": self.pooling.score(pooled)}
            async for index, pooled in self.results()
        ]
        results.sort(key=lambda result: (-result["relevance_score"], result["index"]))
        results = results[: self.body.top_n or None]
        for result in results if self.body.return_documents else ():
            result["document"] = {"text": self._texts[result["index"]]}
        return {"results": results, **self.envelope()}
