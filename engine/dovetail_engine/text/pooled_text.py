"""Tokenises the inputs of embedders and rerankers, as sentence-transformers does."""

import copy
from collections.abc import Sequence

import tokenizers
from tokenizers import normalizers

from dovetail_engine.protocol.errors import RequestError
from dovetail_engine.protocol.pooling import PooledInput, Pooling, PoolingParams, Side
from dovetail_engine.text.pooled.form import Form, TextFrame
from dovetail_engine.text.pooled.messages import MessageForm
from dovetail_engine.text.pooled.plain import PlainForm
from dovetail_engine.text.pooled.prompts import choose_prompt, input_task
from dovetail_engine.text.pooled.reader import Excerpt, Reader
from dovetail_engine.text.pooled.window import Window
from dovetail_engine.text.tokenizer import Tokenizer, encode_with

_QUERY_OVERRUN = 2048
"""A query is read this many tokens past the window, to tell if a document is longer still."""


def _backend(tokenizer: Tokenizer, pooling: Pooling) -> tokenizers.Tokenizer:
    """The tokenizer for users' texts. Markers stay text only where they could forge turns."""
    has_turns = pooling.task == "score" and pooling.template is not None
    backend = copy.deepcopy(tokenizer.backend)
    backend.encode_special_tokens = has_turns or tokenizer.wrapped.split_special_tokens
    if pooling.lowercase:
        steps = [normalizers.Lowercase(), backend.normalizer]
        backend.normalizer = normalizers.Sequence([step for step in steps if step is not None])
    return backend


