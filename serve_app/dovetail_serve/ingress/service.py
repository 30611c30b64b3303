"""What a route works with: one model's tokenizer, template and adapters, and its engines."""

import contextlib
from collections.abc import Sequence

from dovetail_engine.loader.checkpoint import Checkpoint
from dovetail_engine.loader.lora.catalog import AdapterCatalog
from dovetail_engine.prompting import Prompting, PromptingCatalog
from dovetail_engine.protocol.errors import RequestError
from dovetail_engine.protocol.fingerprint import Parts
from dovetail_engine.protocol.params import SamplingParams
from dovetail_engine.protocol.pooling import Task, check_task
from dovetail_engine.protocol.request import Request
from dovetail_engine.text.chat import Chat
from dovetail_engine.text.tokenizer import encode_with
from dovetail_serve.cluster.messages import ReplicaStatus
from dovetail_serve.ingress import limits
from dovetail_serve.ingress.answer import Answer
from dovetail_serve.ingress.errors import ApiError
from dovetail_serve.ingress.feeds import Feeds
from dovetail_serve.ingress.metrics import IngressMetrics
from dovetail_serve.settings import Settings

_ROUTES: dict[Task, str] = {
    "generate": "/v1/chat/completions or /v1/completions",
    "embed": "/v1/embeddings",
    "score": "/v1/rerank",
}


class Service:
    def __init__(self, settings: Settings, feeds: Feeds, metrics: IngressMetrics) -> None:
        checkpoint = Checkpoint(settings.model, settings.revision, settings.chat_template)
        self.settings = settings
        self._feeds = feeds
        self._metrics = metrics
        self.tokenizer = checkpoint.tokenizer
        self.pooling = checkpoint.pooling
        options = settings.engine_options()
        self.adapters = AdapterCatalog(options)
        self._prompting = PromptingCatalog(checkpoint, options, self.adapters)
        self.pooled_text = self._prompting.base.pooled_text
        self.hidden_size = checkpoint.config.hidden_size
        self.max_model_len = settings.max_model_len or checkpoint.window
        self.engine_parts: Parts | None = None
        """The replicas' parts of the fingerprint, if they agreed when they were last asked."""
        if not self.pooling:
            self._warm_up()

    def _warm_up(self) -> None:
        """Do now what the first chat that spells a marker would, since that holds the GIL."""
        template = self._prompting.base.template
        template.warm_up()
        chat = Chat([{"role": "user", "content": str(self.tokenizer.wrapped.eos_token)}], {})
        with contextlib.suppress(RequestError):  # The model may have no chat template.
            template.prompt(chat, SamplingParams(), self.max_model_len)

    def learn(self, statuses: Sequence[ReplicaStatus]) -> None:
        """A replica lowers `max_model_len` if its memory is short."""
        self.max_model_len = min(status.max_model_len for status in statuses)
        agree = all(status.parts == statuses[0].parts for status in statuses)
        self.engine_parts = statuses[0].parts if agree else None

    @property
    def task(self) -> Task:
        return self.pooling.task if self.pooling else "generate"

    def check_task(self, wanted: Task) -> None:
        check_task(self.settings.model_names[0], self.pooling, wanted, _ROUTES)

    def prompting(self, name: str | None) -> Prompting:
        """That of the model, or of the adapter that a request names. This may read the adapter."""
        if not name or name in self.settings.model_names:
            return self._prompting.base
        if adapter := self.adapters.find(name):
            return self._prompting.of(adapter)
        raise ApiError(404, f"The model {name!r:.200} does not exist.", "model", "model_not_found")

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        if add_special_tokens and not self.pooled_text:
            return self.tokenizer.encode(text, self.max_model_len)
        self.tokenizer.refuse_if_hopeless(text, self.max_model_len)
        if add_special_tokens and self.pooled_text:
            return self.pooled_text.encode(text)
        return encode_with(self.tokenizer.backend, text)

    def check(self, requests: list[Request]) -> None:
        """Refuse here what a replica would, so that a bad request does not wait for one."""
        limits.check_sequences(requests)
        for request in requests:
            if request.choice == 0 or request.expected:
                request.check(self.tokenizer.vocabulary.size, self.max_model_len)

    def new_answer(self, requests: list[Request], streamed: bool) -> Answer:
        return Answer(self._feeds, requests, streamed, self._metrics.resumed.inc)
