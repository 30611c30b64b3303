"""What `LLM` and `AsyncLLM` share: it turns their arguments into jobs, and steps the engine."""

import functools
import gc
import random
import tempfile
import threading
import uuid
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from dovetail_engine.builder import load_engine
from dovetail_engine.core.engine import Engine
from dovetail_engine.core.intake import Prepared
from dovetail_engine.identity import EngineIdentity
from dovetail_engine.inputs.processor import InputProcessor
from dovetail_engine.llm.arguments import (
    Lora,
    Params,
    Prompts,
    Texts,
    as_chat,
    each,
    listed,
    naming,
    sampling_params,
    text_or_ids,
)
from dovetail_engine.llm.job import Job, Result
from dovetail_engine.llm.pooling import (
    EmbedKeywords,
    ScoreKeywords,
    fold_pooled,
    pooling_params,
    read_pairs,
    read_prompts,
)
from dovetail_engine.loader.checkpoint import Checkpoint
from dovetail_engine.loader.lora.retry import retry_while_changing
from dovetail_engine.loader.updates import NamedTensors, save_tensors
from dovetail_engine.protocol.errors import GRAMMAR_BUSY, NO_TOWER_WEIGHTS, RequestError
from dovetail_engine.protocol.options import EngineOptions
from dovetail_engine.protocol.params import SamplingParams
from dovetail_engine.protocol.pooling import PooledInput, PoolingParams, Task
from dovetail_engine.protocol.request import SEED_BITS, Request
from dovetail_engine.protocol.results import (
    CompletionOutput,
    PoolingOutput,
    PoolingRequestOutput,
    RequestOutput,
    fold_output,
)
from dovetail_engine.text.chat import Chat

_METHODS: dict[Task, str] = {"generate": "generate or chat", "embed": "embed", "score": "score"}


