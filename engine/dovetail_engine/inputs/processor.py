"""The one way by which texts, chats and pooling inputs become requests."""

import contextlib
import datetime
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Self

from dovetail_engine.images.parts import with_parts
from dovetail_engine.inputs.image_input import ImageInput
from dovetail_engine.inputs.image_prompts import ImagePrompt, ImagePrompter
from dovetail_engine.inputs.prompting import Prompting, PromptingCatalog
from dovetail_engine.loader.checkpoint import Checkpoint
from dovetail_engine.loader.lora.catalog import AdapterCatalog, PushedAdapters
from dovetail_engine.protocol.constraints import Turn
from dovetail_engine.protocol.errors import ContextLengthError, RequestError
from dovetail_engine.protocol.fingerprint import Parts, digest_of, system_fingerprint
from dovetail_engine.protocol.lora import AdapterRef
from dovetail_engine.protocol.options import EngineOptions
from dovetail_engine.protocol.params import SamplingParams
from dovetail_engine.protocol.pooling import (
    PooledInput,
    Pooling,
    PoolingParams,
    Task,
    check_dimensions,
    check_task,
)
from dovetail_engine.protocol.request import Request, fan_out
from dovetail_engine.text.chat import Chat, ChatTemplate
from dovetail_engine.text.image_tags import ImageTag
from dovetail_engine.text.pooled.window import Window
from dovetail_engine.text.pooled_text import PooledText
from dovetail_engine.text.tokenizer import Tokenizer, encode_with


