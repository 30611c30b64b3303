"""The route that generates from token ids."""

from dovetail_serve.ingress.http.routing import Endpoint, Routes
from dovetail_serve.ingress.http.sse import Framing
from dovetail_serve.ingress.inference.generation import TokenGeneration

routes = Routes()
routes.engine(
    Endpoint(
        "/inference/v1/generate",
        "generateTokens",
        "Continue token ids, and give token ids",
        example={"token_ids": [100, 101], "sampling_params": {"max_tokens": 8, "logprobs": 0}},
    ),
    TokenGeneration,
    Framing(last_data="[DONE]"),
)