class Frontend:
    """Any thread may call any method. All of a job's inputs are checked before it can start."""

    def __init__(self, model: str, options: EngineOptions, seed: int | None = None) -> None:
        """`seed` decides the seeds that are given, in turn, to the prompts that have none."""
        self._seeds = random.SystemRandom() if seed is None else random.Random(seed)
        self._name = model
        checkpoint = Checkpoint(model, options.revision, options.chat_template)
        processor = InputProcessor.load(checkpoint, options)  # It can fail sooner than an engine.
        self._engine: Engine | None = load_engine(checkpoint, options)
        max_model_len = self.engine.capacity.max_model_len
        self.processor = processor.with_max_model_len(max_model_len)
        if processor.takes_images and not self.engine.reads_images:
            self.processor = self.processor.without_images(NO_TOWER_WEIGHTS)
        self._identity = EngineIdentity(checkpoint, options, self.engine)
        self.engine_parts = self._identity.first_parts
        self._unstarted = weakref.WeakSet[Job[Any]]()
        self._jobs: dict[str, Job[Any]] = {}  # By the id of each request that has been started.
        self._ended = deque[Job[Any]]()
        self._lock = threading.Lock()

    @property
    def engine(self) -> Engine:
        if self._engine is None:
            raise RuntimeError("This model has been closed.")
        return self._engine

    def fingerprint(self) -> str:
        return self.processor.fingerprint(self.engine_parts)

    def generation(self, prompts: Prompts, params: Params, lora: Lora) -> Job[RequestOutput]:
        self.processor.check_task("generate", self._name, _METHODS)
        batch = listed(prompts)
        make = functools.partial(
            self._generation_job,
            prompts=batch,
            params=each(params, len(batch), "SamplingParams"),
            adapter_names=each(lora, len(batch), "adapters"),
        )
        return self._on_one_version(make)

    def embedding(
        self, prompts: Prompts, keywords: EmbedKeywords, lora: str | None
    ) -> Job[PoolingRequestOutput]:
        params = pooling_params(keywords, EmbedKeywords, "embed")
        self.processor.check_task("embed", self._name, _METHODS)
        read = functools.partial(read_prompts, prompts=listed(prompts), params=params)
        return self._on_one_version(functools.partial(self._pooling_job, read, params, lora))

    def scoring(
        self, queries: Texts, documents: Texts, keywords: ScoreKeywords, lora: str | None
    ) -> Job[PoolingRequestOutput]:
        params = pooling_params(keywords, ScoreKeywords, "score")
        self.processor.check_task("score", self._name, _METHODS)
        read = functools.partial(
            read_pairs, queries=listed(queries), documents=listed(documents), params=params
        )
        return self._on_one_version(functools.partial(self._pooling_job, read, params, lora))

    def start(self, job: Job[Any]) -> None:
        with self._lock:
            self._start(job)

    def step(self) -> bool:
        """Give each job what one step has for it. Returns whether any work is left."""
        with self._lock:
            self._step()
            return bool(self.engine.load)

    def update_weights(self, weights: str | Path | NamedTensors) -> None:
        if isinstance(weights, str | Path):
            self._update_from(Path(weights).expanduser())
            return
        with tempfile.TemporaryDirectory(prefix="dovetail-") as folder:
            save_tensors(weights, Path(folder), self._identity.checkpoint.config.tied_head)
            self._update_from(Path(folder))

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

    def _update_from(self, folder: Path) -> None:
        """Every job that has been made finishes first, on the weights that it was made for."""
        update = self._identity.read_update(folder)
        with self._lock:
            self.engine.check_weights(update)
            for job in [*self._unstarted]:
                self._start(job)
            self._abort_ended()
            while self.engine.load:
                self._step()
            self.engine.settle()
            self.engine.update_weights(update)
            self.engine_parts = update.parts

    def _on_one_version(self, make: Callable[[], Job[Result]]) -> Job[Result]:
        """A job is made again if another thread has changed the weights meanwhile."""
        while True:
            parts = self.engine_parts
            job = make()
            with self._lock:
                if parts is self.engine_parts:
                    self._unstarted.add(job)
                    return job

    def _start(self, job: Job[Any]) -> None:
        self._unstarted.discard(job)
        self.engine.add(job.take_sequences())
        self._jobs |= dict.fromkeys(job.places, job)

    def _step(self) -> None:
        self._abort_ended()
        try:
            for output in self.engine.step():
                if job := self._jobs.get(output.request_id):
                    job.inbox.append(output)
        except BaseException as error:  # The sequences in that step are lost.
            self._fail_all(error)
            raise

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
    def _generation_job(
        self, prompts: list[Any], params: Sequence[Any], adapter_names: Sequence[str | None]
    ) -> Job[RequestOutput]:
        """The three lists have an entry for each prompt."""
        job = Job[RequestOutput](fold_output)
        processor_for = functools.cache(self._processor_for)
        for index, prompt in enumerate(prompts):
            with naming(index):
                prompt_params = sampling_params(params[index])
                processor = processor_for(adapter_names[index])
                content = as_chat(prompt) or text_or_ids(prompt)
                requests = self._requests(processor, content, prompt_params)
                result = RequestOutput(
                    prompt=content if isinstance(content, str) else None,
                    prompt_token_ids=list(requests[0].prompt),
                    seed=requests[0].seed,
                    outputs=[CompletionOutput(request.index) for request in requests],
                    index=index,
                    system_fingerprint=processor.fingerprint(
                        self.engine_parts, images=bool(requests[0].images)
                    ),
                )
                job.add(result, self._prepare(requests))
        return job

    def _requests(
        self, processor: InputProcessor, content: Chat | str | list[int], params: SamplingParams
    ) -> list[Request]:
        request_id = uuid.uuid4().hex
        seed = self._seeds.getrandbits(SEED_BITS) if params.seed is None else params.seed
        if isinstance(content, Chat):
            return processor.chat_requests(request_id, content, params, seed=seed)
        return processor.completion_requests(request_id, [content], params, seeds=[seed])

    @retry_while_changing
    def _pooling_job(
        self,
        read: Callable[[InputProcessor], list[PooledInput]],
        params: PoolingParams,
        lora: str | None,
    ) -> Job[PoolingRequestOutput]:
        processor = self._processor_for(lora)
        fold = functools.partial(fold_pooled, processor.pooling, params.dimensions)
        job = Job[PoolingRequestOutput](fold)
        for index, pooled in enumerate(read(processor)):
            with naming(index):
                prepared = self._prepare(processor.pooling_requests(uuid.uuid4().hex, [pooled]))
            job.add(PoolingRequestOutput(pooled.ids, PoolingOutput()), prepared)
        return job

    def _processor_for(self, adapter_name: str | None) -> InputProcessor:
        if adapter_name is None:
            return self.processor
        if processor := self.processor.for_adapter(str(adapter_name)):
            return processor
        problem = f"names {adapter_name!r:.100}, which is in neither lora_modules nor lora_dir."
        raise RequestError.for_field("lora", problem)

    def _prepare(self, requests: list[Request]) -> list[Prepared]:
        """Where a server would say that it is busy compiling grammars, this waits."""
        while True:
            try:
                return self.engine.prepare_all(requests)
            except RequestError as error:
                if error.code != GRAMMAR_BUSY:
                    raise
