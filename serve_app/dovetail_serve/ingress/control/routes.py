"""vLLM's control routes, with prime-rl's and SGLang's for whole weights."""

import asyncio
from collections.abc import Coroutine
from typing import Any, TypeVar

from dovetail_engine.loader.updates import NamedTensors
from dovetail_serve.cluster.training.state import PublishedWeights
from dovetail_serve.ingress.catalog import Catalog
from dovetail_serve.ingress.control import wire
from dovetail_serve.ingress.control.controller import Controller
from dovetail_serve.ingress.http.routing import Endpoint, Routes

T = TypeVar("T")

_unfinished: set[asyncio.Task[Any]] = set()


async def _to_the_end(work: Coroutine[Any, Any, T]) -> T:
    """A caller that leaves does not stop a change half way, while threads still use its files."""
    task = asyncio.create_task(work)
    _unfinished.add(task)
    task.add_done_callback(_unfinished.discard)
    return await asyncio.shield(task)


async def _controller(catalog: Catalog, fields: wire.ControlFields) -> Controller:
    return await asyncio.to_thread(Controller, catalog, fields.model)


async def _fingerprint(controller: Controller, weights: PublishedWeights) -> str | None:
    """That of these weights, if a replica has them."""
    for status in await controller.model.poll():
        if weights.digest in ("", status.parts["weights"]):
            return controller.model.open().processor.fingerprint(status.parts)
    return None


async def update(
    catalog: Catalog, fields: wire.VersionedFields, weights: str | NamedTensors, param: str
) -> wire.WeightsUpdated:
    controller = await _controller(catalog, fields)
    published = await _to_the_end(controller.update_weights(weights, fields.weight_version, param))
    return {
        "success": True,
        "message": "Every replica has the weights.",
        "weight_version": published.version,
        "system_fingerprint": await _fingerprint(controller, published),
        "num_paused_requests": 0,
    }


async def update_weights(catalog: Catalog, body: wire.UpdateWeightsBody) -> wire.WeightsUpdated:
    return await update(catalog, body, body.weight_dir, "weight_dir")


async def update_from_disk(catalog: Catalog, body: wire.UpdateFromDiskBody) -> wire.WeightsUpdated:
    return await update(catalog, body, body.model_path, "model_path")


async def weight_info(catalog: Catalog, query: wire.ControlFields) -> wire.WeightInfo:
    controller = await _controller(catalog, query)
    published = (await controller.state()).weights
    return {
        "weight_version": published.version,
        "system_fingerprint": await _fingerprint(controller, published),
    }


async def load_adapter(catalog: Catalog, body: wire.LoadAdapterBody) -> wire.ControlDone:
    controller = await _controller(catalog, body)
    await _to_the_end(controller.load_adapter(body.lora_name, body.lora_path, body.load_inplace))
    return {"success": True}


async def unload_adapter(catalog: Catalog, body: wire.UnloadAdapterBody) -> wire.ControlDone:
    controller = await _controller(catalog, body)
    await _to_the_end(controller.unload_adapter(body.lora_name))
    return {"success": True}


async def pause(catalog: Catalog, query: wire.PauseQuery) -> wire.PauseStatus:
    mode = "wait" if query.wait_for_inflight_requests else query.mode
    controller = await _controller(catalog, query)
    await _to_the_end(controller.pause(mode, query.clear_cache))
    return {"status": "paused"}


async def resume(catalog: Catalog, query: wire.ControlFields) -> wire.PauseStatus:
    controller = await _controller(catalog, query)
    await _to_the_end(controller.resume())
    return {"status": "resumed"}


async def is_paused(catalog: Catalog, query: wire.ControlFields) -> wire.IsPaused:
    controller = await _controller(catalog, query)
    return {"is_paused": (await controller.state()).pause is not None}


async def reset_prefix_cache(catalog: Catalog, query: wire.ResetQuery) -> wire.ControlDone:
    controller = await _controller(catalog, query)
    await controller.reset_caches(query.reset_running_requests)
    return {"success": True}


async def world_size(catalog: Catalog, query: wire.ControlFields) -> wire.WorldSize:
    settings = (await _controller(catalog, query)).model.settings
    return {"world_size": settings.stages * settings.tensor_parallel_size}


async def server_info(catalog: Catalog, query: wire.ControlFields) -> wire.ServerInfo:
    model = (await _controller(catalog, query)).model
    await model.poll()
    service = model.open()
    settings = model.settings
    dtype = (service.engine_parts or {}).get("dtype")
    return {
        "vllm_config": {
            "model_config": {
                "model": settings.model_names[0],
                "dtype": dtype and f"torch.{dtype}",
                "max_model_len": service.processor.max_model_len,
                "quantization": settings.quantize or service.quantisation,
                "logprobs_mode": settings.logprobs_mode,
                "return_sampling_mask": settings.return_sampling_mask,
            },
            "lora_config": {
                "max_lora_rank": settings.max_lora_rank,
                "max_loras": settings.max_loras,
            },
            "parallel_config": {
                "tensor_parallel_size": settings.tensor_parallel_size,
                "pipeline_parallel_size": settings.stages,
                "data_parallel_size": 1,
            },
            "weight_transfer_config": None,
        }
    }


_ADAPTER = {"lora_name": "policy", "lora_path": "adapters/step-1"}

routes = Routes()
routes.control(
    Endpoint("/update_weights", "updateWeights", "Take new weights", {"weight_dir": "step-1"}),
    update_weights,
)
routes.control(
    Endpoint(
        "/update_weights_from_disk",
        "updateWeightsFromDisk",
        "The same as /update_weights, in SGLang's words",
        {"model_path": "step-1"},
    ),
    update_from_disk,
)
routes.control(
    Endpoint("/weight_info", "getWeightInfo", "Give the weights' version"), weight_info, "get"
)
for path, name in [("/v1/load_lora_adapter", "loadLora"), ("/load_lora_adapter", "loadLoraBare")]:
    routes.control(Endpoint(path, name, "Serve an adapter under a name", _ADAPTER), load_adapter)
routes.control(
    Endpoint("/v1/unload_lora_adapter", "unloadLora", "Drop an adapter", {"lora_name": "policy"}),
    unload_adapter,
)
routes.control(Endpoint("/pause", "pause", "Stop generating"), pause)
routes.control(Endpoint("/resume", "resume", "End a pause"), resume)
routes.control(Endpoint("/is_paused", "isPaused", "Say whether it is paused"), is_paused, "get")
routes.control(
    Endpoint("/reset_prefix_cache", "resetPrefixCache", "Empty the prefix and replay caches"),
    reset_prefix_cache,
)
routes.control(
    Endpoint("/get_world_size", "getWorldSize", "Count a replica's workers"), world_size, "get"
)
routes.control(
    Endpoint("/server_info", "getServerInfo", "Give the settings that trainers read"),
    server_info,
    "get",
)
