"""Checks one recorded answer by asking for it again, with its own tokens as the draft."""

import contextlib
from dataclasses import dataclass

from dovetail_serve.cli.batching.clients import BatchClient
from dovetail_serve.cli.batching.comparing import field_difference, token_difference
from dovetail_serve.cli.batching.fingerprints import Fingerprints
from dovetail_serve.cli.batching.lines import Json
from dovetail_serve.cli.batching.requests import BatchRequest
from dovetail_serve.cli.batching.result_images import with_notes_for_images
from dovetail_serve.cli.batching.results import answered
from dovetail_serve.ingress.errors import ApiError


@dataclass(frozen=True)
class AnswerChecker:
    client: BatchClient
    fingerprints: Fingerprints
    """By served name."""

    async def difference(self, request: BatchRequest, result: Json) -> str | None:
        """Say what is wrong with a result, if anything is."""
        recorded = result["response"]["body"]
        route = self.client.route(request)
        seed = result["seed"]
        expected = route.seed(request)
        # A file that version 0.1.0 wrote has one seed for all the prompts of a list.
        if seed != expected and not (route.takes_seed and seed == request.seed):
            return f"its seed is recorded as {seed!r:.100}, but should be {expected!r:.100}"
        body = route.body(request, seed)
        if route.has_token_ids and body.get("expected_token_ids") is None:
            body["expected_token_ids"] = [choice["token_ids"] for choice in recorded["choices"]]
        body, true = await self._ask_again(request.path, body, result["system_fingerprint"])
        if route.has_token_ids:
            if cause := await token_difference(self.client, request.path, body, recorded, true):
                return cause + _fingerprint_note(result, true)
            _forget_unrecorded_seeds(seed, recorded, true)
        if request.model is None and self._is_alias(recorded["model"], true):
            true["model"] = recorded["model"]
        cause = field_difference(result, answered(request, seed, true))
        if cause and cause.startswith("its model "):
            return f"{cause}. If that is this model's name, give it as --served-model-name"
        return cause

    async def _ask_again(self, path: str, body: Json, fingerprint: str) -> tuple[Json, Json]:
        """Give the body that was sent, and its reply.

        If a tool's result has images but the answer has the fingerprint of text, it was made with
        no tower loaded, and so from a note in the place of each.
        """
        if noted := with_notes_for_images(body):
            for candidate in (body, noted):
                with contextlib.suppress(ApiError):
                    reply = await self.client.call(path, candidate)
                    if reply["system_fingerprint"] == fingerprint:
                        return candidate, reply
        return body, await self.client.call(path, body)

    def _is_alias(self, name: str, reply: Json) -> bool:
        return reply["system_fingerprint"] in self.fingerprints.get(name, ())


def _fingerprint_note(result: Json, true: Json) -> str:
    recorded = result["system_fingerprint"]
    if recorded == true["system_fingerprint"]:
        return ""
    return f" (it was made by {recorded!r:.100}, and this is {true['system_fingerprint']!r})"


def _forget_unrecorded_seeds(seed: object, recorded: Json, true: Json) -> None:
    """In a file that version 0.1.0 wrote, no choice reports the seed that all of them share."""
    if not isinstance(seed, list) and not any("seed" in each for each in recorded["choices"]):
        for choice in true["choices"]:
            choice.pop("seed", None)
