"""`AsyncLLM`, whose calls share one batch and never hold up the event loop."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncGenerator, AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self, Unpack

from dovetail_engine.from_vllm.keywords import options_from_keywords
from dovetail_engine.llm.arguments import Lora, Messages, Params, Prompts, Texts, chat_prompts
from dovetail_engine.llm.frontend import Frontend
from dovetail_engine.llm.job import Job, Result
from dovetail_engine.llm.pooling import EmbedKeywords, ScoreKeywords
from dovetail_engine.loader.updates import NamedTensors
from dovetail_engine.protocol.outputs import EngineOutput
from dovetail_engine.protocol.results import Delta, PoolingRequestOutput, RequestOutput


class AsyncLLM:
    """`LLM` for asyncio. Cancelling a call, or closing its iterator, aborts its prompts."""

    def __init__(self, model: str | Path, *, seed: int | None = None, **settings: Any) -> None:
        self._frontend = Frontend(str(model), options_from_keywords(settings, str(model)), seed)
        self._thread = ThreadPoolExecutor(1, "engine")
        self._readers: dict[Job[Any], asyncio.Event] = {}
        self._stepping: asyncio.Task[None] | None = None
        self._started = 0

    @property
    def system_fingerprint(self) -> str:
        return self._frontend.fingerprint()

    async def generate(
        self, prompts: Prompts, sampling_params: Params = None, *, lora: Lora = None
    ) -> list[RequestOutput]:
        job = await asyncio.to_thread(self._frontend.generation, prompts, sampling_params, lora)
        return await self._results(job)

    async def chat(
        self, messages: Messages, sampling_params: Params = None, *, lora: Lora = None, **chat: Any
    ) -> list[RequestOutput]:
        """The other keywords are those of `LLM.chat`."""
        return await self.generate(chat_prompts(messages, **chat), sampling_params, lora=lora)

    async def as_completed(
        self, prompts: Prompts, sampling_params: Params = None, *, lora: Lora = None
    ) -> AsyncIterator[RequestOutput]:
        job = await asyncio.to_thread(self._frontend.generation, prompts, sampling_params, lora)
        async with contextlib.aclosing(self._run(job)) as outputs:
            async for index, _, done in outputs:
                if done:
                    yield job.results[index]

    async def stream(
        self, prompts: Prompts, sampling_params: Params = None, *, lora: Lora = None
    ) -> AsyncIterator[Delta]:
        job = await asyncio.to_thread(self._frontend.generation, prompts, sampling_params, lora)
        async with contextlib.aclosing(self._run(job)) as outputs:
            async for index, output, _ in outputs:
                yield Delta.of(index, output)

    async def embed(
        self, prompts: Prompts, *, lora: str | None = None, **keywords: Unpack[EmbedKeywords]
    ) -> list[PoolingRequestOutput]:
        job = await asyncio.to_thread(self._frontend.embedding, prompts, keywords, lora)
        return await self._results(job)

    async def score(
        self,
        queries: Texts,
        documents: Texts,
        *,
        lora: str | None = None,
        **keywords: Unpack[ScoreKeywords],
    ) -> list[PoolingRequestOutput]:
        job = await asyncio.to_thread(self._frontend.scoring, queries, documents, keywords, lora)
        return await self._results(job)

    async def update_weights(self, weights: str | Path | NamedTensors) -> None:
        """As `LLM.update_weights`."""
        try:
            await asyncio.to_thread(self._frontend.update_weights, weights)
        finally:
            self._wake()

    async def close(self) -> None:
        """Free the model's memory, threads and processes. Calls in progress raise."""
        await asyncio.to_thread(self._frontend.close)
        self._wake()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _results(self, job: Job[Result]) -> list[Result]:
        async with contextlib.aclosing(self._run(job)) as outputs:
            async for _ in outputs:
                pass
        return job.results

    async def _run(self, job: Job[Any]) -> AsyncGenerator[tuple[int, EngineOutput, bool], None]:
        loop = asyncio.get_running_loop()
        woken = asyncio.Event()
        self._readers[job] = woken
        try:
            await loop.run_in_executor(self._thread, functools.partial(self._frontend.start, job))
            self._started += 1
            if self._stepping is None or self._stepping.done():
                self._stepping = asyncio.create_task(self._step_until_idle())
            while job.places:
                woken.clear()
                for each in job.read():
                    yield each
                if job.places:
                    await woken.wait()
        finally:
            del self._readers[job]
            self._thread.submit(self._frontend.end, job)

    async def _step_until_idle(self) -> None:
        loop = asyncio.get_running_loop()
        busy = True
        seen = self._started
        while busy or seen != self._started:
            busy = False
            seen = self._started
            with contextlib.suppress(Exception):  # The step has given it to each job.
                busy = await loop.run_in_executor(self._thread, self._frontend.step)
            self._wake()

    def _wake(self) -> None:
        for job, woken in self._readers.items():
            if job.inbox or job.failure:
                woken.set()