@dataclass(frozen=True, kw_only=True)
class InputProcessor:
    """Makes the requests for a model, or for one version of one of its adapters.

    It needs no weights and no device, and any thread may call it. Its methods tokenise or read
    files, so a server calls them off its event loop.
    """

    tokenizer: Tokenizer
    adapters: AdapterCatalog
    max_model_len: int
    _hidden_size: int
    _pooling_window: Window
    _catalog: PromptingCatalog
    _prompting: Prompting
    _images: ImageInput
    _adapter: AdapterRef | None = None

    @classmethod
    def load(
        cls,
        checkpoint: Checkpoint,
        options: EngineOptions,
        max_pooled_tokens: int | None = None,
        pushed_adapters: PushedAdapters = dict,
    ) -> Self:
        """`max_pooled_tokens` limits the tokens of all the inputs that are pooled in one call."""
        adapters = AdapterCatalog(options, pushed_adapters)
        catalog = PromptingCatalog(checkpoint, options)
        max_model_len = options.max_model_len or checkpoint.window
        pooling_window = Window(
            size=max_model_len, truncates=options.truncate_embeddings, max_total=max_pooled_tokens
        )
        return cls(
            tokenizer=checkpoint.tokenizer,
            adapters=adapters,
            max_model_len=max_model_len,
            _hidden_size=checkpoint.config.hidden_size,
            _pooling_window=pooling_window,
            _catalog=catalog,
            _prompting=catalog.base,
            _images=ImageInput.load(checkpoint, options, catalog.image_spelling is not None),
        )

    def with_max_model_len(self, max_model_len: int) -> Self:
        """Gives a processor for the window that an engine has, which its memory may have cut."""
        return replace(self, max_model_len=max_model_len)

    def without_images(self, reason: str) -> Self:
        """Gives a processor for an engine that has no tower. `reason` is a sentence for clients."""
        return replace(self, _images=replace(self._images, layout=None, why_none=reason))

    def for_adapter(self, name: str) -> Self | None:
        """Gives a processor for what an adapter's files hold now, or None if it does not exist."""
        adapter = self.adapters.find(name)
        return self.with_adapter(adapter) if adapter else None

    def with_adapter(self, adapter: AdapterRef) -> Self:
        """Gives a processor for an adapter that `adapters` has read."""
        prompting = self._catalog.of_adapter(adapter.name, self.adapters.folder(adapter))
        return replace(self, _prompting=prompting, _adapter=adapter)

    def warm_up(self) -> None:
        """Builds the tokenizer that treats markers as text. In a request, that holds the GIL."""
        if self.task != "generate":
            return
        self.template.warm_up()
        chat = Chat([{"role": "user", "content": str(self.tokenizer.wrapped.eos_token)}], {})
        with contextlib.suppress(RequestError):  # The model may have no chat template.
            self.chat_requests("warm-up", chat, SamplingParams())

    @property
    def template(self) -> ChatTemplate:
        return self._prompting.template

    @property
    def takes_images(self) -> bool:
        return self._images.layout is not None

    @property
    def pooling(self) -> Pooling:
        """Only an embedder or a reranker has this."""
        return self._pooled_text.pooling

    @property
    def task(self) -> Task:
        return self.pooling.task if self._prompting.pooled_text else "generate"

    def check_task(self, wanted: Task, model_name: str, uses: Mapping[Task, str]) -> None:
        """`uses` names the caller's route or method for each task."""
        check_task(model_name, self.task, wanted, uses)

    def fingerprint_parts(
        self, engine_parts: Parts, day: datetime.date | None = None, images: bool = False
    ) -> Parts:
        """Adds the parts that an engine does not know. `day` is when the prompt was rendered.

        The tower's part counts only if the prompt has `images`.
        """
        prompting = self._prompting
        parts = {**engine_parts, **prompting.template.fingerprint_parts(day)}
        if not images:
            parts.pop("images", None)
        if self._adapter:
            parts["adapter"] = self._adapter.digest
        if prompting.end_tokens:
            parts["adapter_end_tokens"] = str(sorted(prompting.end_tokens))
        if prompting.adapter_pooling:
            parts["adapter_pooling"] = digest_of(asdict(prompting.adapter_pooling))
        return parts

    def fingerprint(
        self, engine_parts: Parts, day: datetime.date | None = None, images: bool = False
    ) -> str:
        return system_fingerprint(self.fingerprint_parts(engine_parts, day, images))

    def tokenize(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """With special tokens, the ids are those of a completion or an embedding of the text."""
        if add_special_tokens and self.task == "generate":
            return self.tokenizer.encode(text, self.max_model_len)
        self.tokenizer.refuse_if_hopeless(text, self.max_model_len)
        if add_special_tokens:
            return self._pooled_text.encode(text)
        return encode_with(self.tokenizer.backend, text)

    def completion_requests(
        self,
        request_id: str,
        prompts: Sequence[str | list[int]],
        params: SamplingParams,
        *,
        seeds: Sequence[int] | None = None,
        add_special_tokens: bool = True,
    ) -> list[Request]:
        """Gives a request for each choice of each prompt. `seeds` has one for each prompt."""
        token_prompts = []
        for prompt in prompts:
            ids = self.tokenize(prompt, add_special_tokens) if isinstance(prompt, str) else prompt
            ids = params.truncated(ids, self.max_model_len)
            if len(ids) > self.max_model_len:  # The other prompts need not be tokenised.
                raise ContextLengthError(self.max_model_len, len(ids))
            token_prompts.append(ids)
        return self._for_the_adapter(fan_out(request_id, token_prompts, params, seeds=seeds))

    def chat_requests(
        self, request_id: str, chat: Chat, params: SamplingParams, *, seed: int | None = None
    ) -> list[Request]:
        """Gives a request for each choice. It fetches the images that are given by URL."""
        prompt, turn = self._chat_prompt(chat, params)
        ids, images = prompt.truncated(params, self.max_model_len)
        requests = fan_out(request_id, [ids], params, turn, None if seed is None else [seed])
        if images:
            requests = [replace(request, images=images) for request in requests]
        return self._for_the_adapter(requests)

    def needs_fetching(self, chat: Chat) -> bool:
        """Whether `chat_requests` could wait for another host."""
        return self._images.needs_fetching(chat.messages)

    def embedding_inputs(
        self,
        prompts: Sequence[str | list[int]],
        params: PoolingParams,
        *,
        field: str = "",
        max_tokens: int | None = None,
    ) -> list[PooledInput]:
        """Errors name `field`, which lists the prompts. `max_tokens` cuts each text."""
        check_dimensions(params.dimensions, self._hidden_size)
        return self._pooled_text.texts(prompts, params, self._window(field), max_tokens)

    def scoring_inputs(
        self, pairs: Sequence[tuple[str, str]], params: PoolingParams, *, field: str = ""
    ) -> list[PooledInput]:
        """Each pair is a query and a document. Errors name `field`, which lists the documents."""
        return self._pooled_text.pairs(pairs, params, self._window(field))

    def pooling_requests(
        self,
        request_id: str,
        inputs: Sequence[PooledInput],
        *,
        priority: int = 0,
        cache_salt: str | None = None,
    ) -> list[Request]:
        params = SamplingParams(max_tokens=0, priority=priority, cache_salt=cache_salt)
        requests = [
            Request(
                id=request_id,
                index=index,
                prompt=each.ids,
                params=params,
                seed=0,
                pooled=True,
                second_segment=each.second_segment,
                unpooled=each.unpooled,
            )
            for index, each in enumerate(inputs)
        ]
        return self._for_the_adapter(requests)

    @property
    def _pooled_text(self) -> PooledText:
        assert self._prompting.pooled_text, "`check_task` refuses a model that generates."
        return self._prompting.pooled_text

    def _chat_prompt(self, chat: Chat, params: SamplingParams) -> tuple[ImagePrompt, Turn]:
        layout = self._images.layout
        files = self._images.read(chat.messages)
        if not (layout and files):
            ids, turn = self.template.prompt(chat, params, self.max_model_len)
            return ImagePrompt(ids), turn
        tags = [(file.part, ImageTag(number)) for number, file in enumerate(files)]
        tagged = chat._replace(messages=with_parts(chat.messages, tags))
        rendered, turn = self.template.render(tagged, params, self.max_model_len)
        prompter = ImagePrompter(
            layout=layout,
            max_image_tokens=self._images.max_image_tokens,
            tokenizer=self.tokenizer,
            tokenise=self.template.tokenise,
            rendered=rendered,
            files=files,
        )
        truncates = params.truncate_prompt_tokens is not None
        return prompter.prompt(self.max_model_len, truncates), turn

    def _window(self, field: str) -> Window:
        size = min(self._prompting.adapter_window or self.max_model_len, self.max_model_len)
        return replace(self._pooling_window, size=size, param=field)

    def _for_the_adapter(self, requests: list[Request]) -> list[Request]:
        if self._adapter is None:
            return requests
        end_tokens = self._prompting.end_tokens
        return [replace(each, adapter=self._adapter, end_tokens=end_tokens) for each in requests]
