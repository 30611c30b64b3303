"""Trying an edit of a running application before Serve is told of it.

Serve replaces each deployment on its own. If one model's new engines failed, it would still replace
the ingress, which could then not use that model's old engines. An error in the application's
builder comes before all that, and leaves everything as it was.
"""

import asyncio
import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import ray
from ray import serve
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import (
    NodeAffinitySchedulingStrategy,
    PlacementGroupSchedulingStrategy,
)

from dovetail_engine.protocol.errors import ModelError
from dovetail_serve.cluster import placement, ray_compat
from dovetail_serve.cluster.broadcast import ask_all
from dovetail_serve.cluster.replica import load_replica
from dovetail_serve.settings import Settings

_ROOM_WAIT_S = 10
_NODE_WAIT_S = 1200


class EditError(ModelError, RayServeException):
    """Serve reports its own kind of error as it is. For any other, it runs the builder again."""


@dataclass(frozen=True)
class Edit:
    application: str
    may_add_nodes: frozenset[str] = frozenset()
    """The deployments whose updates wait for a new node, by their `max_surge_percent`."""


def find_edit(args: Mapping[str, Any]) -> Edit | None:
    """Find the running application that the builder's result will replace, if there is one."""
    candidates = []
    if name := ray_compat.serve_run_flags().get("name"):
        candidates.append(Edit(name))
    elif ray_compat.in_worker():
        for config in ray_compat.application_configs():
            if config.args == args:
                overrides = (own.model_dump(exclude_unset=True) for own in config.deployments)
                surging = (own["name"] for own in overrides if own.get("max_surge_percent"))
                candidates.append(Edit(config.name, frozenset(surging)))
    return next((edit for edit in candidates if _handle(edit.application, "Ingress")), None)


def check(edit: Edit, engines: Mapping[str, Settings]) -> None:
    """Raise if a model would not load. `engines` has each deployment's new settings, by its name.

    A model that is already broken does not hold up an edit of the others.
    """
    for deployment, settings in engines.items():
        wait_s = _NODE_WAIT_S if deployment in edit.may_add_nodes else _ROOM_WAIT_S
        cause = _failure(_load_processor, settings, **placement.INGRESS)
        cause = cause or _engine_failure(settings, wait_s)
        if cause and not asyncio.run(_is_broken(edit.application, deployment)):
            name = settings.model_names[0]
            raise EditError(f"Nothing was changed, because {name} fails to load: {cause}")


def running_runs(edit: Edit) -> list[str]:
    """Give the runs that trainers have with the application's models."""
    ingresses = _handle(edit.application, "Ingress")
    return asyncio.run(_ask_for_runs(ingresses)) if ingresses else []


async def _ask_for_runs(ingresses: DeploymentHandle) -> list[str]:
    """An ingress that Serve has given up on does not hold up the edit that would mend it."""
    replies = await ask_all(ingresses, "runs", _ROOM_WAIT_S)
    if not (replies or ray_compat.is_unavailable(ingresses)):
        raise EditError(
            "Nothing was changed, because the ingress does not say which weights trainers have "
            "sent. Try again once it is healthy."
        )
    return [run for runs in replies for run in runs]


def _handle(application: str, deployment: str) -> DeploymentHandle | None:
    try:
        return serve.get_deployment_handle(deployment, application)
    except (KeyError, RayServeException):  # The second says that Serve is not running.
        return None


async def _is_broken(application: str, deployment: str) -> bool:
    engines = _handle(application, deployment)
    if engines is None:
        return False
    reports = await ask_all(engines, "load_report", _ROOM_WAIT_S)
    if not reports:
        return ray_compat.is_unavailable(engines)
    return all(report.failure for report in reports)


def _engine_failure(settings: Settings, wait_s: float) -> str | None:
    """Load an engine beside the old ones. With no room for one, only its files can be read."""
    with _reserved(settings) as group:
        if group.wait(wait_s):
            beside = PlacementGroupSchedulingStrategy(group, 0)
            resources = placement.engine_resources(settings)
            return _failure(_load_engine, settings, scheduling_strategy=beside, **resources)
    if node := placement.node_for_an_engine(settings):
        there = NodeAffinitySchedulingStrategy(node, soft=False)
        return _failure(_open_weights, settings, scheduling_strategy=there, num_cpus=0)
    return None


@contextlib.contextmanager
def _reserved(settings: Settings) -> Iterator[PlacementGroup]:
    bundles = placement.replica_bundles(settings)
    group = ray.util.placement_group(bundles, placement.bundle_strategy(settings))
    try:
        yield group
    finally:
        ray.util.remove_placement_group(group)


def _failure(load: Callable[[Settings], None], settings: Settings, **options: Any) -> str | None:
    """Run `load` in a process that ends with it, and give the cause if it fails."""

    def attempt() -> str | None:
        try:
            load(settings)
        except ModelError as error:
            return str(error)
        return None

    task = ray.remote(max_calls=1, max_retries=0)(attempt)
    try:
        return ray.get(task.options(**options).remote())
    except ray.exceptions.RayError as error:
        return str(error)


def _load_processor(settings: Settings) -> None:
    from dovetail_engine.inputs.processor import InputProcessor
    from dovetail_engine.loader.checkpoint import Checkpoint

    checkpoint = Checkpoint(settings.model, settings.revision, settings.chat_template)
    InputProcessor.load(checkpoint, settings.engine_options()).warm_up()


def _load_engine(settings: Settings) -> None:
    load_replica(settings, "trial")


def _open_weights(settings: Settings) -> None:
    from dovetail_engine.loader.checkpoint import Checkpoint

    Checkpoint(settings.model, settings.revision).open_weights()
