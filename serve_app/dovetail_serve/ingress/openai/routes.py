"""The routes of OpenAI's API, with vLLM's tokenizer and score routes, and Cohere's reranking."""

from dovetail_serve.ingress.http.routing import Endpoint, Routes
from dovetail_serve.ingress.http.sse import Framing
from dovetail_serve.ingress.openai import models, tokenizer
from dovetail_serve.ingress.openai.chat.generation import ChatGeneration
from dovetail_serve.ingress.openai.completions import CompletionGeneration
from dovetail_serve.ingress.openai.pooling import EmbeddingCall
from dovetail_serve.ingress.openai.responses.generation import ResponsesGeneration
from dovetail_serve.ingress.openai.scoring import RerankCall, ScoreCall

_QUESTION = "Why is the sky blue?"
_RANKING = {"query": _QUESTION, "documents": ["Air scatters blue light.", "Cats purr."]}
_SCORING = {"queries": _QUESTION, "documents": _RANKING["documents"]}
_UNTIL_DONE = Framing(last_data="[DONE]")

routes = Routes()
routes.engine(
    Endpoint(
        "/v1/chat/completions",
        "createChatCompletion",
        "Answer a chat",
        example={"messages": [{"role": "user", "content": _QUESTION}], "max_tokens": 64},
    ),
    ChatGeneration,
    _UNTIL_DONE,
)
routes.engine(
    Endpoint(
        "/v1/completions",
        "createCompletion",
        "Continue or score a text",
        example={"prompt": "The sky is blue because"},
    ),
    CompletionGeneration,
    _UNTIL_DONE,
)
routes.engine(
    Endpoint(
        "/v1/responses",
        "createResponse",
        "Answer in OpenAI's Responses protocol, storing nothing",
        example={"input": _QUESTION, "max_output_tokens": 64},
    ),
    ResponsesGeneration,
    Framing(named=True),
)
routes.engine(
    Endpoint("/v1/embeddings", "createEmbedding", "Embed texts", example={"input": _QUESTION}),
    EmbeddingCall,
)
for path, name in [("/v1/rerank", "rerank"), ("/v2/rerank", "rerankV2"), ("/rerank", "rerankBare")]:
    routes.engine(Endpoint(path, name, "Rank documents by relevance", _RANKING), RerankCall)
for path, name in [("/v1/score", "score"), ("/score", "scoreBare")]:
    routes.engine(Endpoint(path, name, "Score pairs of texts", _SCORING), ScoreCall)
routes.post(
    Endpoint(
        "/tokenize",
        "tokenize",
        "Turn a text or a chat into token ids",
        example={"prompt": _QUESTION},
    ),
    tokenizer.tokenize,
)
routes.post(
    Endpoint(
        "/detokenize",
        "detokenize",
        "Turn token ids into text, with special tokens spelled out",
        example={"tokens": [100, 101]},
    ),
    tokenizer.detokenize,
)
routes.without_body(
    Endpoint("/tokenizer_info", "getTokenizer", "Describe the tokenizer", takes_model=True),
    tokenizer.info,
    failures=(400, 404, 503),
)
routes.without_body(
    Endpoint("/version", "getVersion", "Give the parts of each fingerprint"), models.version
)
routes.without_body(
    Endpoint("/v1/models", "listModels", "List the served names"), models.list_models
)
routes.without_body(
    Endpoint("/v1/models/{name:path}", "getModel", "Describe a served name"),
    models.get_model,
    failures=(400, 404),
)
