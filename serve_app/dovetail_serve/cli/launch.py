"""Running `dovetail serve`: it checks its input, starts Ray, deploys, and drains on a signal."""

import asyncio
import contextlib
import itertools
import logging
import os
import signal
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import psutil
from rich.console import Console

from dovetail_engine.loader.files import find_files
from dovetail_engine.protocol.errors import ModelError
from dovetail_serve.app import build
from dovetail_serve.cli.banner import banner
from dovetail_serve.cli.ports import cannot_listen, reserved_port
from dovetail_serve.cluster import local, ray_compat
from dovetail_serve.cluster.addresses import authority
from dovetail_serve.cluster.degree import check_ranks
from dovetail_serve.cluster.messages import ModelState
from dovetail_serve.cluster.training.state import StateStore
from dovetail_serve.settings import Settings, SettingsError

if TYPE_CHECKING:
    from ray.serve import Application

APPLICATION = "dovetail"
_LOOPBACK_OF_WILDCARD = {"0.0.0.0": "127.0.0.1", "::": "::1"}

console = Console(stderr=True, highlight=False, markup=False, soft_wrap=True)


def serve_until_stopped(settings: Settings, address: str | None) -> None:
    _stop_on_signals()
    cluster = _joined_cluster(settings, address) if address else _own_cluster(settings)
    with contextlib.ExitStack() as afterwards, cluster:
        if address and any(each.tensor_parallel_size > 1 for each in settings.each_model()):
            _check_on_the_head(settings)
        application = build(settings, private_cluster=address is None)
        _refuse_if_deployed()  # Outside the `try`, which would delete the other's application.
        try:
            _deploy(application, settings)
            host, port = _serve_address(settings) if address else (settings.host, settings.port)
            url = f"http://{authority(_LOOPBACK_OF_WILDCARD.get(host, host), port)}"
            states, runs = asyncio.run(_ask_ingress())
            afterwards.callback(_remove_runs, settings, runs)
            print(banner(settings, url, states), flush=True)
            while True:
                time.sleep(3600)
        except KeyboardInterrupt:
            console.print("Finishing the requests in progress. Interrupt again to stop at once.")
            _drain(
                max(model_settings.drain_timeout_s for model_settings in settings.each_model()) + 10
            )
        except (ModelError, SettingsError):
            _drain(0)
            raise


def _check_on_the_head(settings: Settings) -> None:
    """Otherwise a size that the model does not allow would first wait for its nodes."""
    from dovetail_serve.cluster import joining

    joining.check_model(settings)


def _stop_on_signals() -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)


def _remove_runs(settings: Settings, runs: list[str]) -> None:
    """Delete the server's copies of what trainers sent."""
    for model_settings, run in itertools.product(settings.each_model(), runs):
        if model_settings.weight_update_dir:
            StateStore(model_settings.in_run(run)).remove()


def _fetch(settings: Settings) -> None:
    files = find_files(settings.model, settings.revision)
    check_ranks(settings)
    files.fetch_weights()
    if settings.draft_model and settings.speculation != "off" and not files.pooling:
        find_files(settings.draft_model).fetch_weights()


def _fetch_all(each: list[Settings]) -> None:
    """Of several models, those that cannot be found are left to their replicas to report."""
    errors = []
    for settings in each:
        try:
            _fetch(settings)
        except ModelError as error:
            errors.append(error)
    if len(errors) == len(each):
        raise errors[0]


@contextlib.contextmanager
def _own_cluster(settings: Settings) -> Iterator[None]:
    with (
        reserved_port(settings.host, settings.port),
        tempfile.TemporaryDirectory(prefix="dovetail-") as home,
    ):
        _fetch_all(settings.each_model())
        os.environ.update(local.private_variables())
        direct = settings.ingress_replicas == 1
        os.environ.update(ray_compat.direct_ingress_variables(settings.port) if direct else {})
        import ray

        try:
            with console.status("Starting Ray"):
                _start_ray(Path(home))
                # Serve insists on a proxy, which idles if the ingress has the real port.
                _start_serve(settings.host, 0 if direct else settings.port)
            yield
        finally:
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, signal.SIG_IGN)
            children = psutil.Process().children(recursive=True)
            ray.shutdown()
            for straggler in psutil.wait_procs(children, timeout=2)[1]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    straggler.kill()


