"""What each deployment asks of the cluster."""

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from typing import Any

import ray

from dovetail_engine.protocol.options import EngineOptions
from dovetail_serve.cluster import gpu_packing, ray_compat
from dovetail_serve.settings import Settings, SettingsError

log = logging.getLogger(__name__)

INGRESS = {"num_cpus": 0, "resources": {ray_compat.HEAD_NODE_RESOURCE: 0.001}}
"""The ingress runs on the head node, so that losing an engine's node cuts no stream."""


def resolve_devices(each: Sequence[Settings], cluster_can_grow: bool) -> list[Settings]:
    """Settle `device` and `num_gpus` from what the cluster advertises, not from this node."""
    advertised = ray.cluster_resources()
    cards = int(advertised.get("GPU", 0))
    each = [_with_device(settings, cards) for settings in each]
    each = _with_share(each, _gpu_share(each, cards))
    if shortage := _shortage(each, advertised):
        if not cluster_can_grow:
            raise SettingsError(
                f"{shortage} See num_gpus, num_cpus, stages, tensor_parallel_size and min_replicas."
            )
        log.warning("%s They will wait for the cluster to grow.", shortage)
    return each


def _shortage(each: Sequence[Settings], advertised: Mapping[str, float]) -> str | None:
    for name, setting in [("GPU", "num_gpus"), ("CPU", "num_cpus")]:
        needed = round(sum(getattr(s, setting) * _least_actors(s) for s in each), 6)
        if needed > (there := advertised.get(name, 0)):
            return f"The replicas need {needed:g} {name}, but Ray finds {there:g}."
    cards = int(advertised.get("GPU", 0))
    models = _shares(each)
    if gpu_packing.fits(models, cards):
        return None
    listed = ", ".join(f"{share:g}" for shares in models for share in shares)
    shortage = (
        f"The GPU shares {listed} do not fit on {cards} GPUs, since each must be on one card."
    )
    if gpu_packing.fits(sorted(models, key=max, reverse=True), cards):
        return f"{shortage} They would if the models with the larger shares came first."
    return shortage


def _with_device(settings: Settings, gpus: float) -> Settings:
    if settings.device != "auto":
        return settings
    has_gpu = gpus if settings.num_gpus is None else settings.num_gpus
    return settings.model_copy(update={"device": "cuda" if has_gpu else "cpu"})


def _least_actors(settings: Settings) -> int:
    return settings.actors_per_replica * max(settings.min_replicas, 1)


def _with_share(each: Sequence[Settings], share: float) -> list[Settings]:
    """Give `share` of a GPU to the models on cuda that name none. A rank gets a whole one."""

    def default(settings: Settings) -> float:
        if settings.device != "cuda":
            return 0.0
        return 1.0 if settings.tensor_parallel_size > 1 else share

    return [
        settings.model_copy(update={"num_gpus": default(settings)})
        if settings.num_gpus is None
        else settings
        for settings in each
    ]


def _shares(each: Sequence[Settings]) -> list[gpu_packing.Shares]:
    return [[s.num_gpus] * _least_actors(s) for s in each if s.num_gpus]


def _gpu_share(each: Sequence[Settings], cards: int) -> float:
    """The default of `num_gpus`: the largest share, in hundredths, with which all models fit.

    It leaves room whichever replica Ray places first, unless the shares that were given do not.
    """
    if len(each) == 1:
        return 1.0
    candidates = [hundredths / 100 for hundredths in range(100, 0, -1)]
    for fits in (gpu_packing.fits_in_any_order, gpu_packing.fits):
        for share in candidates:
            if fits(_shares(_with_share(each, share)), cards):
                return share
    return 1.0


def engine_resources(settings: Settings) -> dict[str, Any]:
    return {"num_cpus": settings.num_cpus, "num_gpus": settings.num_gpus}


def has_room_for_an_engine(settings: Settings, each: Sequence[Settings]) -> bool:
    """Tell whether the nodes that are running now could take every actor of one more replica."""
    needs = _needs(settings)
    if not needs:
        return True
    if settings.num_gpus:  # Ray reports only the sum of what is free on a node's cards.
        cards = int(ray.cluster_resources().get("GPU", 0))
        another = [settings.num_gpus] * settings.actors_per_replica
        if not gpu_packing.fits([*_shares(each), another], cards):
            return False
    nodes = ray_compat.free_resources_by_node()
    places = sum(min(free.get(name, 0) // needs[name] for name in needs) for free in nodes)
    return places >= settings.actors_per_replica


def node_for_an_engine(settings: Settings) -> str | None:
    """Give the id of a node that is large enough for an engine, however busy it is."""
    needs = _needs(settings).items()
    for node in ray.nodes():
        if node["Alive"] and all(node["Resources"].get(name, 0) >= need for name, need in needs):
            return str(node["NodeID"])
    return None


def _needs(settings: Settings) -> dict[str, float]:
    asked = {"CPU": settings.num_cpus, "GPU": settings.num_gpus}
    return {name: amount for name, amount in asked.items() if amount}


def replica_bundles(settings: Settings) -> list[dict[str, float]]:
    """Give a bundle for each rank of each stage."""
    bundle = {"CPU": 0.001} | _needs(settings)  # A bundle must ask for something.
    return [dict(bundle) for _ in range(settings.actors_per_replica)]


def bundles_by_stage(settings: Settings) -> list[list[int]]:
    """In a replica: the bundles of each stage's ranks, which share a node where they can."""
    size = settings.tensor_parallel_size
    bundles = list(range(settings.actors_per_replica))
    if size > 1 and settings.stages > 1:
        group = ray.util.get_current_placement_group()
        nodes = ray.util.placement_group_table(group)["bundles_to_node_id"]
        bundles.sort(key=lambda bundle: (nodes[bundle] != nodes[0], nodes[bundle]))
    return [bundles[first : first + size] for first in range(0, len(bundles), size)]


def bundle_strategy(settings: Settings) -> str:
    """Ranks and GPU stages are packed onto few nodes. CPU stages alone are spread out."""
    return "PACK" if settings.num_gpus or settings.tensor_parallel_size > 1 else "SPREAD"


def stage_bundles(settings: Settings) -> dict[str, Any]:
    """Give the deployment's options for its stages and ranks."""
    if settings.actors_per_replica == 1:
        return {}
    return {
        "placement_group_bundles": replica_bundles(settings),
        "placement_group_strategy": bundle_strategy(settings),
    }


def engine_options(settings: Settings) -> EngineOptions:
    """Give the options of a replica's actor on this node, with its share of cores and GPU."""
    share = settings.gpu_memory_utilization
    if settings.num_gpus and settings.num_gpus < 1:
        # Ray puts other work on the rest of the GPU, and does not divide its memory.
        share = min(share, EngineOptions.gpu_memory_utilization * settings.num_gpus)
    return dataclasses.replace(
        settings.engine_options(), threads=settings.engine_threads(), gpu_memory_utilization=share
    )
