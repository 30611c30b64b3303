"""The models behind one ingress, and which of them a request's `model` names."""

import logging
import threading
import time
from collections.abc import Sequence

from dovetail_engine.protocol.errors import ModelError, RequestError
from dovetail_engine.protocol.options import named_adapters
from dovetail_serve.cluster.messages import RELOAD_S, ModelState, ReplicaStatus
from dovetail_serve.ingress.errors import ApiError, not_loaded
from dovetail_serve.ingress.feeds import Feeds
from dovetail_serve.ingress.metrics import IngressMetrics
from dovetail_serve.ingress.service import Service
from dovetail_serve.settings import Settings

log = logging.getLogger(__name__)

_LISTED_ADAPTERS = 20


class ServedModel:
    """One of several models whose files cannot be read has no `service`, and is tried again."""

    def __init__(self, settings: Settings, feeds: Feeds, replica: str) -> None:
        self.settings = settings
        self.feeds = feeds
        self.metrics = IngressMetrics(settings.model_names[0], replica)
        self.service: Service | None = None
        self._cause = ""
        self._loading = threading.Lock()
        self._load()

    def has_adapter(self, name: str) -> bool:
        if self.service:
            return name in self.service.processor.adapters
        return name in named_adapters(self.settings.lora_modules)

    def adapter_names(self) -> list[str]:
        if self.service:
            return self.service.processor.adapters.names()
        return list(named_adapters(self.settings.lora_modules))

    def open(self) -> Service:
        """This may read the model's files, so do not call it on the event loop."""
        due = not self.service and time.monotonic() > self._retry_at
        if due and self._loading.acquire(blocking=False):
            try:
                self._load()
            finally:
                self._loading.release()
        if self.service is None:
            raise not_loaded(self._cause)
        return self.service

    async def poll(self) -> list[ReplicaStatus]:
        """Ask the replicas that can serve for their window and fingerprint."""
        statuses = await self.feeds.ask_all("status")
        if self.service and statuses:
            self.service.learn(statuses)
        return statuses

    async def state(self) -> ModelState:
        """A model that has scaled to no replicas counts as served, since a request starts one."""
        name = self.settings.model_names[0]
        if self.service is None:
            return ModelState(name, failure=self._cause)
        reports = await self.feeds.ask_all("load_report")
        if reports and all(report.failure for report in reports):
            return ModelState(name, failure=reports[0].failure)
        if self.feeds.unavailable:
            return ModelState(name, failure="Its replica died while it loaded.")
        return ModelState(name, self.service.processor.task)

    def _load(self) -> None:
        try:
            self.service = Service(self.settings, self.feeds, self.metrics)
        except Exception as error:
            if not self.settings.has_neighbours:
                raise
            expected = isinstance(error, ModelError)
            name = self.settings.model_names[0]
            self._cause = str(error) if expected else "The server's log has the cause."
            log.error("%s cannot be served: %s", name, error, exc_info=not expected)
        self._retry_at = time.monotonic() + RELOAD_S


class Catalog:
    def __init__(self, models: Sequence[ServedModel]) -> None:
        self.models = models
        self.settings = models[0].settings
        """Those that belong to the server, such as its key, are the same for every model."""
        self.started_at = int(time.time())
        self._by_name = {name: model for model in models for name in model.settings.model_names}

    @property
    def takes_images(self) -> bool:
        return any(model.service and model.service.processor.takes_images for model in self.models)

    def find(self, name: str | None) -> ServedModel:
        """A model's own name outranks an adapter's, and `lora_modules` outranks `lora_dir`."""
        if not name and len(self.models) > 1:
            problem = f"is required, since this server has {self._listing()}."
            raise RequestError.for_field("model", problem)
        if model := self._by_name.get(name) if name else self.models[0]:
            return model
        owners = [m for m in self.models if name in named_adapters(m.settings.lora_modules)]
        owners = owners or [model for model in self.models if model.has_adapter(name or "")]
        if len(owners) > 1:
            problem = f"is ambiguous: {len(owners)} models have {name!r:.200} in their lora_dir."
            raise RequestError.for_field("model", problem)
        if not owners:
            message = f"The model {name!r:.200} does not exist. This server has {self._listing()}."
            raise ApiError(404, message, "model", "model_not_found")
        return owners[0]

    def _listing(self) -> str:
        """List the models and then the adapters, of which a `lora_dir` can hold thousands."""
        names = [model.settings.model_names[0] for model in self.models]
        adapters = [name for model in self.models for name in model.adapter_names()]
        adapters = [name for name in dict.fromkeys(adapters) if name not in self._by_name]
        listing = ", ".join(map(repr, names + adapters[:_LISTED_ADAPTERS]))
        unlisted = len(adapters) - _LISTED_ADAPTERS
        return f"{listing}, and {unlisted} more at /v1/models" if unlisted > 0 else listing
