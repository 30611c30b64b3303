"""Fits the description's examples to the models of this server, so that each runs as it stands."""

import asyncio
import copy

from dovetail_serve.ingress.catalog import Catalog, ServedModel
from dovetail_serve.ingress.schema import Json

USES = "x-model-uses"
"""An operation's key for the kinds of model that can answer it: tasks, `CHAT` or `TRAIN`."""

UNSERVED = "x-unserved"
"""An operation has this key if no model of this server can answer it."""

CHAT = "chat"
TRAIN = "train"

_PURPOSES = {
    CHAT: "chats",
    TRAIN: "training, which needs weight_update_dir",
    "generate": "generating text",
    "embed": "embeddings",
    "score": "reranking",
}


async def _uses(model: ServedModel) -> set[str]:
    task = (await model.state()).task
    if task is None or model.service is None:
        return set()
    chats = task == "generate" and model.service.processor.template.source
    uses: set[str] = {task, CHAT} if chats else {task}
    return {*uses, TRAIN} if model.settings.run else uses


def _name_model(operation: Json, name: str) -> None:
    if body := operation.get("requestBody"):
        content = body["content"]["application/json"]
        content["example"] = {"model": name} | content["example"]
    for parameter in operation.get("parameters", ()):
        if parameter["name"] in ("model", "name"):
            parameter["example"] = name


def _mark_unserved(operation: Json) -> None:
    if body := operation.get("requestBody"):
        del body["content"]["application/json"]["example"]
    purposes = " or ".join(_PURPOSES[use] for use in operation[USES])
    notice = f"**This server has no model for {purposes}, so this route cannot be tried here.**"
    operation["description"] = f"{notice}\n\n{operation.get('description', '')}".strip()
    operation[UNSERVED] = True


async def with_examples(description: Json, catalog: Catalog) -> Json:
    """Each example names the first model that can answer it. A route that has none says so."""
    uses = await asyncio.gather(*map(_uses, catalog.models))
    names = [model.settings.model_names[0] for model in catalog.models]
    served = {name: model_uses for name, model_uses in zip(names, uses, strict=True) if model_uses}
    paths = copy.deepcopy(description["paths"])
    for operation in (each for methods in paths.values() for each in methods.values()):
        if USES not in operation:
            _name_model(operation, next(iter(served), names[0]))
        elif able := [name for use in operation[USES] for name in served if use in served[name]]:
            _name_model(operation, able[0])
        else:
            _mark_unserved(operation)
    return description | {"paths": paths}
