"""`/health`, `/metrics` and `/v1/models`."""

import asyncio
from collections.abc import Iterable
from typing import Any

from fastapi import APIRouter, Request, Response
from prometheus_client import Metric, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from dovetail_serve.ingress.errors import ApiError
from dovetail_serve.ingress.service import Service

router = APIRouter()


@router.get("/health")
async def health(http: Request) -> dict[str, str]:
    if not await http.app.state.service.count_healthy_engines():
        raise ApiError(503, "No engine replica can generate.", code="no_replica")
    return {"status": "ok"}


class _Merged(Collector):
    """Several registries as one: a page may name each family only once."""

    def __init__(self, registries: Iterable[Iterable[Metric]]) -> None:
        self._families: dict[str, Metric] = {}
        for family in (family for registry in registries for family in registry):
            empty = Metric(family.name, family.documentation, family.type)
            merged = self._families.setdefault(family.name, empty)
            merged.samples += [s for s in family.samples if not s.name.endswith("_created")]

    def collect(self) -> Iterable[Metric]:
        return self._families.values()


@router.get("/metrics")
async def metrics(http: Request) -> Response:
    service: Service = http.app.state.service
    engines, ingresses = await asyncio.gather(
        service.ask_engines("metrics"), service.ingress_metrics()
    )
    replicas = GaugeMetricFamily("dovetail_replicas", "Engine replicas.", labels=["model_name"])
    replicas.add_metric([service.settings.model_names[0]], len(engines))
    page = generate_latest(_Merged([*engines, *ingresses, [replicas]]))
    return Response(page, media_type="text/plain; version=0.0.4")


def _card(service: Service, name: str) -> dict[str, Any]:
    return {
        "id": name,
        "object": "model",
        "created": service.started_at,
        "owned_by": "dovetail",
        "max_model_len": service.max_model_len,
    }


@router.get("/v1/models")
async def list_models(http: Request) -> dict[str, Any]:
    service: Service = http.app.state.service
    await service.count_healthy_engines()
    return {"object": "list", "data": [_card(service, n) for n in service.settings.model_names]}


@router.get("/v1/models/{name:path}")
async def get_model(http: Request, name: str) -> dict[str, Any]:
    service: Service = http.app.state.service
    return _card(service, service.model_name(name))
