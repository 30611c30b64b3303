"""The Serve application: an ingress in front of engine replicas.

Ray reads its variables when it is imported, so nothing here imports it until it is called.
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
    return build(settings)


def build(settings: Settings, start_attempts: int = 3) -> "Application":
    from ray import serve

    from dovetail_serve.cluster.replica import EngineReplica
    from dovetail_serve.ingress.deployment import Ingress

    shared: dict[str, Any] = {
        "max_ongoing_requests": _UNLIMITED,
        "max_constructor_retry_count": start_attempts,
        "graceful_shutdown_timeout_s": settings.drain_timeout_s,
        "graceful_shutdown_wait_loop_s": 0.5,
        "ray_actor_options": {"num_cpus": 0},
        "logging_config": {"enable_access_log": False},
    }
    engine = serve.deployment(name="Engine", num_replicas=settings.max_replicas, **shared)
    ingress = serve.deployment(name="Ingress", **shared)
    return ingress(serve.ingress()(Ingress)).bind(settings, engine(EngineReplica).bind(settings))
