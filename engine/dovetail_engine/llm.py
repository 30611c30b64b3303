"""Batch generation in this process, shaped like vLLM's `LLM`."""

import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from dovetail_engine.errors import RequestError
from dovetail_engine.loading import load_engine
from dovetail_engine.model.checkpoint import Checkpoint
from dovetail_engine.options import EngineOptions
from dovetail_engine.request import Output, SamplingParams, fan_out
from dovetail_engine.results import CompletionOutput, RequestOutput, fold_output
from dovetail_engine.text.chat import ChatTemplate

Prompt = str | Sequence[int] | Mapping[str, Any]
Params = SamplingParams | Sequence[SamplingParams] | None


class LLM:
    """A model, by hub id or folder. Keywords are the server's model and engine settings."""

    def __init__(self, model: str | Path, **settings: Any) -> None:
        options = EngineOptions(**settings)
        checkpoint = Checkpoint(str(model), options.revision)
        self._tokenizer = checkpoint.tokenizer
        self._template = ChatTemplate(checkpoint.tokenizer, options.chat_template)
        self._engine = load_engine(checkpoint, options)
        self._lock = threading.Lock()

    def generate(
        self, prompts: Prompt | Sequence[Prompt], sampling_params: Params = None
    ) -> list[RequestOutput]:
        """Continue each prompt: a text, token ids, or a dict with `prompt_token_ids`."""
        single = isinstance(prompts, str | Mapping) or (prompts and isinstance(prompts[0], int))
        batch: Any = [prompts] if single else prompts
        return self._run([self._tokenise(p) for p in batch], sampling_params, continues_text=True)

    def chat(
        self,
        messages: Sequence[Mapping[str, Any]] | Sequence[Sequence[Mapping[str, Any]]],
        sampling_params: Params = None,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Answer one conversation, or each of several."""
        batch: Any = messages if messages and isinstance(messages[0], list | tuple) else [messages]
        variables, limit = chat_template_kwargs or {}, self._engine.capacity.max_model_len
        prompts = [(None, self._template.encode(chat, variables, limit)) for chat in batch]
        return self._run(prompts, sampling_params, continues_text=False)

    def _tokenise(self, prompt: Prompt) -> tuple[str | None, list[int]]:
        if isinstance(prompt, Mapping):
            return self._tokenise(prompt.get("prompt_token_ids") or prompt.get("prompt") or "")
        if isinstance(prompt, str):
            return prompt, self._tokenizer.encode(prompt, self._engine.capacity.max_model_len)
        return None, [int(token) for token in prompt]

    def _run(
        self, prompts: Sequence[tuple[str | None, list[int]]], params: Params, continues_text: bool
    ) -> list[RequestOutput]:
        if not isinstance(params, Sequence):
            params = [params or SamplingParams()] * len(prompts)
        if len(params) != len(prompts):
            raise RequestError(
                f"There are {len(prompts)} prompts but {len(params)} SamplingParams."
            )
        results: dict[str, RequestOutput] = {}
        prepared: list[tuple[Any, list[Output]]] = []
        for number, ((text, ids), settings) in enumerate(zip(prompts, params, strict=True)):
            requests = fan_out(str(number), [ids], settings, continues_text)
            choices = [CompletionOutput(request.index) for request in requests]
            results[str(number)] = RequestOutput(text, ids, requests[0].seed, choices)
            prepared += map(self._engine.prepare, requests)

        def fold(outputs: list[Output]) -> None:
            for output in outputs:
                fold_output(results[output.request_id], output)

        with self._lock:
            try:
                self._engine.add(sequence for sequence, _ in prepared)
                fold([output for _, outputs in prepared for output in outputs])
                while self._engine.load:
                    fold(self._engine.step())
            except BaseException:
                for request_id in results:
                    self._engine.abort(request_id)
                raise
        return list(results.values())
