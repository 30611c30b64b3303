"""How many of a server's seeded answers stay the same alone, in a batch and from a warm cache."""

import asyncio
import random
import secrets
import sys
from dataclasses import dataclass
from typing import Any

import aiohttp

from dovetail_serve.cli.benchmarking.load import (
    Workload,
    api_base,
    check_response,
    first_model,
    new_session,
)

_SENTENCES = [
    "The harbour was quiet when the first boat came in.",
    "Nobody had repaired the clock above the station for years.",
    "A letter lay on the kitchen table, still unopened.",
    "The children had counted forty steps down to the river.",
    "By noon the wind had turned, and it smelled of rain.",
    "An old engineer explained why the bridge had been built twice.",
    "Her notebook listed every bird that crossed the valley.",
    "They argued about the map until the lamp went out.",
]
_TOKENS_IN_A_SENTENCE = 12


@dataclass(frozen=True)
class InvarianceRow:
    """Each count is of the answers that equal the first one to the same request, made alone."""

    url: str
    answers: int
    alone: int
    in_a_batch: int
    from_a_warm_cache: int
    cached_tokens: int
    """What the server reported for the warm requests, which shows that its cache was used."""


class _InvarianceClient:
    def __init__(self, session: aiohttp.ClientSession, url: str, workload: Workload) -> None:
        self._session = session
        self._url = url
        self._workload = workload
        self._model = ""
        self._cached = 0

    async def run(self) -> InvarianceRow:
        named = self._workload.models
        self._model = named[0] if named else await first_model(self._session, self._url)
        seeds = range(1, 1 + (self._workload.requests or 16))
        first = [await self._answer(seed) for seed in seeds]
        rounds = [
            [await self._answer(seed) for seed in seeds],
            await asyncio.gather(*map(self._answer, seeds)),
            [await self._warm_answer(seed) for seed in seeds],
        ]
        alone, batched, warm = (sum(map(str.__eq__, first, texts)) for texts in rounds)
        return InvarianceRow(self._url, len(seeds), alone, batched, warm, self._cached)

    async def _answer(self, seed: int) -> str:
        """Each server has its own field for a request that is to use no cache."""
        reply = await self._post(seed, cache_salt=secrets.token_hex(8), cache_prompt=False)
        return reply["choices"][0]["text"]

    async def _warm_answer(self, seed: int) -> str:
        """Another seed warms the prompt, so that no server can replay a whole answer."""
        shared = {"cache_salt": secrets.token_hex(8), "cache_prompt": True}
        await self._post(seed, **shared, max_tokens=1, seed=0)
        reply = await self._post(seed, **shared)
        details = (reply.get("usage") or {}).get("prompt_tokens_details") or {}
        self._cached += details.get("cached_tokens") or 0
        return reply["choices"][0]["text"]

    async def _post(self, number: int, **fields: Any) -> Any:
        count = max(self._workload.input_tokens // _TOKENS_IN_A_SENTENCE, 1)
        prompt = " ".join([f"Story {number}.", *random.Random(number).choices(_SENTENCES, k=count)])
        request_fields = {"prompt": prompt, "seed": number, "stream": False}
        body = self._workload.body(self._model) | request_fields | fields
        del body["stream_options"]
        async with self._session.post(f"{api_base(self._url)}/completions", json=body) as response:
            await check_response(response)
            return await response.json()


async def measure_invariance(urls: list[str], workload: Workload) -> list[InvarianceRow]:
    rows = []
    async with new_session(workload) as session:
        for url in urls:
            print(f"Asking {url} for each answer four times.", file=sys.stderr)
            rows.append(await _InvarianceClient(session, url, workload).run())
    return rows
