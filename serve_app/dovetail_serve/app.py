"""The Serve application: an ingress in front of each model's engine replicas.

Ray reads its variables when it is imported, so only the functions here import it.
"""

import os
import re
from typing import TYPE_CHECKING, Any

from dovetail_engine.protocol.errors import ModelError
from dovetail_serve.settings import Settings, SettingsError, load_settings

if TYPE_CHECKING:
    from ray.serve import Application

    from dovetail_serve.edits import Edit

# Serve's own limit would queue requests where no one sees them. The engines bound their queues.
_UNLIMITED = 1_000_000
_SURGE_PERCENT = 25


def app(args: dict[str, Any]) -> "Application":
    """The builder for `serve run` and for a Serve YAML. `args` are settings."""
    from dovetail_serve import edits
    from dovetail_serve.cluster import joining, ray_compat

    try:
        settings = load_settings(args)
        joining.connect()
        if ray_compat.in_worker():
            settings = _for_a_serve_yaml(settings, args)
        else:
            _prepare_serve(settings, args)
        return build(settings, private_cluster=False, edit=edits.find_edit(args))
    except (SettingsError, ModelError) as error:
        # Under --reload, `serve run` logs an error and goes on with the old application.
        if joining.under_serve_run() and not ray_compat.serve_run_flags().get("reload"):
            raise SystemExit(f"dovetail: {error}") from None
        raise


def _for_a_serve_yaml(settings: Settings, args: dict[str, Any]) -> Settings:
    """Serve is running already, with the host and port of the file's `http_options`."""
    from dovetail_serve.cluster import joining

    if args.keys() & {"host", "port"}:
        raise SettingsError("In a Serve YAML, host and port go under http_options, not under args.")
    if settings.api_key is None and (key := joining.key_of_the_head()):
        settings = settings.model_copy(update={"api_key": key})
    if "host" in settings.model_fields_set:
        joining.refuse_if_exposed(settings)
    return settings


def _prepare_serve(settings: Settings, args: dict[str, Any]) -> None:
    """Start Serve at the settings' address, if its own default would be another."""
    from dovetail_serve.cluster import joining, ray_compat

    given = set(args)
    if joining.under_serve_run():
        given = settings.model_fields_set  # The variables too are from the user's own shell.
        joining.check_model(settings)
    # Behind HAProxy, Serve's default is all interfaces.
    if given & {"host", "port"} or ray_compat.behind_haproxy(os.environ):
        joining.listen_on(settings.host, settings.port)
    joining.refuse_if_exposed(settings)


def build(settings: Settings, private_cluster: bool, edit: "Edit | None" = None) -> "Application":
    """Build the application. A private cluster cannot grow, so a shortage there is an error.

    With an `edit`, each model is loaded once first, and one that fails is an error.
    """
    from ray import serve

    from dovetail_engine.loader.files import pin_revision
    from dovetail_serve import edits
    from dovetail_serve.cluster import placement
    from dovetail_serve.cluster.training.state import with_run
    from dovetail_serve.ingress.answer import REPLICA_WAIT_S
    from dovetail_serve.ingress.deployment import Ingress

    each = placement.resolve_devices(settings.each_model(), not private_cluster)
    trained = any(own.weight_update_dir for own in each)
    running = edits.running_runs(edit) if edit and trained else []
    # A run goes by the revision as it was written, so that a push to the hub does not end it.
    each = [with_run(own, running) for own in each]
    each = [
        own.model_copy(update={"revision": pin_revision(own.model, own.revision)}) for own in each
    ]
    names = _deployment_names(each) if settings.models else ["Engine"]
    by_name = dict(zip(names, each, strict=True))
    engines = [_engine(own, name, each, private_cluster) for name, own in by_name.items()]
    if edit:
        edits.check(edit, by_name)
    ingress = serve.deployment(
        name="Ingress",
        ray_actor_options=placement.INGRESS,
        num_replicas=settings.ingress_replicas,
        # It outlasts the engines, so that it can move their streams or end them with an error.
        graceful_shutdown_timeout_s=max(own.drain_timeout_s for own in each) + REPLICA_WAIT_S,
        # On a private cluster a second ingress could not have the port.
        max_surge_percent=0 if private_cluster else 100,
        **_shared_options(private_cluster),
    )
    return ingress(serve.ingress()(Ingress)).bind(each, *engines)


def _deployment_names(each: list[Settings]) -> list[str]:
    """A deployment is named after its model, so that it stays the same if `models` is reordered."""
    names = [
        "Engine-" + re.sub(r"[^\w.]+", "-", own.model_names[0], flags=re.ASCII) for own in each
    ]
    return [f"{name}-{i}" if name in names[:i] else name for i, name in enumerate(names)]


def _shared_options(private_cluster: bool) -> dict[str, Any]:
    from dovetail_serve.cluster.messages import FROZEN_S

    return {
        "max_ongoing_requests": _UNLIMITED,
        "max_constructor_retry_count": 1 if private_cluster else 3,
        "graceful_shutdown_wait_loop_s": 0.5,
        "health_check_period_s": 2,
        "health_check_timeout_s": FROZEN_S / 3,  # Serve acts on the third failure in a row.
        "logging_config": {"enable_access_log": False},
    }


def _engine(
    settings: Settings, name: str, each: list[Settings], private_cluster: bool
) -> "Application":
    from ray import serve

    from dovetail_serve.cluster import placement
    from dovetail_serve.cluster.replica import EngineReplica

    # In an update, a surge starts new replicas before old ones stop. With no room it would not end.
    surge = not private_cluster and placement.has_room_for_an_engine(settings, each)
    deployment = serve.deployment(
        name=name,
        ray_actor_options=placement.engine_resources(settings),
        graceful_shutdown_timeout_s=settings.drain_timeout_s,
        max_surge_percent=_SURGE_PERCENT if surge else 0,
        **_shared_options(private_cluster) | _scaling(settings) | placement.stage_bundles(settings),
    )
    return deployment(EngineReplica).bind(settings)


def _scaling(settings: Settings) -> dict[str, Any]:
    options: dict[str, Any] = {}
    if settings.max_replicas > 1:
        options["request_router_config"] = {
            "request_router_class": "dovetail_serve.cluster.routing:PrefixRouter",
            "request_routing_stats_period_s": 1,
        }
    if settings.min_replicas == settings.max_replicas:
        return options | {"num_replicas": settings.max_replicas}
    options["autoscaling_config"] = {
        "policy": {"policy_function": "dovetail_serve.cluster.autoscaling:follow_queue_depth"},
        "min_replicas": settings.min_replicas,
        "max_replicas": settings.max_replicas,
        # One starts even if none need stay, so that a model that cannot load is seen at once.
        # Otherwise this is left unset, because every update would reset the engines to it.
        "initial_replicas": None if settings.min_replicas else 1,
        "target_ongoing_requests": settings.target_queue_depth,
        "upscale_delay_s": settings.upscale_delay_s,
        "downscale_delay_s": settings.downscale_delay_s,
        "metrics_interval_s": 1,
        "look_back_period_s": 3,
    }
    return options
