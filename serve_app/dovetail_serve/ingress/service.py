"""What every route works with: the served model's tokenizer and template, and its engines."""

import asyncio
import contextlib
import functools
import time
from typing import Any

import ray
from ray import serve
from ray.serve.exceptions import DeploymentUnavailableError
from ray.serve.handle import DeploymentHandle

from dovetail_engine.loader.checkpoint import Checkpoint
from dovetail_engine.protocol.errors import RequestError
from dovetail_engine.protocol.params import SamplingParams
from dovetail_engine.protocol.request import Request
from dovetail_engine.text.chat import Chat, ChatTemplate
from dovetail_engine.text.tokenizer import encode_with
from dovetail_serve.cluster.messages import Caller
from dovetail_serve.ingress import limits
from dovetail_serve.ingress.answer import Answer
from dovetail_serve.ingress.errors import ApiError
from dovetail_serve.ingress.feeds import Feeds
from dovetail_serve.ingress.metrics import IngressMetrics
from dovetail_serve.settings import Settings

_POLL_TIMEOUT_S = 3.0


async def _ask_all(replicas: DeploymentHandle, method: str) -> list[Any]:
    """Collect the replies that come in time. This does not wake a deployment scaled to zero."""
    try:
        replies = await replicas.broadcast(method).results_async(
            timeout_s=_POLL_TIMEOUT_S, return_exceptions=True
        )
    except (TimeoutError, DeploymentUnavailableError):
        return []
    return [reply for reply in replies if not isinstance(reply, BaseException)]


class Service:
    def __init__(self, settings: Settings, engines: DeploymentHandle) -> None:
        checkpoint = Checkpoint(settings.model, settings.revision, settings.chat_template)
        self.settings = settings
        self.tokenizer = checkpoint.tokenizer
        self.template = ChatTemplate(
            checkpoint.tokenizer, settings.chat_template, settings.chat_template_date
        )
        self.template.warm_up()
        self.max_model_len = settings.max_model_len or checkpoint.config.max_positions
        self.started_at = int(time.time())
        self._context = serve.get_replica_context()
        self.metrics = IngressMetrics(settings.model_names[0], self._context.replica_id.unique_id)
        actor_name = ray.get_runtime_context().get_actor_name() or ""
        caller = Caller(actor_name, settings.model_at_revision)
        self._engines, self._feeds = engines, Feeds(engines.options(stream=True), caller)

    def warm_up(self) -> None:
        """Do now what the first chat that spells a marker would, since that holds the GIL."""
        chat = Chat([{"role": "user", "content": str(self.tokenizer.wrapped.eos_token)}], {})
        with contextlib.suppress(RequestError):  # The model may have no chat template.
            self.template.prompt(chat, SamplingParams(), self.max_model_len)

    def model_name(self, asked: str | None) -> str:
        names = self.settings.model_names
        if asked and asked not in names:
            message = f"The model {asked!r:.200} does not exist. This server has {names[0]!r}."
            raise ApiError(404, message, "model", "model_not_found")
        return asked or names[0]

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        if add_special_tokens:
            return self.tokenizer.encode(text, self.max_model_len)
        self.tokenizer.refuse_if_hopeless(text, self.max_model_len)
        return encode_with(self.tokenizer.backend, text)

    def check(self, requests: list[Request]) -> None:
        """Refuse here what a replica would, so that a bad request does not wait for one."""
        limits.check_sequences(requests)
        for request in requests:
            if request.choice == 0:
                request.check(self.tokenizer.vocabulary.size, self.max_model_len)

    def new_answer(self, requests: list[Request], streamed: bool) -> Answer:
        return Answer(self._feeds, requests, streamed, self.metrics.resumed.inc)

    async def ask_engines(self, method: str) -> list[Any]:
        return await _ask_all(self._engines, method)

    async def ingress_metrics(self) -> list[Any]:
        """Collect from every ingress replica, so that a scrape is the same wherever it lands."""
        if self.settings.ingress_replicas == 1:
            return [self.metrics.registry.collect()]
        return await _ask_all(await asyncio.to_thread(lambda: self._ingresses), "metrics")

    @functools.cached_property
    def _ingresses(self) -> DeploymentHandle:
        return serve.get_deployment_handle(self._context.deployment, self._context.app_name)

    async def count_healthy_engines(self) -> int:
        """This also updates `max_model_len`, which a replica lowers if its memory is short."""
        statuses = await self.ask_engines("status")
        self.max_model_len = min((s.max_model_len for s in statuses), default=self.max_model_len)
        return len(statuses)
