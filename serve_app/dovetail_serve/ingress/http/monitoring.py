"""`/health` and `/metrics`."""

import asyncio
from collections.abc import Iterable
from typing import Literal

from fastapi import Request
from prometheus_client import Metric, generate_latest
from prometheus_client.registry import Collector
from starlette.responses import PlainTextResponse

from dovetail_serve.ingress.errors import ApiError
from dovetail_serve.ingress.http.routing import Endpoint, Routes
from dovetail_serve.ingress.metrics import replica_counts
from dovetail_serve.ingress.schema import ReplyObject
from dovetail_serve.ingress.service import Service


class Health(ReplyObject):
    status: Literal["ok"]


async def health(http: Request) -> Health:
    if not await http.app.state.service.count_healthy_engines():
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
    service: Service = http.app.state.service
    engines, ingresses = await asyncio.gather(
        service.ask_engines("metrics"), service.ingress_metrics()
    )
    counts = replica_counts(service.settings, len(engines))
    page = generate_latest(_MergedRegistries([*engines, *ingresses, counts]))
    return PlainTextResponse(page, media_type="text/plain; version=0.0.4")


routes = Routes()
routes.get(Endpoint("/health", "getHealth", "Say whether a replica can generate"), health, (503,))
routes.get(Endpoint("/metrics", "getMetrics", "Prometheus metrics, for all replicas"), metrics)
