"""`/v1/models`."""

from typing import Literal

from fastapi import Request

from dovetail_serve.ingress.http.paths import tidy
from dovetail_serve.ingress.schema import ReplyObject
from dovetail_serve.ingress.service import Service


class ModelCard(ReplyObject):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    max_model_len: int


class ModelList(ReplyObject):
    object: Literal["list"]
    data: list[ModelCard]


def _model_card(service: Service, name: str) -> ModelCard:
    return {
        "id": name,
        "object": "model",
        "created": service.started_at,
        "owned_by": "dovetail",
        "max_model_len": service.max_model_len,
    }


async def list_models(http: Request) -> ModelList:
    service: Service = http.app.state.service
    await service.count_healthy_engines()
    names = service.settings.model_names
    return {"object": "list", "data": [_model_card(service, name) for name in names]}


async def get_model(http: Request, name: str) -> ModelCard:
    service: Service = http.app.state.service
    # A name may be a folder's path, whose stray slashes do not survive routing.
    names = [served for served in service.settings.model_names if tidy(served) == tidy(name)]
    return _model_card(service, names[0] if names else service.model_name(name))
