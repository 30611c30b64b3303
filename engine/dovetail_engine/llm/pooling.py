"""Turns the arguments of `embed` and `score` into jobs."""

import contextlib
import uuid
from collections.abc import Callable, Iterator, Sequence

from dovetail_engine.llm.arguments import Prompts, Texts, each, listed, naming, text_or_ids
from dovetail_engine.llm.job import Job, Prepared
from dovetail_engine.protocol.errors import RequestError
from dovetail_engine.protocol.outputs import EngineOutput
from dovetail_engine.protocol.pooling import PoolingParams
from dovetail_engine.protocol.request import Request
from dovetail_engine.protocol.results import PoolingOutput, PoolingRequestOutput
from dovetail_engine.text.pooled.form import PooledInput
from dovetail_engine.text.pooled.window import Window
from dovetail_engine.text.pooled_text import PooledText, pooled_requests

Prepare = Callable[[list[Request]], Prepared]


@contextlib.contextmanager
def _naming_the_input() -> Iterator[None]:
    """`PooledText` says which input an error is about, and this puts that in the message."""
    try:
        yield
    except RequestError as error:
        if error.index is None:
            raise
        with naming(error.index):
            raise


def _text(given: object) -> str:
    if not isinstance(text := text_or_ids(given), str):
        raise RequestError("A query and a document must be texts.", "prompt")
    return text


class PoolingJobs:
    def __init__(self, text: PooledText, window: Window, prepare: Prepare) -> None:
        self._pooling = text.pooling
        self._text = text
        self._window = window
        self._prepare = prepare

    def embedding(self, prompts: Prompts, params: PoolingParams) -> Job[PoolingRequestOutput]:
        given = []
        for index, prompt in enumerate(listed(prompts)):
            with naming(index):
                given.append(text_or_ids(prompt))
        with _naming_the_input():
            inputs = self._text.texts(given, params, self._window)
        return self._job(inputs, params)

    def scoring(
        self, queries: Texts, documents: Texts, params: PoolingParams
    ) -> Job[PoolingRequestOutput]:
        seconds = listed(documents)
        firsts: Sequence[object] = listed(queries)
        with naming(0):
            shared = _text(firsts[0]) if len(firsts) == 1 else None
        if shared is None:
            firsts = each(firsts, len(seconds), "queries")
        pairs = []
        for index, document in enumerate(seconds):
            with naming(index):
                query = _text(firsts[index]) if shared is None else shared
                pairs.append((query, _text(document)))
        with _naming_the_input():
            inputs = self._text.pairs(pairs, params, self._window)
        return self._job(inputs, params)

    def _job(self, inputs: list[PooledInput], params: PoolingParams) -> Job[PoolingRequestOutput]:
        def fold(result: PoolingRequestOutput, output: EngineOutput) -> None:
            if output.pooled is None:
                raise RuntimeError(output.stop_reason)
            if self._pooling.task == "score":
                result.outputs.score = self._pooling.score(output.pooled)
            else:
                vector = self._pooling.vector(output.pooled, params.dimensions)
                result.outputs.embedding = vector.tolist()

        job = Job(fold)
        for index, pooled in enumerate(inputs):
            with naming(index):
                prepared = self._prepare(pooled_requests(uuid.uuid4().hex, [pooled]))
            job.add(PoolingRequestOutput(pooled.ids, PoolingOutput()), prepared)
        return job
