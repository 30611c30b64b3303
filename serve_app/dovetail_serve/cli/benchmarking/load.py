"""Sending the load: a fixed number of streams at once, each with a prompt of its own."""

import asyncio
import contextlib
import itertools
import json
import random
import sys
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass, replace
from typing import Any

import aiohttp

_PROMPT_IDS = range(1000, 30000)  # Ordinary tokens in any vocabulary of 32,000 or more.


class BenchError(Exception):
    """The load could not be sent, or a server did not do the work that was asked."""


@dataclass(frozen=True)
class Workload:
    input_tokens: int
    output_tokens: int
    top_k: int
    requests: int | None = None
    api_key: str | None = None
    models: tuple[str, ...] = ()
    """Requests take turns among these. With none, the server's first is used."""

    def body(self, model: str) -> dict[str, Any]:
        return {
            "model": model,
            "prompt": random.choices(_PROMPT_IDS, k=self.input_tokens),
            "max_tokens": self.output_tokens,
            "temperature": 0.8,
            "top_k": self.top_k,
            "top_p": 0.95,
            "min_p": 0,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }


@dataclass(frozen=True)
class RequestTiming:
    """The latencies of one request, in seconds."""

    first_token: float
    per_token: float


@dataclass(frozen=True)
class LoadRun:
    url: str
    concurrency: int
    tokens_per_second: float
    timings: list[RequestTiming]


def api_base(url: str) -> str:
    return url.rstrip("/").removesuffix("/v1") + "/v1"


async def check_response(response: aiohttp.ClientResponse) -> None:
    if not response.ok:
        raise BenchError(f"{response.url} answered {response.status}: {await response.text()}")


async def first_model(session: aiohttp.ClientSession, url: str) -> str:
    """The first that a server lists among the models that generate text."""
    async with session.get(f"{api_base(url)}/models") as response:
        await check_response(response)
        cards = (await response.json())["data"]
    return next((c for c in cards if c.get("task", "generate") == "generate"), cards[0])["id"]


@contextlib.asynccontextmanager
async def new_session(workload: Workload) -> AsyncIterator[aiohttp.ClientSession]:
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, force_close=True),
        timeout=aiohttp.ClientTimeout(sock_connect=10, sock_read=600),
        headers={"Authorization": f"Bearer {workload.api_key}"} if workload.api_key else None,
    ) as session:
        try:
            yield session
        except (aiohttp.ClientError, TimeoutError) as error:
            raise BenchError(f"A request failed: {type(error).__name__}: {error}") from None


class _LoadClient:
    def __init__(self, session: aiohttp.ClientSession, url: str, workload: Workload) -> None:
        self._session = session
        self._url = url
        self._workload = workload
        self._base = api_base(url)
        self._models = itertools.cycle(workload.models)

    async def warm_up(self) -> None:
        if not self._workload.models:
            self._models = itertools.cycle([await first_model(self._session, self._url)])
        full = self._workload
        tokens = min(full.input_tokens, 16), min(full.output_tokens, 10)
        await self._request(replace(full, input_tokens=tokens[0], output_tokens=tokens[1]))

    async def run(self, concurrency: int) -> LoadRun:
        turns = iter(range(self._workload.requests or max(4, 2 * concurrency)))

        async def client() -> list[RequestTiming]:
            return [await self._request(self._workload) for _ in turns]

        started = time.perf_counter()
        clients = await asyncio.gather(*(client() for _ in range(concurrency)))
        timings = [timing for client_timings in clients for timing in client_timings]
        rate = len(timings) * self._workload.output_tokens / (time.perf_counter() - started)
        return LoadRun(self._url, concurrency, rate, timings)

    async def _request(self, workload: Workload) -> RequestTiming:
        body = workload.body(next(self._models))
        wanted = workload.output_tokens
        arrivals = []
        tokens = None
        started = time.perf_counter()
        async with self._session.post(f"{self._base}/completions", json=body) as response:
            await check_response(response)
            async for line in response.content:
                if line.startswith(b"data:") and b"{" in line:
                    chunk = json.loads(line[5:])
                    if "error" in chunk:
                        raise BenchError(f"{self._url} failed in mid-stream: {chunk['error']}")
                    if chunk.get("choices"):
                        arrivals.append(time.perf_counter())
                    tokens = (chunk.get("usage") or {}).get("completion_tokens", tokens)
        if tokens != wanted or not arrivals:
            raise BenchError(
                f"{self._url} reported {tokens} tokens, not {wanted}. It must honour ignore_eos "
                "and include_usage, and have room for the prompt and the answer."
            )
        return RequestTiming(arrivals[0] - started, (arrivals[-1] - arrivals[0]) / (tokens - 1))


async def measure(
    urls: list[str], levels: list[int], runs: int, workload: Workload
) -> list[LoadRun]:
    """Servers take turns within each level, so that a machine's drift falls on all alike."""
    results = []
    async with new_session(workload) as session:
        servers = [_LoadClient(session, url, workload) for url in urls]
        for server in servers:
            await server.warm_up()
        for level in levels:
            for server in servers * runs:
                results.append(run := await server.run(level))
                print(f"{run.url} × {level}: {run.tokens_per_second:.1f} tok/s", file=sys.stderr)
    return results
