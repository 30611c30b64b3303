"""What each deployment asks of the cluster."""

import dataclasses
import logging
import math
from collections.abc import Sequence
from typing import Any

import ray

from dovetail_engine.protocol.options import EngineOptions
from dovetail_serve.cluster import ray_compat
from dovetail_serve.settings import Settings, SettingsError

log = logging.getLogger(__name__)

INGRESS = {"num_cpus": 0, "resources": {ray_compat.HEAD_NODE_RESOURCE: 0.001}}
"""The ingress runs on the head node, so that losing an engine's node cuts no stream."""


def resolve_devices(each: Sequence[Settings], cluster_can_grow: bool) -> list[Settings]:
    """Settle `device` and `num_gpus` from what the cluster advertises, not from this node."""
    advertised = ray.cluster_resources()
    each = [_with_device(settings, advertised.get("GPU", 0)) for settings in each]
    share = _gpu_share(each, advertised.get("GPU", 0))
    each = [
        s.model_copy(update={"num_gpus": share * (s.device == "cuda")}) if s.num_gpus is None else s
        for s in each
    ]
    for name, setting in [("GPU", "num_gpus"), ("CPU", "num_cpus")]:
        needed = round(sum(getattr(s, setting) * _least_actors(s) for s in each), 6)
        if needed > (there := advertised.get(name, 0)):
            shortage = f"The replicas need {needed:g} {name}, but Ray finds {there:g}."
            if not cluster_can_grow:
                raise SettingsError(f"{shortage} See num_gpus, num_cpus, stages and min_replicas.")
            log.warning("%s They will wait for the cluster to grow.", shortage)
    return each


def _with_device(settings: Settings, gpus: float) -> Settings:
    if settings.device != "auto":
        return settings
    has_gpu = gpus if settings.num_gpus is None else settings.num_gpus
    return settings.model_copy(update={"device": "cuda" if has_gpu else "cpu"})


def _least_actors(settings: Settings) -> int:
    return settings.stages * max(settings.min_replicas, 1)


def _gpu_share(each: Sequence[Settings], gpus: float) -> float:
    """The default of `num_gpus`. Several models share the GPUs if there is not one for each."""
    spare = gpus - sum((s.num_gpus or 0) * _least_actors(s) for s in each)
    actors = sum(_least_actors(s) for s in each if s.num_gpus is None and s.device == "cuda")
    if len(each) == 1 or spare <= 0 or actors <= spare:
        return 1.0
    places = math.ceil(actors / int(spare)) if spare >= 1 else actors / spare
    return math.floor(round(100 / places, 6)) / 100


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
