"""`/health`, its alias `/ping`, and `/metrics`."""

import asyncio
import itertools
from collections.abc import Iterable
from typing import Literal

from fastapi import Request
from prometheus_client import Metric, generate_latest
from prometheus_client.registry import Collector
from starlette.responses import PlainTextResponse

from dovetail_serve.ingress.catalog import Catalog
from dovetail_serve.ingress.errors import ApiError
from dovetail_serve.ingress.http.routing import Endpoint, Routes
from dovetail_serve.ingress.metrics import replica_counts
from dovetail_serve.ingress.schema import ReplyObject


class Health(ReplyObject):
    status: Literal["ok"]


async def health(http: Request, model: str | None = None) -> Health:
    """With several models, one that can serve is enough, unless `model` names another."""
    catalog: Catalog = http.app.state.catalog
    models = [await asyncio.to_thread(catalog.find, model)] if model else catalog.models
    if not any(await asyncio.gather(*(each.poll() for each in models))):
        raise ApiError(503, "No engine replica can generate.", code="no_replica")
    return {"status": "ok"}


class _MergedRegistries(Collector):
    """Merges the families of several registries, since a page may name each family only once."""

    def __init__(self, registries: Iterable[Iterable[Metric]]) -> None:
        self._families: dict[str, Metric] = {}
        for family in (family for registry in registries for family in registry):
            empty = Metric(family.name, family.documentation, family.type)
            merged = self._families.setdefault(family.name, empty)
            merged.samples += [s for s in family.samples if not s.name.endswith("_created")]

    def collect(self) -> Iterable[Metric]:
        return self._families.values()


async def metrics(http: Request) -> PlainTextResponse:
    models = http.app.state.catalog.models
    ingresses, *engines = await asyncio.gather(
        http.app.state.ingress_metrics(), *(model.feeds.ask_all("metrics") for model in models)
    )
    counts = (
        replica_counts(m.settings, len(replicas))
        for m, replicas in zip(models, engines, strict=True)
    )
    page = generate_latest(_MergedRegistries([*itertools.chain(*engines), *ingresses, *counts]))
    return PlainTextResponse(page, media_type="text/plain; version=0.0.4")


_HEALTH_FAILURES = (404, 503)
_PING = "The same as /health, at the path that vLLM and SageMaker use"

routes = Routes()
routes.without_body(
    Endpoint("/health", "getHealth", "Say whether a replica can serve", takes_model=True),
    health,
    failures=_HEALTH_FAILURES,
)
routes.without_body(
    Endpoint("/ping", "getPing", _PING, takes_model=True), health, failures=_HEALTH_FAILURES
)
routes.without_body(
    Endpoint("/ping", "postPing", _PING, takes_model=True),
    health,
    failures=_HEALTH_FAILURES,
    method="post",
)
routes.without_body(
    Endpoint("/metrics", "getMetrics", "Prometheus metrics, for all replicas"), metrics
)
