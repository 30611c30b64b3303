"""Running `dovetail serve`: it checks its input, starts Ray, deploys, and drains on a signal."""

import contextlib
import json
import logging
import os
import shlex
import signal
import socket
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import psutil
from rich.console import Console

from dovetail_engine.loader.files import ModelFiles, find_files
from dovetail_engine.protocol.errors import ModelError
from dovetail_engine.protocol.pooling import Task
from dovetail_serve.app import build
from dovetail_serve.cluster import local, ray_compat
from dovetail_serve.settings import Settings, SettingsError

if TYPE_CHECKING:
    from ray.serve import Application

APPLICATION = "dovetail"
_LOOPBACK_OF_WILDCARD = {"0.0.0.0": "127.0.0.1", "::": "::1"}
_EXAMPLES: dict[Task, tuple[str, dict[str, object]]] = {
    "generate": (
        "chat/completions",
        {"messages": [{"role": "user", "content": "Hello!"}], "max_tokens": 64},
    ),
    "embed": ("embeddings", {"input": "Hello!"}),
    "score": ("rerank", {"query": "A greeting", "documents": ["Hello!", "Rain."]}),
}

Tasks = dict[str, Task]
"""What each model is for, by its name."""

console = Console(stderr=True, highlight=False, markup=False, soft_wrap=True)


def serve_until_stopped(settings: Settings, address: str | None) -> None:
    _stop_on_signals()
    with _joined_cluster(settings, address) if address else _own_cluster(settings) as tasks:
        application = build(settings, private_cluster=address is None)
        _refuse_if_deployed()  # Outside the `try`, which would delete the other's application.
        try:
            _deploy(application, settings.each_model())
            host, port = _serve_address(settings) if address else (settings.host, settings.port)
            _announce(settings, host, port, tasks)
            while True:
                time.sleep(3600)
        except KeyboardInterrupt:
            console.print("Finishing the requests in progress. Interrupt again to stop at once.")
            _drain(max(own.drain_timeout_s for own in settings.each_model()) + 10)
        except ModelError:
            _drain(0)
            raise


def _stop_on_signals() -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)


@contextlib.contextmanager
def reserved_port(host: str, port: int) -> Iterator[None]:
    """Check that the port is free, and keep any other `dovetail serve` from passing that check.

    The ingress binds the port only after the load, and with SO_REUSEPORT, so two servers could both
    have it. The lock is the same port in UDP, which the system frees however this process ends.
    """
    with contextlib.ExitStack() as held:
        try:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            held.enter_context(socket.socket(family, socket.SOCK_DGRAM)).bind((host, port))
            socket.create_server((host, port), family=family).close()
        except OSError as error:
            reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error
            raise SettingsError(f"Cannot listen on {host}:{port}: {reason}.") from None
        yield


def _fetch(settings: Settings) -> Task:
    files = find_files(settings.model, settings.revision)
    files.fetch_weights()
    if isinstance(files, ModelFiles) and files.pooling:
        return files.pooling.task
    if settings.draft_model and settings.speculation != "off":
        find_files(settings.draft_model).fetch_weights()
    return "generate"


def _fetch_all(each: list[Settings]) -> Tasks:
    """Of several models, those that cannot be found are left to their replicas to report."""
    tasks, errors = {}, []
    for settings in each:
        try:
            tasks[settings.model_names[0]] = _fetch(settings)
        except ModelError as error:
            errors.append(error)
    if not tasks:
        raise errors[0]
    return tasks


@contextlib.contextmanager
def _own_cluster(settings: Settings) -> Iterator[Tasks]:
    with (
        reserved_port(settings.host, settings.port),
        tempfile.TemporaryDirectory(prefix="dovetail-") as home,
    ):
        tasks = _fetch_all(settings.each_model())
        os.environ.update(local.private_environment(Path(home)))
        direct = settings.ingress_replicas == 1
        os.environ.update(ray_compat.direct_ingress_variables(settings.port) if direct else {})
        import ray

        try:
            with console.status("Starting Ray"):
                ray.init(address="local", include_dashboard=False, logging_level=logging.ERROR)
                _stop_on_signals()  # Ray has put in its own handler.
                # Serve insists on a proxy, which idles if the ingress has the real port.
                _start_serve(settings.host, 0 if direct else settings.port)
            yield tasks
        finally:
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, signal.SIG_IGN)
            children = psutil.Process().children(recursive=True)
            ray.shutdown()
            for straggler in psutil.wait_procs(children, timeout=2)[1]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    straggler.kill()


@contextlib.contextmanager
def _joined_cluster(settings: Settings, address: str) -> Iterator[Tasks]:
    for name, value in ray_compat.PLAIN_LOG_VARIABLES.items():
        os.environ.setdefault(name, value)
    import ray

    try:
        ray.init(address=address, logging_level=logging.ERROR)
    except (ConnectionError, ray.exceptions.AuthenticationError) as error:
        raise SettingsError(f"Cannot join Ray at {address}: {error}") from None
    _stop_on_signals()
    try:
        _start_serve(settings.host, settings.port)
        yield dict.fromkeys((own.model_names[0] for own in settings.each_model()), "generate")
    finally:
        ray.shutdown()


def _start_serve(host: str, port: int) -> None:
    from ray import serve

    logging.getLogger("ray.serve").setLevel(logging.WARNING)
    serve.start(proxy_location="HeadOnly", http_options={"host": host, "port": port})


def _refuse_if_deployed() -> None:
    """Serve would replace the application, and each of its two owners would delete it on exit."""
    from ray import serve

    if APPLICATION in serve.status().applications:
        raise SettingsError(
            f"This cluster already has an application named {APPLICATION}. Stop the command that "
            f"runs it, or delete it with serve.delete({APPLICATION!r}) in Python."
        )


def _deploy(application: "Application", each: list[Settings]) -> None:
    from ray import serve

    try:
        with console.status(f"Loading {', '.join(own.model for own in each)}"):
            serve.run(application, name=APPLICATION)
    except serve.exceptions.RayServeException as error:  # Another application has the route.
        raise SettingsError(str(error).splitlines()[-1].rpartition("Exception: ")[2]) from None
    except RuntimeError as error:
        cause = ray_compat.startup_failure(APPLICATION, error, (ModelError, SettingsError))
        if len(each) == 1 or not _ingress_comes_up():
            raise ModelError(cause) from None
        console.print(f"A replica died while it loaded. The other models go on. {cause}")


def _ingress_comes_up() -> bool:
    """Wait for the deployments that are still starting."""
    from ray import serve

    while application := serve.status().applications.get(APPLICATION):
        states = {name: own.status.value for name, own in application.deployments.items()}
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


def _announce(settings: Settings, host: str, port: int, tasks: Tasks) -> None:
    host = _LOOPBACK_OF_WILDCARD.get(host, host)
    url = f"http://{f'[{host}]' if ':' in host else host}:{port}"
    print(f"Dovetail is serving {', '.join(tasks)} at {url}")
    key = ' -H "Authorization: Bearer $DOVETAIL_API_KEY"' if settings.api_key else ""
    for name, task in tasks.items():
        route, example = _EXAMPLES[task]
        body = json.dumps(({"model": name} if settings.models else {}) | example)
        print(f"  curl {url}/v1/{route}{key} -d {shlex.quote(body)}", flush=True)


def _drain(seconds: float) -> None:
    from ray import serve

    ray_compat.start_deleting(APPLICATION)
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline and APPLICATION in serve.status().applications:
        time.sleep(0.2)
