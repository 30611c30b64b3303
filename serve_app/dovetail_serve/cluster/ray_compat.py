"""Every use of Ray's private or undocumented parts.

Read this file before moving to another version of Ray. tests/serve/cluster/test_ray_compat.py has
a test of each use, and checks that no other module has one.

Ray reads its variables when it is imported, so nothing here imports it until it is called.
"""

import asyncio
import contextlib
import functools
import inspect
import os
import re
import site
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any
from unittest import mock

import click

from dovetail_serve.cluster.addresses import authority, is_loopback_name

if TYPE_CHECKING:
    from ray.serve.request_router import PendingRequest
    from ray.serve.schema import ServeApplicationSchema

HEAD_NODE_RESOURCE = "node:__internal_head__"
"""A resource that only the head node has."""

LOOPBACK_VARIABLES = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "file:///dev/null",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # The node's address is 127.0.0.1, with no look-up.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
}

PLAIN_LOG_VARIABLES = {"RAY_DISABLE_WORKER_LOG_PREFIX": "1", "RAY_DEDUP_LOGS": "0"}
"""With these, a driver prints its replicas' lines as they are, so that JSON lines stay JSON."""

PROXY_START_VARIABLES = {"RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "30"}
"""On a busy machine, Serve would otherwise kill each proxy while it still imports its modules."""

_LARGE_MESSAGES = {"RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH": str(1 << 30)}

TUNING_VARIABLES = PLAIN_LOG_VARIABLES | {
    "RAY_worker_niceness": "0",
    "RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS": "1",  # A frozen replica has nothing to drain.
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.5",
    **PROXY_START_VARIABLES,
    **_LARGE_MESSAGES,
    # These are the parts of RAY_SERVE_THROUGHPUT_OPTIMIZED that need no other port.
    "RAY_SERVE_USE_GRPC_BY_DEFAULT": "1",
    "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",
    "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0",
    "RAY_SERVE_FREEZE_GC_ON_STARTUP": "1",
    "RAY_SERVE_LOG_TO_STDERR": "0",
}

CONNECTION_VARIABLES = {
    "RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH": "dovetail_serve.cluster.connections.install"
}
"""Serve makes this call before it starts uvicorn, in a proxy and in a direct ingress alike."""

FAST_VARIABLES = {"RAY_SERVE_ENABLE_HA_PROXY": "1", "RAY_SERVE_THROUGHPUT_OPTIMIZED": "1"}
"""These put HAProxy in the place of Serve's Python proxy, and gRPC in that of actor calls."""

FAST_TUNING_VARIABLES = _LARGE_MESSAGES | {
    # A change of ingresses reloads HAProxy, and the old process cuts its streams after this long.
    "RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S": "3600",
}
"""These go with `FAST_VARIABLES`, and change nothing without them."""


def behind_haproxy(environment: Mapping[str, str]) -> bool:
    return environment.get("RAY_SERVE_ENABLE_HA_PROXY") == "1"


def missing_fast_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """Give what to set for the fast path, or nothing if an ingress with `environment` is on it."""
    listens_itself = environment.get("RAY_SERVE_ENABLE_DIRECT_INGRESS") == "1"
    missing = dict(item for item in FAST_VARIABLES.items() if item not in environment.items())
    if listens_itself or not missing:
        return {}
    return missing | {k: v for k, v in FAST_TUNING_VARIABLES.items() if k not in environment}


def direct_ingress_variables(port: int) -> dict[str, str]:
    """Give the variables that make a lone ingress replica listen on `port` itself, with no proxy.

    That saves a process hop for each token, and unlike HAProxy opens no port on all interfaces.
    """
    return {
        "RAY_SERVE_ENABLE_DIRECT_INGRESS": "1",
        "RAY_SERVE_ENABLE_HA_PROXY": "0",
        "RAY_SERVE_DIRECT_INGRESS_MIN_HTTP_PORT": str(port),
        "RAY_SERVE_DIRECT_INGRESS_MAX_HTTP_PORT": str(port + 1),
        "RAY_SERVE_DIRECT_INGRESS_MIN_DRAINING_PERIOD_S": "0",
        "RAY_SERVE_PORT_QUARANTINE_S": "0",
    }


def prevent_cloud_probe(home: Path) -> None:
    """Write the file without which Ray asks cloud metadata addresses where it runs."""
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")


@contextlib.contextmanager
def without_cloud_probe(home: Path) -> Iterator[None]:
    """Have a Ray that starts in this block find that file in `home`, and not in the user's home.

    Only the dashboard's process looks for it, which runs even with the dashboard off. The others
    keep the user's home, so that `~` in a setting means what the user meant.
    """
    from ray._private import services

    start_api_server = services.start_api_server

    def start_in_that_home(*args: Any, **options: Any) -> Any:
        variables = {"HOME": str(home), "PYTHONUSERBASE": site.getuserbase()}
        token = Path.home() / ".ray" / "auth_token"
        if token.exists() and "RAY_AUTH_TOKEN_PATH" not in os.environ:
            variables["RAY_AUTH_TOKEN_PATH"] = str(token)
        with mock.patch.dict(os.environ, variables):
            return start_api_server(*args, **options)

    prevent_cloud_probe(home)
    with mock.patch.object(services, "start_api_server", start_in_that_home):
        yield


def keep_new_cluster_on_loopback() -> None:
    """Apply `LOOPBACK_VARIABLES` in a process that has imported Ray already."""
    from ray._private import ray_constants

    os.environ.update(LOOPBACK_VARIABLES)
    ray_constants.ENABLE_RAY_CLUSTER = False
    if behind_haproxy(os.environ):
        hook = f"{__name__}.{keep_haproxy_metrics_on_loopback.__name__}"
        os.environ.setdefault(ray_constants.WORKER_PROCESS_SETUP_HOOK_ENV_VAR, hook)


def keep_haproxy_metrics_on_loopback() -> None:
    """Each worker calls this as it starts. Serve has a setting for that port, but not its host."""
    with contextlib.suppress(ImportError, AttributeError):
        from ray._private.authentication import http_token_authentication as servers

        start = functools.partial(servers.start_metrics_wsgi_server, addr="127.0.0.1")
        vars(servers)["start_metrics_wsgi_server"] = start


def serve_run_flags() -> dict[str, Any]:
    """Give the flags of the `serve run` command that is running here, or none if there is none."""
    context = click.get_current_context(silent=True)
    return context.params if context and "config_or_import_path" in context.params else {}


def finds_a_cluster() -> bool:
    """Tell whether `init_like_serve_run` will join a cluster, or else start one."""
    from ray._private import services

    address: Any = serve_run_flags().get("address")
    found = address or services.get_ray_address_from_environment(address, None)
    return found not in (None, "local")


def init_like_serve_run() -> None:
    """Connect as `serve run` or `serve.run` is about to. Both then keep this connection."""
    import ray
    from ray.dashboard.modules.dashboard_sdk import parse_runtime_env_args

    flags = serve_run_flags()
    runtime_env = parse_runtime_env_args(
        flags.get("runtime_env"), flags.get("runtime_env_json"), flags.get("working_dir")
    )
    ray.init(
        address=flags.get("address"),
        namespace="serve",
        runtime_env=runtime_env,
        _metrics_export_port=flags.get("metrics_export_port"),
    )


def in_worker() -> bool:
    """Tell whether this process is a Ray worker, as when Serve builds a YAML's application."""
    import ray

    return bool(ray.get_runtime_context().worker.mode == ray.WORKER_MODE)


def free_resources_by_node() -> list[dict[str, float]]:
    """Give what each node has left. Ray Client cannot ask that, so it finds no nodes."""
    from ray._private import state
    from ray.util import client

    return [] if client.ray.is_connected() else list(state.available_resources_per_node().values())


def http_address() -> tuple[str, int]:
    """Ask Serve for its host and port. They are those of whoever started it."""
    import ray

    controller: Any = ray.get_actor("SERVE_CONTROLLER_ACTOR", namespace="serve")
    options: Any = ray.get(controller.get_http_config.remote())
    return options.host or "localhost", options.port


def application_configs() -> list["ServeApplicationSchema"]:
    """Give the applications of the latest Serve YAML, those that are still being built included."""
    import ray

    try:
        controller: Any = ray.get_actor("SERVE_CONTROLLER_ACTOR", namespace="serve")
    except ValueError:
        return []
    configs: Any = ray.get(controller.get_app_configs.remote())
    return list(configs.values())


def keep_replica_port_on_loopback() -> None:
    """On a node whose address is loopback's, have this replica's gRPC port bound only there.

    Serve binds it on all interfaces just after the constructor, and has no setting for that.
    """
    import ray

    node = ray.util.get_node_ip_address()
    if is_loopback_name(node):
        with contextlib.suppress(ImportError, AttributeError):
            from ray.serve._private import replica

            add_port = replica.add_port_to_grpc_server
            vars(replica)["add_port_to_grpc_server"] = lambda server, _: add_port(
                server, authority(node, 0)
            )


def let_direct_ingress_reuse_its_port() -> None:
    """Have a direct ingress bind as Serve's proxy does, which Serve has no setting for.

    Otherwise its closed connections hold the port for a minute, and a restart finds it busy.
    That is better than not starting at all, so this does nothing if Ray's function has changed.
    """
    with contextlib.suppress(ImportError, AttributeError, KeyError):
        from ray.serve._private import replica

        start = replica.start_asgi_http_server
        parameter = inspect.signature(start).parameters["enable_so_reuseport"]
        if parameter.kind is parameter.KEYWORD_ONLY:
            vars(replica)["start_asgi_http_server"] = lambda *args, **options: start(
                *args, **options | {"enable_so_reuseport": True}
            )


async def wait_for_replica_death(actor_name: str, period_s: float) -> None:
    """Return once a Serve replica is dead. One that is only slow or out of reach does not count."""
    import ray

    with contextlib.suppress(ValueError, ray.exceptions.ActorDiedError):
        actor: Any = await asyncio.to_thread(ray.get_actor, actor_name, "serve")
        while True:
            with contextlib.suppress(ray.exceptions.ActorUnavailableError):
                await actor.__ray_ready__.remote()
            await asyncio.sleep(period_s)


def is_unavailable(handle: Any) -> bool:
    """Tell whether a handle's deployment has been deleted, or Serve has given up starting it.

    Serve then refuses new calls, but leaves those that were waiting for a replica to wait for ever.
    """
    with contextlib.suppress(AttributeError):
        return not handle._router._asyncio_router._deployment_available
    return False


def routes_only_to(handle: Any, replica: str) -> bool:
    """Tell whether Serve lists only this replica for a handle. It drops one that drains."""
    with contextlib.suppress(AttributeError):
        replicas = handle._router._asyncio_router.request_router.curr_replicas
        return [each.unique_id for each in replicas] == [replica]
    return False


def cancel_call(call: Any) -> None:
    """Cancel a handle's call, even one that was routed so lately that nothing has awaited it.

    Serve's own `cancel` misses such a call if the router runs on the caller's event loop.
    """
    call.cancel()
    routed = getattr(call, "_replica_result_future", None)
    if asyncio.isfuture(routed) and routed.done() and not routed.cancelled():
        with contextlib.suppress(Exception):  # Routing failed, so there is nothing to cancel.
            routed.result().cancel()


def start_deleting(application: str) -> None:
    """Tell Serve to drain and delete an application, and return without waiting for that."""
    from ray import serve

    serve.delete(application, _blocking=False)


def startup_failure(application: str, error: Exception, expected: Iterable[type[Exception]]) -> str:
    """Give the message of the `expected` error that stopped a replica, or else all that Serve says.

    `error` is what `serve.run` raised. Serve keeps only the text of a replica's traceback, so the
    message has to be found in that text.
    """
    from ray import serve

    status = serve.status().applications.get(application)
    deployments = status.deployments.values() if status else []
    report = "\n".join([str(error), *(deployment.message for deployment in deployments)])
    names = "|".join(kind.__name__ for kind in expected)
    causes = re.findall(rf"\b(?:{names}): (.+)", report)
    return causes[-1] if causes else report


def lost_its_port(report: str) -> bool:
    """Tell whether Serve's report of a failed start says that the ingress's port was taken."""
    return "NoAvailablePortError" in report


def cause_in_one_line(error: BaseException) -> str:
    """Give an error's message, without the remote traceback or the logs that Ray puts in it."""
    while cause := getattr(error, "cause", None):  # An error of a task holds the one it raised.
        error = cause
    text = re.sub(r"\x1b\[[\d;]*m", "", str(error)).strip() or type(error).__name__
    lines = text.splitlines()
    has_traceback = any(line.lstrip().startswith('File "') for line in lines)
    return lines[-1 if has_traceback else 0].strip()


def call_id(request: "PendingRequest") -> str:
    """Give the id by which Serve will report this call to a router's `on_request_completed`."""
    return request.metadata.internal_request_id


def back_off_between_tries(request: "PendingRequest") -> None:
    """Have Serve pause before it asks a router again about a call that no replica took."""
    request.routing_context.should_backoff = True
