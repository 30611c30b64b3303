"""`/v1/models` and `/version`."""

import asyncio
import contextlib
from collections.abc import Iterator
from importlib import metadata
from typing import Literal

from fastapi import Request

from dovetail_engine.protocol.errors import RequestError
from dovetail_engine.protocol.fingerprint import system_fingerprint
from dovetail_engine.protocol.lora import ADAPTER_CHANGING
from dovetail_engine.protocol.pooling import Task
from dovetail_serve.cluster.messages import IMAGES_PART, ModelState
from dovetail_serve.ingress.catalog import Catalog, ServedModel
from dovetail_serve.ingress.errors import ApiError
from dovetail_serve.ingress.http.paths import tidy
from dovetail_serve.ingress.schema import ReplyObject


class ModelCard(ReplyObject):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    parent: str | None
    """For a LoRA adapter, its base model."""
    task: Task | None
    """Like max_model_len, this is null if the model's files cannot be read."""
    can_chat: bool
    """False for a model that embeds or scores, has no chat template, or has failed to load."""
    input_modalities: list[Literal["text", "image"]]
    max_model_len: int | None
    system_fingerprint: str | None
    """This is null until a replica has loaded, and while replicas differ."""
    image_fingerprint: str | None
    """The system_fingerprint of answers to prompts with images, if the model takes any."""


class ModelList(ReplyObject):
    object: Literal["list"]
    data: list[ModelCard]


class ModelVersion(ReplyObject):
    id: str
    system_fingerprint: str | None
    parts: dict[str, str] | None
    """All that the fingerprint is a hash of."""
    image_fingerprint: str | None
    """The system_fingerprint of answers to prompts with images, if the model takes any."""
    image_parts: dict[str, str] | None


class Version(ReplyObject):
    version: str
    models: list[ModelVersion]


def _names(catalog: Catalog) -> Iterator[tuple[ServedModel, str]]:
    """The models come before the adapters. An adapter whose name is taken is left out."""
    yield from ((model, name) for model in catalog.models for name in model.settings.model_names)
    for model in catalog.models:
        for name in model.service.processor.adapters.names() if model.service else ():
            with contextlib.suppress(ApiError, RequestError):
                if catalog.find(name) is model and name not in model.settings.model_names:
                    yield model, name


def _version(model: ServedModel, name: str) -> ModelVersion:
    """This reads an adapter that it has not seen before."""
    parts = None
    image_parts = None
    if (service := model.service) and service.engine_parts:
        with contextlib.suppress(ApiError, RequestError):
            processor = service.processor_for(name)
            parts = dict(processor.fingerprint_parts(service.engine_parts))
            if processor.takes_images and IMAGES_PART in service.engine_parts:
                image_parts = dict(processor.fingerprint_parts(service.engine_parts, images=True))
    return {
        "id": name,
        "system_fingerprint": system_fingerprint(parts) if parts else None,
        "parts": parts,
        "image_fingerprint": system_fingerprint(image_parts) if image_parts else None,
        "image_parts": image_parts,
    }


def _has_template(model: ServedModel, name: str) -> bool:
    if not (service := model.service):
        return False
    try:
        return bool(service.processor_for(name).template.source)
    except (ApiError, RequestError) as error:
        # A chat waits for an adapter that is being read or written, so that one is not unreadable.
        return error.code == ADAPTER_CHANGING and bool(service.processor.template.source)


def _card(catalog: Catalog, model: ServedModel, name: str, state: ModelState) -> ModelCard:
    service = model.service
    model_names = model.settings.model_names
    takes_images = service is not None and service.processor.takes_images
    versioned = _version(model, name)
    return {
        "id": name,
        "object": "model",
        "created": catalog.started_at,
        "owned_by": "dovetail",
        "parent": None if name in model_names else model_names[0],
        "task": service.processor.task if service else None,
        "can_chat": state.task == "generate" and _has_template(model, name),
        "input_modalities": ["text", "image"] if takes_images else ["text"],
        "max_model_len": service.processor.max_model_len if service else None,
        "system_fingerprint": versioned["system_fingerprint"],
        "image_fingerprint": versioned["image_fingerprint"],
    }


async def _poll(catalog: Catalog) -> dict[ServedModel, ModelState]:
    """Bring each model's window and fingerprint up to date, and give its state."""
    polls = asyncio.gather(*(model.poll() for model in catalog.models))
    states = asyncio.gather(*(model.state() for model in catalog.models))
    await asyncio.gather(polls, states)
    return dict(zip(catalog.models, states.result(), strict=True))


async def list_models(http: Request) -> ModelList:
    catalog: Catalog = http.app.state.catalog
    states = await _poll(catalog)
    cards = (_card(catalog, model, name, states[model]) for model, name in _names(catalog))
    return {"object": "list", "data": await asyncio.to_thread(lambda: [*cards])}


async def get_model(http: Request, name: str) -> ModelCard:
    catalog: Catalog = http.app.state.catalog
    states = await _poll(catalog)
    # A name may be a folder's path, whose stray slashes do not survive routing.
    served = (each for model in catalog.models for each in model.settings.model_names)
    name = next((each for each in served if tidy(each) == tidy(name)), name)
    model = await asyncio.to_thread(catalog.find, name)
    return await asyncio.to_thread(_card, catalog, model, name, states[model])


async def model_versions(catalog: Catalog) -> list[ModelVersion]:
    await asyncio.gather(*(model.poll() for model in catalog.models))
    return await asyncio.to_thread(
        lambda: [_version(model, name) for model, name in _names(catalog)]
    )


async def version(http: Request) -> Version:
    models = await model_versions(http.app.state.catalog)
    return {"version": metadata.version("dovetail-serve"), "models": models}