class PooledText:
    """It tokenises no more of a text than the window can take."""

    def __init__(
        self, tokenizer: Tokenizer, pooling: Pooling, backend: tokenizers.Tokenizer | None = None
    ) -> None:
        """`backend` is that of another `PooledText` of the same model."""
        self.pooling = pooling
        self._tokenizer = tokenizer
        self._vocab_size = tokenizer.vocabulary.size
        self._backend = _backend(tokenizer, pooling) if backend is None else backend
        self._reader = Reader(self._backend)
        self._plain = PlainForm(self._backend, pooling)
        self._form: Form = (
            MessageForm(tokenizer, self._backend, pooling) if pooling.template else self._plain
        )

    def with_pooling(self, pooling: Pooling) -> "PooledText":
        """One for an adapter's prompts. It shares the tokenizer, so it takes no memory."""
        return PooledText(self._tokenizer, pooling, self._backend)

    def encode(self, text: str) -> list[int]:
        """The ids of one text, however long it is. A reranker's template needs two, so has none."""
        form = self._form if self.pooling.task == "embed" else self._plain
        prompt = self.pooling.prompt if form is self._form else ""
        framing = form.framing(prompt, None, "right")
        ids = encode_with(self._backend, framing.prefix + text)
        return form.single(Excerpt(text, ids, len(ids), whole=True), framing, None).ids

    def texts(
        self,
        prompts: Sequence[str | list[int]],
        params: PoolingParams,
        window: Window,
        max_tokens: int | None = None,
    ) -> list[PooledInput]:
        """Token ids are used as they are, apart from truncation. `max_tokens` cuts each text."""
        framing = self._framing(params, window)
        length = window.length(params.truncate_prompt_tokens, framing.overhead)
        count = min(self._with_prefix(max_tokens, framing) or window.size, window.size)
        texts = (framing.prefix + each for each in prompts if isinstance(each, str))
        excerpts = self._reader.read_each(texts, count, framing.side)
        inputs: list[PooledInput] = []
        total = 0
        for index, each in enumerate(prompts):
            with window.naming(index):
                if isinstance(each, str):
                    excerpt = next(excerpts)
                    if count < window.size:
                        excerpt = self._shortened(excerpt, framing.side)
                    elif length is None and excerpt.length > count:
                        window.check(index, excerpt.length + framing.overhead, excerpt.whole)
                    pooled = self._form.single(excerpt, framing, length)
                else:
                    pooled = self._from_ids(each, params, framing, length)
                self._check_ids(pooled.ids)
                window.check(index, len(pooled.ids))
            total += len(pooled.ids)
            window.check_total(total)
            inputs.append(pooled)
        return inputs

    def pairs(
        self, pairs: Sequence[tuple[str, str]], params: PoolingParams, window: Window
    ) -> list[PooledInput]:
        """A pair that is too long is always cut, from its longer text first."""
        framing = self._framing(params, window)
        length = window.length(params.truncate_prompt_tokens, framing.overhead) or window.size
        queries = self._read_queries([query for query, _ in pairs], params, framing, window)
        count = max([length, *(len(query.ids) for query in queries)])
        count = min(params.max_tokens_per_doc or count, count)
        texts = (document for _, document in pairs)
        excerpts = self._reader.read_each(texts, count, framing.side)
        documents: list[Excerpt] = []
        total = 0
        for index, query in enumerate(queries):
            with window.naming(index):
                documents.append(next(excerpts))
            total += min(len(query.ids) + len(documents[-1].ids) + framing.overhead, length)
            window.check_total(total)
        inputs: list[PooledInput] = []
        for index, (query, document) in enumerate(zip(queries, documents, strict=True)):
            with window.naming(index):
                inputs.append(self._form.pair(query, document, framing, length))
                self._check_ids(inputs[-1].ids)
        return inputs

    def _framing(self, params: PoolingParams, window: Window) -> TextFrame:
        prompt = choose_prompt(self.pooling, params)
        if params.instruction:
            most = window.size // 2
            if len(prompt) > 16 * most or self._reader.read(prompt, most, "right").length > most:
                problem = f"can take at most half of this model's window, or {most} tokens."
                raise RequestError.for_field("instruction", problem, "context_length_exceeded")
        side = params.truncation_side or self.pooling.truncation_side
        return self._form.framing(prompt, input_task(params.input_type), side)

    def _read_queries(
        self, queries: list[str], params: PoolingParams, framing: TextFrame, window: Window
    ) -> list[Excerpt]:
        """A query that many documents share is read once."""
        count = window.size + _QUERY_OVERRUN
        count = min(self._with_prefix(params.max_tokens_per_query, framing) or count, count)
        texts = (framing.prefix + query for query in dict.fromkeys(queries))
        excerpts = self._reader.read_each(texts, count, framing.side)
        known: dict[str, Excerpt] = {}
        for index, query in enumerate(queries):
            try:
                known[query] = known.get(query) or next(excerpts)
            except RequestError as error:
                named = error.with_param("query")
                named.index = index
                raise named from None
        return [known[query] for query in queries]

    def _with_prefix(self, max_tokens: int | None, framing: TextFrame) -> int | None:
        """A limit on a text does not count the prompt before it."""
        if not max_tokens:
            return None
        return max_tokens + len(encode_with(self._backend, framing.prefix.rstrip()))

    def _shortened(self, excerpt: Excerpt, side: Side) -> Excerpt:
        """The same excerpt, with no more text than it has ids for."""
        count = len(excerpt.ids)
        return excerpt._replace(text=self._reader.shorten(excerpt, count, side), length=count)

    def _from_ids(
        self, ids: list[int], params: PoolingParams, framing: TextFrame, length: int | None
    ) -> PooledInput:
        if framing.prompt and (params.prompt_name or params.input_type):
            name = "prompt_name" if params.prompt_name else "input_type"
            raise RequestError.for_field(name, "names a prompt, which token ids cannot be given.")
        return PooledInput(self._plain.cut_ids(ids, length or len(ids), framing.side))

    def _check_ids(self, ids: list[int]) -> None:
        if not ids:
            raise RequestError.for_field("prompt", "is empty.")
        if min(ids) < 0 or max(ids) >= self._vocab_size:
            last = self._vocab_size - 1
            problem = f"holds a token id outside this model's, which run from 0 to {last}."
            raise RequestError.for_field("prompt", problem)