def _start_ray(home: Path) -> None:
    import ray

    from dovetail_serve.cluster.joining import explaining_failure

    with explaining_failure("Ray failed to start"), ray_compat.without_cloud_probe(home):
        ray.init(address="local", include_dashboard=False, logging_level=logging.ERROR)
    _stop_on_signals()  # Ray has put in its own handler.


@contextlib.contextmanager
def _joined_cluster(settings: Settings, address: str) -> Iterator[None]:
    for name, value in ray_compat.PLAIN_LOG_VARIABLES.items():
        os.environ.setdefault(name, value)
    import ray

    from dovetail_serve.cluster import joining

    with joining.explaining_failure(f"Cannot join Ray at {address}"):
        ray.init(address=address, logging_level=logging.ERROR)
    _stop_on_signals()
    try:
        _start_serve(settings.host, settings.port)
        joining.refuse_if_exposed(settings)
        yield
    finally:
        ray.shutdown()


def _start_serve(host: str, port: int) -> None:
    from dovetail_serve.cluster import joining

    logging.getLogger("ray.serve").setLevel(logging.WARNING)
    joining.listen_on(host, port)


def _refuse_if_deployed() -> None:
    """Serve would replace the application, and each of its two owners would delete it on exit."""
    from ray import serve

    if APPLICATION in serve.status().applications:
        raise SettingsError(
            f"This cluster already has an application named {APPLICATION}. Stop the command that "
            f"runs it, or delete it with serve.delete({APPLICATION!r}) in Python."
        )


def _deploy(application: "Application", settings: Settings) -> None:
    from ray import serve

    each = settings.each_model()
    try:
        with console.status(
            f"Loading {', '.join(model_settings.model for model_settings in each)}"
        ):
            serve.run(application, name=APPLICATION)
    except serve.exceptions.RayServeException as error:  # Another application has the route.
        raise SettingsError(str(error).splitlines()[-1].rpartition("Exception: ")[2]) from None
    except RuntimeError as error:
        cause = ray_compat.startup_failure(APPLICATION, error, (ModelError, SettingsError))
        if ray_compat.lost_its_port(cause):
            reason = "Another program took the port during the start"
            raise cannot_listen(settings.host, settings.port, reason) from None
        if len(each) == 1 or not _ingress_comes_up():
            raise ModelError(cause) from None
        console.print(f"A replica died while it loaded. The other models go on. {cause}")


def _ingress_comes_up() -> bool:
    """Wait for the deployments that are still starting."""
    from ray import serve

    while application := serve.status().applications.get(APPLICATION):
        states = {
            name: deployment.status.value for name, deployment in application.deployments.items()
        }
        if "UPDATING" not in states.values():
            return states.get("Ingress") == "HEALTHY"
        time.sleep(0.5)
    return False


def _serve_address(settings: Settings) -> tuple[str, int]:
    """Give the address of a joined cluster's Serve, which keeps the one that it started with."""
    import ray

    host, port = ray_compat.http_address()
    for name, actual in [("host", host), ("port", port)]:
        if name in settings.model_fields_set and actual != getattr(settings, name):
            console.print(f"Serve was already running, so its {name} stays {actual}.")
    if host in _LOOPBACK_OF_WILDCARD:
        heads = (n for n in ray.nodes() if ray_compat.HEAD_NODE_RESOURCE in n["Resources"])
        host = next((node["NodeManagerAddress"] for node in heads if node["Alive"]), host)
    return host, port


async def _ask_ingress() -> tuple[list[ModelState], list[str]]:
    """Give the models' states and runs. On the fast path, a handle needs an event loop."""
    from ray import serve

    # Its router would complain of a busy ingress, and later that this loop has ended.
    logging.getLogger("ray.serve").setLevel(logging.CRITICAL)
    ingress = serve.get_deployment_handle("Ingress", APPLICATION)
    states: list[ModelState] = await ingress.model_states.remote()
    runs: list[str] = await ingress.runs.remote()
    return states, runs


def _drain(seconds: float) -> None:
    from ray import serve

    ray_compat.start_deleting(APPLICATION)
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline and APPLICATION in serve.status().applications:
        time.sleep(0.2)
