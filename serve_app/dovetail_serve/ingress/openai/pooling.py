"""`/v1/embeddings`, and what the routes that score share with it."""

import asyncio
import base64
import uuid
from abc import abstractmethod
from collections.abc import AsyncIterator, Iterable, Mapping
from dataclasses import fields
from typing import Annotated, Any, ClassVar, Literal, TypeVar, cast

from pydantic import StrictInt

from dovetail_engine.protocol.errors import RequestError
from dovetail_engine.protocol.pooling import PooledInput, PoolingParams, Side
from dovetail_engine.protocol.request import Request
from dovetail_serve.ingress.encoding import EncodedList
from dovetail_serve.ingress.engine_call import EngineCall
from dovetail_serve.ingress.fields import EngineBody
from dovetail_serve.ingress.limits import (
    MAX_POOLED_INPUTS,
    MAX_PROMPT_LIST_BYTES,
)
from dovetail_serve.ingress.openai.completions import listed_prompts
from dovetail_serve.ingress.schema import DescribedAs, ReplyObject
from dovetail_serve.ingress.service import Service

_RESULTS_PER_TURN = 8
"""After encoding this many vectors at once, other requests get a turn."""

_FOREIGN_IDS = (
    "holds token ids, which mean other words to this model if another tokenizer made them. "
    "LangChain's OpenAIEmbeddings sends tiktoken's ids unless you give it "
    "check_embedding_ctx_length=False. Send text, or if the ids are this model's own, "
    "set embed_token_ids to true in the request or on the server."
)


class PoolingBody(EngineBody):
    unsupported: ClassVar[dict[str, tuple[Any, ...]]] = {
        "add_special_tokens": (True,),
        "normalize": (),
        "stream": (False,),
        "use_activation": (True,),
    }

    truncate_prompt_tokens: StrictInt | None = None
    """Cut each input to this many tokens, or with -1 to the window."""
    truncation_side: Side | None = None
    """The end from which tokens are cut. By default, the model's tokenizer says."""

    def pooling_params(self) -> PoolingParams:
        names = {each.name for each in fields(PoolingParams)} & self.model_fields_set
        return PoolingParams(**{name: getattr(self, name) for name in names})


class EmbeddingBody(PoolingBody):
    unsupported: ClassVar = PoolingBody.unsupported | {
        "embed_dtype": ("float32",),
        "endianness": ("native", "little"),
        "instruction": ("",),
        "messages": (),
        "output_dimension": (),
        "output_dtype": ("float",),
        "prompt": ("",),
        "task": (),
        "truncate_dim": (),
    }
    advice: ClassVar = {
        "instruction": "Put it before each text in input.",
        "output_dimension": "Use dimensions.",
        "prompt": "Send the texts as input, and name one of the model's prompts in prompt_name.",
        "task": "Use input_type or prompt_name.",
        "truncate_dim": "Use dimensions.",
    }

    input: Annotated[Any, DescribedAs(str | list[int] | list[str | list[int]])]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: StrictInt | None = None
    """Keep only the first of the vector's values, and normalise them."""
    input_type: str | None = None
    """`query` or `document`. The model's prompt for such texts goes before each."""
    prompt_name: str | None = None
    """The name of any prompt in the model's files. It outranks `input_type`."""
    embed_token_ids: bool = False
    """Whether the token ids in `input` are this model's own. If not, they are refused."""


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


PoolingBodyT = TypeVar("PoolingBodyT", bound=PoolingBody)
PoolingReplyT = TypeVar("PoolingReplyT", bound=Mapping[str, object])


def check_size(texts: Iterable[object], param: str) -> None:
    if sum(len(text.encode()) for text in texts if isinstance(text, str)) > MAX_PROMPT_LIST_BYTES:
        problem = f"can hold at most {MAX_PROMPT_LIST_BYTES >> 20} MiB of text."
        raise RequestError.for_field(param, problem)


class PoolingCall(EngineCall[PoolingBodyT, PoolingReplyT]):
    id_prefix: ClassVar[str]

    def make_requests(self) -> list[Request]:
        return self.processor.pooling_requests(
            f"{self.id_prefix}-{uuid.uuid4().hex}",
            self.inputs(self.body.pooling_params()),
            priority=self.body.priority,
            cache_salt=self.body.cache_salt,
        )

    @abstractmethod
    def inputs(self, params: PoolingParams) -> list[PooledInput]: ...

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
    task = "embed"
    id_prefix = "embd"

    def __init__(self, service: Service, body: EmbeddingBody) -> None:
        self._trusts_ids = body.embed_token_ids or service.settings.embed_token_ids
        super().__init__(service, body)

    def inputs(self, params: PoolingParams) -> list[PooledInput]:
        prompts = listed_prompts(self.body.input, "input")
        if len(prompts) > MAX_POOLED_INPUTS:
            raise RequestError.for_field("input", f"can list at most {MAX_POOLED_INPUTS} inputs.")
        if not self._trusts_ids and any(each and not isinstance(each, str) for each in prompts):
            raise RequestError.for_field("input", _FOREIGN_IDS)
        check_size(prompts, "input")
        return self.processor.embedding_inputs(prompts, params, field="input")

    async def reply(self) -> EmbeddingList:
        data: list[Embedding] = [
            {"object": "embedding", "index": index, "embedding": self._encode(pooled)}
            async for index, pooled in self.results()
        ]
        data.sort(key=lambda embedding: embedding["index"])
        return {"object": "list", "data": data, **self.envelope()}

    def _encode(self, pooled: bytes) -> list[float] | str:
        vector = self.processor.pooling.vector(pooled, self.body.dimensions)
        if self.body.encoding_format == "base64":
            return base64.b64encode(vector.astype("<f4").tobytes()).decode()
        (floats := EncodedList()).extend(vector.tolist())
        return cast(list[float], floats)
