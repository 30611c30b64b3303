"""The routes that a batch can use, as read from a server's OpenAPI description."""

import functools
from dataclasses import dataclass
from typing import Any

from dovetail_engine.protocol.request import consecutive_seeds
from dovetail_serve.cli.batching.lines import Json
from dovetail_serve.cli.batching.requests import NO_SEED, BatchRequest


@dataclass(frozen=True)
class BatchRoute:
    """A route that generates, embeds or scores."""

    takes_seed: bool
    takes_seed_list: bool
    """Whether it takes a seed for each prompt of a list."""
    has_token_ids: bool
    """Whether it can give the ids of an answer's tokens, and take them as a draft."""
    nests_seed: bool = False
    """Whether the seed goes in the body's `sampling_params`."""

    def seed(self, request: BatchRequest) -> Any:
        """Give the seed to send. Unseeded prompts of a list each get their own."""
        if not self.takes_seed:
            return None
        if self.nests_seed:
            params = request.body.get("sampling_params")
            own = params.get("seed") if isinstance(params, dict) else None
            return request.seed if own in NO_SEED else own
        count = _prompt_count(request.body.get("prompt")) if self.takes_seed_list else 1
        if request.is_seeded or count == 1:
            return request.seed
        return consecutive_seeds(request.seed, count)

    def body(self, request: BatchRequest, seed: Any) -> Json:
        if not self.takes_seed:
            return request.body
        if self.nests_seed:
            params = request.body.get("sampling_params") or {}
            # The route refuses anything but an object, and names the field.
            seeded = params | {"seed": seed} if isinstance(params, dict) else params
            return request.body | {"stream": False, "sampling_params": seeded}
        body = request.body | {"stream": False, "seed": seed}
        return body | {"return_token_ids": True} if self.has_token_ids else body


def _prompt_count(prompt: object) -> int:
    """A list of token ids is one prompt."""
    if isinstance(prompt, list) and prompt and not isinstance(prompt[0], int):
        return len(prompt)
    return 1


def described_routes(description: Json) -> dict[str, BatchRoute]:
    """Give the routes whose replies have a fingerprint, by their paths."""

    def fields(message: Json) -> Json:
        name = message["content"]["application/json"]["schema"]["$ref"].rpartition("/")[2]
        return description["components"]["schemas"][name]["properties"]

    routes = {}
    for path, methods in description["paths"].items():
        post = methods.get("post")
        if post and "system_fingerprint" in fields(post["responses"]["200"]):
            body = fields(post["requestBody"])
            seed_forms = body.get("seed", {}).get("anyOf", ())
            routes[path] = BatchRoute(
                takes_seed="seed" in body or "sampling_params" in body,
                takes_seed_list=any(form.get("type") == "array" for form in seed_forms),
                has_token_ids="expected_token_ids" in body,
                nests_seed="sampling_params" in body,
            )
    return routes


@functools.cache
def own_routes() -> dict[str, BatchRoute]:
    """Give those of this installation. Importing them takes seconds, since they need torch."""
    from dovetail_serve.ingress.http.openapi import describe
    from dovetail_serve.ingress.routes import OPERATIONS, error_format

    return described_routes(describe(OPERATIONS, error_format, version="", keyed=False))
