"""Batch generation in this process, shaped like vLLM's `LLM`."""

import threading
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from dovetail_engine.builder import load_engine
from dovetail_engine.loader.checkpoint import Checkpoint
from dovetail_engine.protocol.constraints import Turn
from dovetail_engine.protocol.errors import GRAMMAR_BUSY, RequestError
from dovetail_engine.protocol.options import EngineOptions
from dovetail_engine.protocol.outputs import EngineOutput
from dovetail_engine.protocol.params import SamplingParams
from dovetail_engine.protocol.request import Request, fan_out
from dovetail_engine.protocol.results import CompletionOutput, RequestOutput, fold_output
from dovetail_engine.text.chat import Chat, ChatTemplate

Prompt = str | Sequence[int] | Mapping[str, Any]
Params = SamplingParams | Sequence[SamplingParams] | None


class _Prompt(NamedTuple):
    text: str | None
    ids: list[int]
    params: SamplingParams
    turn: Turn | None


def _each(params: Params, prompts: int) -> Sequence[SamplingParams]:
    if not isinstance(params, Sequence):
        return [params or SamplingParams()] * prompts
    if len(params) != prompts:
        raise RequestError(f"There are {prompts} prompts but {len(params)} SamplingParams.")
    return params


class LLM:
    """A model, by hub id or folder. Keywords are the server's model and engine settings."""

    def __init__(self, model: str | Path, **settings: Any) -> None:
        options = EngineOptions(**settings)
        checkpoint = Checkpoint(str(model), options.revision, options.chat_template)
        self._tokenizer = checkpoint.tokenizer
        self._template = ChatTemplate(
            checkpoint.tokenizer, options.chat_template, options.chat_template_date
        )
        self._engine = load_engine(checkpoint, options)
        self._lock = threading.Lock()

    def generate(
        self, prompts: Prompt | Sequence[Prompt], sampling_params: Params = None
    ) -> list[RequestOutput]:
        """Continue each prompt: a text, token ids, or a dict with `prompt_token_ids`."""
        single = isinstance(prompts, str | Mapping) or (prompts and isinstance(prompts[0], int))
        batch: Any = [prompts] if single else prompts
        pairs = zip(map(self._tokenise, batch), _each(sampling_params, len(batch)), strict=True)
        return self._run([_Prompt(text, ids, params, None) for (text, ids), params in pairs])

    def chat(
        self,
        messages: Sequence[Mapping[str, Any]] | Sequence[Sequence[Mapping[str, Any]]],
        sampling_params: Params = None,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        parallel_tool_calls: bool = True,
    ) -> list[RequestOutput]:
        """Answer one conversation, or each of several."""
        batch: Any = messages if messages and isinstance(messages[0], list | tuple) else [messages]
        rendered = []
        for conversation, params in zip(batch, _each(sampling_params, len(batch)), strict=True):
            variables = chat_template_kwargs or {}
            chat = Chat(conversation, variables, tools or (), tool_choice, parallel_tool_calls)
            ids, turn = self._template.prompt(chat, params, self._engine.capacity.max_model_len)
            rendered.append(_Prompt(None, ids, params, turn))
        return self._run(rendered)

    def _tokenise(self, prompt: Prompt) -> tuple[str | None, list[int]]:
        if isinstance(prompt, Mapping):
            return self._tokenise(prompt.get("prompt_token_ids") or prompt.get("prompt") or "")
        if isinstance(prompt, str):
            return prompt, self._tokenizer.encode(prompt, self._engine.capacity.max_model_len)
        return None, [int(token) for token in prompt]

    def _prepare(self, requests: list[Request]) -> list[tuple[Any, list[EngineOutput]]]:
        """Where a server would say that it is busy compiling grammars, this waits."""
        while True:
            try:
                return self._engine.prepare_all(requests)
            except RequestError as error:
                if error.code != GRAMMAR_BUSY:
                    raise

    def _run(self, rendered: Sequence[_Prompt]) -> list[RequestOutput]:
        results: dict[str, RequestOutput] = {}
        prepared: list[tuple[Any, list[EngineOutput]]] = []
        for text, ids, params, turn in rendered:
            requests = fan_out(uuid.uuid4().hex, [ids], params, turn)
            choices = [CompletionOutput(request.index) for request in requests]
            results[requests[0].id] = RequestOutput(text, ids, requests[0].seed, choices)
            prepared += self._prepare(requests)

        def fold(outputs: list[EngineOutput]) -> None:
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
