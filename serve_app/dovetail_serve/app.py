"""The Serve application: an ingress in front of engine replicas.

Ray reads its variables when it is imported, so only the functions here import it.
"""

from typing import TYPE_CHECKING, Any

from dovetail_serve.settings import Settings, SettingsError, load_settings

if TYPE_CHECKING:
    from ray.serve import Application

# Serve's own limit would queue requests where no one sees them. The engines bound their queues.
_UNLIMITED = 1_000_000


def app(args: dict[str, Any]) -> "Application":
    """The builder for `serve run` and for a Serve YAML. `args` are settings."""
    from dovetail_serve.cluster import joining

    try:
        settings = load_settings(args)
    except SettingsError as error:
        if joining.under_serve_run():
            raise SystemExit(f"dovetail: {error}") from None
        raise
    joining.connect()
    if args.keys() & {"host", "port"}:
        joining.listen_on(settings.host, settings.port)
    return build(settings, private_cluster=False)


def build(settings: Settings, private_cluster: bool) -> "Application":
    """Build the application. A private cluster cannot grow, so a shortage there is an error."""
    from ray import serve

    from dovetail_engine.loader.files import pin_revision
    from dovetail_serve.cluster import placement
    from dovetail_serve.cluster.replica import EngineReplica
    from dovetail_serve.ingress.deployment import Ingress

    settings = placement.resolve_device(settings, cluster_can_grow=not private_cluster)
    commit = pin_revision(settings.model, settings.revision)
    settings = settings.model_copy(update={"revision": commit})
    shared: dict[str, Any] = {
        "max_ongoing_requests": _UNLIMITED,
        "max_constructor_retry_count": 1 if private_cluster else 3,
        "graceful_shutdown_timeout_s": settings.drain_timeout_s,
        "graceful_shutdown_wait_loop_s": 0.5,
        "logging_config": {"enable_access_log": False},
    }
    engine = serve.deployment(
        name="Engine",
        ray_actor_options=placement.engine_resources(settings),
        health_check_period_s=2,
        **shared | _scaling(settings) | placement.stage_bundles(settings),
    )
    ingress = serve.deployment(
        name="Ingress",
        ray_actor_options=placement.INGRESS,
        num_replicas=settings.ingress_replicas,
        **shared,
    )
    return ingress(serve.ingress()(Ingress)).bind(settings, engine(EngineReplica).bind(settings))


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
        "initial_replicas": max(settings.min_replicas, 1),
        "target_ongoing_requests": settings.target_queue_depth,
        "upscale_delay_s": settings.upscale_delay_s,
        "downscale_delay_s": settings.downscale_delay_s,
        "metrics_interval_s": 1,
        "look_back_period_s": 3,
    }
    return options
