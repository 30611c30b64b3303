"""What every route works with: the served model, and the way to its engines."""

import time
from typing import Any

from prometheus_client import Counter
from ray import serve
from ray.serve.exceptions import DeploymentUnavailableError
from ray.serve.handle import DeploymentHandle
from starlette.requests import Request as HttpRequest

from dovetail_engine.metrics import MetricSet
from dovetail_engine.model.checkpoint import Checkpoint
from dovetail_engine.request import Request
from dovetail_engine.text.chat import ChatTemplate
from dovetail_serve.ingress.answer import Answer
from dovetail_serve.ingress.errors import ApiError
from dovetail_serve.ingress.exchange import CLEANUP
from dovetail_serve.settings import Settings

_POLL_TIMEOUT_S = 3.0


class IngressMetrics(MetricSet):
    def __init__(self, model_name: str, replica: str) -> None:
        super().__init__(model_name, replica)
        self.rejected = self._add_by(
            "reason",
            ("queue_full", "no_replica"),
            Counter,
            "requests_rejected",
            "Requests turned away with 429 or 503.",
        )


class Service:
    def __init__(self, settings: Settings, engines: DeploymentHandle) -> None:
        checkpoint = Checkpoint(settings.model, settings.revision)
        self.settings = settings
        self.tokenizer = checkpoint.tokenizer
        self.template = ChatTemplate(checkpoint.tokenizer, settings.chat_template)
        self.max_model_len = settings.max_model_len or checkpoint.config.max_positions
        self.started_at = int(time.time())
        replica = serve.get_replica_context().replica_id.unique_id
        self.metrics = IngressMetrics(settings.model_names[0], replica)
        self._engines, self._streaming_engines = engines, engines.options(stream=True)

    def model_name(self, asked: str | None) -> str:
        names = self.settings.model_names
        if asked and asked not in names:
            message = f"The model {asked!r:.200} does not exist. This server has {names[0]!r}."
            raise ApiError(404, message, "model", "model_not_found")
        return asked or names[0]

    def check(self, requests: list[Request]) -> None:
        """Refuse here what a replica would, so that a bad request does not wait for one."""
        for request in requests:
            if request.choice == 0:
                request.check(self.tokenizer.vocabulary.size, self.max_model_len)

    async def start(self, http: HttpRequest, requests: list[Request], streamed: bool) -> Answer:
        """An admitted answer, which is aborted when the HTTP exchange ends."""
        answer = Answer(self._streaming_engines, requests, streamed)
        try:
            return await http.scope[CLEANUP].enter_async_context(answer)
        except ApiError as error:
            if error.code in self.metrics.rejected:
                self.metrics.rejected[error.code].inc()
            raise

    async def ask_engines(self, method: str) -> list[Any]:
        """The replies of the replicas that answer in time."""
        try:
            replies = await self._engines.broadcast(method).results_async(
                timeout_s=_POLL_TIMEOUT_S, return_exceptions=True
            )
        except (TimeoutError, DeploymentUnavailableError):
            return []
        return [reply for reply in replies if not isinstance(reply, BaseException)]

    async def count_healthy_engines(self) -> int:
        """Also learns the window, which a replica lowers if its memory is short."""
        statuses = await self.ask_engines("status")
        self.max_model_len = min((s.max_model_len for s in statuses), default=self.max_model_len)
        return len(statuses)
