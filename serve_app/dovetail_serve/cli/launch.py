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

import psutil
from rich.console import Console

from dovetail_engine.loader.files import find_files
from dovetail_engine.protocol.errors import ModelError
from dovetail_serve.app import build
from dovetail_serve.cluster import local, ray_compat
from dovetail_serve.settings import Settings, SettingsError

APPLICATION = "dovetail"

console = Console(stderr=True, highlight=False, markup=False, soft_wrap=True)


def serve_until_stopped(settings: Settings, address: str | None) -> None:
    _stop_on_signals()
    if address is None:
        _check_port(settings.host, settings.port)
        find_files(settings.model, settings.revision).fetch_weights()
    with _joined_cluster(settings, address) if address else _own_cluster(settings):
        try:
            _deploy(settings, private_cluster=address is None)
            _announce(settings)
            while True:
                time.sleep(3600)
        except KeyboardInterrupt:
            console.print("Finishing the requests in progress. Interrupt again to stop at once.")
            _drain(settings.drain_timeout_s + 10)
        except ModelError:
            _drain(0)
            raise


def _stop_on_signals() -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)


def _check_port(host: str, port: int) -> None:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        socket.create_server((host, port), family=family).close()
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error
        raise SettingsError(f"Cannot listen on {host}:{port}: {reason}.") from None


@contextlib.contextmanager
def _own_cluster(settings: Settings) -> Iterator[None]:
    with tempfile.TemporaryDirectory(prefix="dovetail-") as home:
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
            yield
        finally:
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, signal.SIG_IGN)
            children = psutil.Process().children(recursive=True)
            ray.shutdown()
            for straggler in psutil.wait_procs(children, timeout=2)[1]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    straggler.kill()


@contextlib.contextmanager
def _joined_cluster(settings: Settings, address: str) -> Iterator[None]:
    import ray

    try:
        ray.init(address=address, logging_level=logging.ERROR)
    except (ConnectionError, ray.exceptions.AuthenticationError) as error:
        raise SettingsError(f"Cannot join Ray at {address}: {error}") from None
    _stop_on_signals()
    try:
        _start_serve(settings.host, settings.port)
        yield
    finally:
        ray.shutdown()


def _start_serve(host: str, port: int) -> None:
    from ray import serve

    logging.getLogger("ray.serve").setLevel(logging.WARNING)
    serve.start(proxy_location="HeadOnly", http_options={"host": host, "port": port})


def _deploy(settings: Settings, private_cluster: bool) -> None:
    from ray import serve

    try:
        with console.status(f"Loading {settings.model}"):
            serve.run(build(settings, private_cluster), name=APPLICATION)
    except RuntimeError as error:
        cause = ray_compat.startup_failure(APPLICATION, error, (ModelError, SettingsError))
        raise ModelError(cause) from None


def _announce(settings: Settings) -> None:
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(settings.host, settings.host)
    url = f"http://{f'[{host}]' if ':' in host else host}:{settings.port}"
    body = json.dumps({"messages": [{"role": "user", "content": "Hello!"}], "max_tokens": 64})
    print(f"Dovetail is serving {settings.model_names[0]} at {url}")
    key = ' -H "Authorization: Bearer $DOVETAIL_API_KEY"' if settings.api_key else ""
    print(f"  curl {url}/v1/chat/completions{key} -d {shlex.quote(body)}", flush=True)


def _drain(seconds: float) -> None:
    from ray import serve

    ray_compat.start_deleting(APPLICATION)
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline and APPLICATION in serve.status().applications:
        time.sleep(0.2)
