"""What each deployment asks of the cluster."""

import dataclasses
import logging
from typing import Any

import ray

from dovetail_engine.protocol.options import EngineOptions
from dovetail_serve.cluster import ray_compat
from dovetail_serve.settings import Settings, SettingsError

log = logging.getLogger(__name__)

INGRESS = {"num_cpus": 0, "resources": {ray_compat.HEAD_NODE_RESOURCE: 0.001}}
"""The ingress runs on the head node, so that losing an engine's node cuts no stream."""


def resolve_device(settings: Settings, cluster_can_grow: bool) -> Settings:
    """Settle `device` and `num_gpus` from what the cluster advertises, not from this node."""
    advertised = ray.cluster_resources()
    device = settings.device
    if device == "auto":
        has_gpu = advertised.get("GPU", 0) if settings.num_gpus is None else settings.num_gpus
        device = "cuda" if has_gpu else "cpu"
    gpus = float(device == "cuda") if settings.num_gpus is None else settings.num_gpus
    for name, each in [("GPU", gpus), ("CPU", settings.num_cpus)]:
        needed = each * settings.stages * max(settings.min_replicas, 1)
        there = advertised.get(name, 0)
        if needed > there:
            shortage = f"The replicas need {needed:g} {name}, but Ray finds {there:g}."
            if not cluster_can_grow:
                raise SettingsError(f"{shortage} See num_gpus, num_cpus, stages and min_replicas.")
            log.warning("%s They will wait for the cluster to grow.", shortage)
    return settings.model_copy(update={"device": device, "num_gpus": gpus})


def engine_resources(settings: Settings) -> dict[str, Any]:
    return {"num_cpus": settings.num_cpus, "num_gpus": settings.num_gpus}


def has_room_for_an_engine(settings: Settings) -> bool:
    """Tell whether the nodes that are running now could take every stage of one more replica."""
    asked = {"CPU": settings.num_cpus, "GPU": settings.num_gpus}
    needs = {name: amount for name, amount in asked.items() if amount}
    if not needs:
        return True
    nodes = ray_compat.free_resources_by_node()
    places = sum(min(free.get(name, 0) // needs[name] for name in needs) for free in nodes)
    return places >= settings.stages


def stage_bundles(settings: Settings) -> dict[str, Any]:
    """Ask for one bundle for each stage. GPU stages are packed, and CPU stages are spread."""
    if settings.stages == 1:
        return {}
    bundle = {"CPU": settings.num_cpus or 0.001}  # A bundle must ask for something.
    bundle |= {"GPU": settings.num_gpus} if settings.num_gpus else {}
    return {
        "placement_group_bundles": [dict(bundle) for _ in range(settings.stages)],
        "placement_group_strategy": "PACK" if settings.num_gpus else "SPREAD",
    }


def engine_options(settings: Settings) -> EngineOptions:
    """Give the options of a replica or stage on this node, with its share of cores and GPU."""
    share = settings.gpu_memory_utilization
    if settings.num_gpus and settings.num_gpus < 1:
        # Ray puts other work on the rest of the GPU, and does not divide its memory.
        share = min(share, EngineOptions.gpu_memory_utilization * settings.num_gpus)
    return dataclasses.replace(
        settings.engine_options(), threads=settings.local_threads(), gpu_memory_utilization=share
    )
