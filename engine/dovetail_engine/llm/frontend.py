"""What `LLM` and `AsyncLLM` share: it turns their arguments into jobs, and steps the engine."""

import functools
import gc
import random
import threading
import uuid
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from dovetail_engine.builder import load_engine
from dovetail_engine.core.engine import Engine
from dovetail_engine.fingerprint import engine_parts
from dovetail_engine.llm.arguments import Prompt, Prompts, Texts, each, listed, naming, text_or_ids
from dovetail_engine.llm.job import Job, Prepared
from dovetail_engine.llm.pooling import PoolingJobs
from dovetail_engine.loader.checkpoint import Checkpoint
from dovetail_engine.loader.lora.catalog import AdapterCatalog
from dovetail_engine.loader.lora.retry import retry_while_changing
from dovetail_engine.prompting import Prompting, PromptingCatalog
from dovetail_engine.protocol.constraints import Turn
from dovetail_engine.protocol.errors import GRAMMAR_BUSY, RequestError
from dovetail_engine.protocol.fingerprint import system_fingerprint
from dovetail_engine.protocol.options import EngineOptions
from dovetail_engine.protocol.params import SamplingParams
from dovetail_engine.protocol.pooling import PoolingParams, Task, check_dimensions, check_task
from dovetail_engine.protocol.request import SEED_BITS, Request, fan_out
from dovetail_engine.protocol.results import (
    CompletionOutput,
    PoolingRequestOutput,
    RequestOutput,
    fold_output,
)
from dovetail_engine.text.chat import Chat, ChatTemplate
from dovetail_engine.text.pooled.window import Window

Messages = Sequence[Mapping[str, Any]] | Sequence[Sequence[Mapping[str, Any]]]
Params = SamplingParams | Sequence[SamplingParams] | None
Lora = str | Sequence[str | None] | None

_METHODS: dict[Task, str] = {"generate": "generate or chat", "embed": "embed", "score": "score"}
_CHAT_KEYS = {
    "messages": "messages",
    "chat_template_kwargs": "variables",
    **{name: name for name in Chat._fields[2:]},
}


def chat_prompts(messages: Messages, **options: Any) -> list[Prompt]:
    """A prompt for one conversation, or for each of several."""
    batch = messages if messages and isinstance(messages[0], list | tuple) else [messages]
    return [{"messages": conversation, **options} for conversation in batch]


