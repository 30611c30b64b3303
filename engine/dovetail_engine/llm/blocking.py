"""`LLM`, whose calls step the engine on the caller's own thread."""

from collections.abc import Iterator, Mapping, Sequence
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


class LLM:
    """A model, by hub id or folder. Keywords are the server's model and engine settings."""

    def __init__(self, model: str | Path, *, seed: int | None = None, **settings: Any) -> None:
        self._frontend = Frontend(str(model), options_from_keywords(settings, str(model)), seed)

    @property
    def system_fingerprint(self) -> str:
        return self._frontend.fingerprint()

    def generate(
        self,
        prompts: Prompts,
        sampling_params: Params = None,
        *,
        lora: Lora = None,
        use_tqdm: bool = True,
    ) -> list[RequestOutput]:
        """Continue each prompt: a text, token ids, or a dict with ids or with `messages`."""
        return self._results(self._frontend.generation(prompts, sampling_params, lora), use_tqdm)

    def chat(
        self,
        messages: Messages,
        sampling_params: Params = None,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        parallel_tool_calls: bool = True,
        continue_final_message: bool = False,
        lora: Lora = None,
        use_tqdm: bool = True,
    ) -> list[RequestOutput]:
        """Answer one conversation, or each of several."""
        prompts = chat_prompts(
            messages,
            chat_template_kwargs=chat_template_kwargs,
            tools=tools,
            tool_choice=tool_choice,
            parallel_tool_calls=parallel_tool_calls,
            continue_final_message=continue_final_message,
        )
        return self.generate(prompts, sampling_params, lora=lora, use_tqdm=use_tqdm)

    def as_completed(
        self, prompts: Prompts, sampling_params: Params = None, *, lora: Lora = None
    ) -> Iterator[RequestOutput]:
        """Give each prompt's result as soon as it is whole. Its `index` says which it is."""
        job = self._frontend.generation(prompts, sampling_params, lora)
        return (job.results[index] for index, _, done in self._run(job) if done)

    def stream(
        self, prompts: Prompts, sampling_params: Params = None, *, lora: Lora = None
    ) -> Iterator[Delta]:
        """Give what each token adds to its choice."""
        job = self._frontend.generation(prompts, sampling_params, lora)
        return (Delta.of(index, output) for index, output, _ in self._run(job))

    def embed(
        self,
        prompts: Prompts,
        *,
        lora: str | None = None,
        use_tqdm: bool = True,
        **keywords: Unpack[EmbedKeywords],
    ) -> list[PoolingRequestOutput]:
        """Give each text's vector, as `outputs.embedding`."""
        return self._results(self._frontend.embedding(prompts, keywords, lora), use_tqdm)

    def score(
        self,
        queries: Texts,
        documents: Texts,
        *,
        lora: str | None = None,
        use_tqdm: bool = True,
        **keywords: Unpack[ScoreKeywords],
    ) -> list[PoolingRequestOutput]:
        """Give each document's `outputs.score`, against one query or against its own."""
        return self._results(self._frontend.scoring(queries, documents, keywords, lora), use_tqdm)

    def update_weights(self, weights: str | Path | NamedTensors) -> None:
        """Take new weights, from a checkpoint's folder or as tensors by their names.

        Calls in progress finish first, on the old weights. Weights that do not fit the model raise
        a `ModelError`, and change nothing.
        """
        self._frontend.update_weights(weights)

    def close(self) -> None:
        """Free the model's memory, threads and processes."""
        self._frontend.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _results(self, job: Job[Result], progress: bool) -> list[Result]:
        if progress:
            job.show_progress()
        for _ in self._run(job):
            pass
        return job.results

    def _run(self, job: Job[Any]) -> Iterator[tuple[int, EngineOutput, bool]]:
        """No lock is held between outputs, so a caller may make other calls while it reads."""
        try:
            self._frontend.start(job)
            yield from job.read()
            while job.places:
                self._frontend.step()
                yield from job.read()
        finally:
            self._frontend.end(job)