class Frontend:
    """Any thread may call any method. All of a job's inputs are checked before it can start."""

    def __init__(self, model: str, options: EngineOptions, seed: int | None = None) -> None:
        """`seed` decides the seeds that are given, in turn, to the prompts that have none."""
        self._seeds = random.SystemRandom() if seed is None else random.Random(seed)
        checkpoint = Checkpoint(model, options.revision, options.chat_template)
        self._name = model
        self._tokenizer = checkpoint.tokenizer
        self._pooling = checkpoint.pooling
        self._width = checkpoint.config.hidden_size
        self._truncates = options.truncate_embeddings
        self._adapters = AdapterCatalog(options)
        self._prompting = PromptingCatalog(checkpoint, options, self._adapters)
        self.template = self._prompting.base.template
        self._engine: Engine | None = load_engine(checkpoint, options)
        self._parts = engine_parts(checkpoint, options, self.engine.capacity.max_model_len)
        self._jobs: dict[str, Job[Any]] = {}  # By the id of each request that has been started.
        self._ended = deque[Job[Any]]()
        self._lock = threading.Lock()

    @property
    def engine(self) -> Engine:
        if self._engine is None:
            raise RuntimeError("This model has been closed.")
        return self._engine

    def fingerprint(self, prompting: Prompting | None = None) -> str:
        own = (prompting or self._prompting.base).fingerprint_parts()
        return system_fingerprint(self._parts | own)

    def generation(self, prompts: Prompts, params: Params, lora: Lora) -> Job[RequestOutput]:
        check_task(self._name, self._pooling, "generate", _METHODS)
        batch = listed(prompts)
        each_params = each(params, len(batch), "SamplingParams")
        names = each(lora, len(batch), "adapters")
        return self._generation([*zip(batch, each_params, names, strict=True)])

    def embedding(
        self, prompts: Prompts, params: PoolingParams, lora: str | None
    ) -> Job[PoolingRequestOutput]:
        check_task(self._name, self._pooling, "embed", _METHODS)
        check_dimensions(params.dimensions, self._width)
        return self._pooling_job(PoolingJobs.embedding, [listed(prompts)], params, lora)

    def scoring(
        self, queries: Texts, documents: Texts, params: PoolingParams, lora: str | None
    ) -> Job[PoolingRequestOutput]:
        check_task(self._name, self._pooling, "score", _METHODS)
        inputs = [listed(queries), listed(documents)]
        return self._pooling_job(PoolingJobs.scoring, inputs, params, lora)

    def start(self, job: Job[Any]) -> None:
        with self._lock:
            self.engine.add(sequence for sequence, _ in job.prepared)
            self._jobs |= dict.fromkeys(job.places, job)
            job.prepared = []

    def step(self) -> bool:
        """Give each job what one step has for it. Returns whether any work is left."""
        with self._lock:
            self._abort_ended()
            try:
                for output in self.engine.step():
                    if job := self._jobs.get(output.request_id):
                        job.inbox.append(output)
            except BaseException as error:  # The sequences in that step are lost.
                self._fail_all(error)
                raise
            return bool(self.engine.load)

    def end(self, job: Job[Any]) -> None:
        """Abort whatever is unfinished."""
        job.close()
        self._ended.append(job)
        # The garbage collector can end a dropped iterator's job inside a step, so never wait.
        if self._lock.acquire(blocking=False):
            try:
                self._abort_ended()
            finally:
                self._lock.release()

    def close(self) -> None:
        with self._lock:
            self._fail_all(RuntimeError("The model was closed."))
            self._engine = None
        gc.collect()
        torch.cuda.empty_cache()

    def _abort_ended(self) -> None:
        while self._ended:
            job = self._ended.popleft()
            self._jobs = {name: other for name, other in self._jobs.items() if other is not job}
            for request_id in job.places if self._engine else ():
                self.engine.abort(request_id)

    def _fail_all(self, error: BaseException) -> None:
        for job in self._jobs.values():
            job.failure = error

    @retry_while_changing
    def _generation(self, calls: list[tuple[Any, Any, str | None]]) -> Job[RequestOutput]:
        """Each call is a prompt, its parameters and its adapter's name."""
        job = Job[RequestOutput](fold_output)
        find = functools.cache(self._find)
        for index, (prompt, given, name) in enumerate(calls):
            with naming(index):
                if not isinstance(params := given or SamplingParams(), SamplingParams):
                    raise RequestError(f"{given!r:.60} is not a SamplingParams.", "sampling_params")
                prompting = find(name)
                text, ids, turn = self._tokenise(prompt, params, prompting.template)
                ids = params.truncated(ids, self.engine.capacity.max_model_len)
                seed = self._seeds.getrandbits(SEED_BITS) if params.seed is None else params.seed
                requests = fan_out(uuid.uuid4().hex, [ids], params, turn, [seed])
                choices = [CompletionOutput(request.index) for request in requests]
                result = RequestOutput(text, ids, seed, choices, index=index)
                result.system_fingerprint = self.fingerprint(prompting)
                job.add(result, self._prepare(requests, prompting))
        return job

    @retry_while_changing
    def _pooling_job(
        self,
        make: Callable[..., Job[PoolingRequestOutput]],
        inputs: list[list[Any]],
        params: PoolingParams,
        lora: str | None,
    ) -> Job[PoolingRequestOutput]:
        prompting = self._find(lora)
        assert prompting.pooled_text
        size = prompting.window(self.engine.capacity.max_model_len)
        window = Window(size=size, truncates=self._truncates)
        prepare = functools.partial(self._prepare, prompting=prompting)
        return make(PoolingJobs(prompting.pooled_text, window, prepare), *inputs, params)

    def _find(self, name: str | None) -> Prompting:
        if name is None:
            return self._prompting.base
        if adapter := self._adapters.find(str(name)):
            return self._prompting.of(adapter)
        problem = f"names {name!r:.100}, which is in neither lora_modules nor lora_dir."
        raise RequestError.for_field("lora", problem)

    def _tokenise(
        self, prompt: Any, params: SamplingParams, template: ChatTemplate
    ) -> tuple[str | None, list[int], Turn | None]:
        length = self.engine.capacity.max_model_len
        if isinstance(prompt, Mapping) and "messages" in prompt:
            if unknown := prompt.keys() - _CHAT_KEYS:
                raise RequestError(f"A chat has no key {min(map(str, unknown))}.", "prompt")
            given = {_CHAT_KEYS[key]: value for key, value in prompt.items() if value is not None}
            chat = Chat((), {})._replace(**given)
            return None, *template.prompt(chat, params, length)
        if isinstance(content := text_or_ids(prompt), str):
            return content, self._tokenizer.encode(content, length), None
        return None, content, None

    def _prepare(self, requests: list[Request], prompting: Prompting) -> Prepared:
        """Where a server would say that it is busy compiling grammars, this waits."""
        requests = prompting.apply(requests)
        while True:
            try:
                return self.engine.prepare_all(requests)
            except RequestError as error:
                if error.code != GRAMMAR_BUSY:
                    raise
