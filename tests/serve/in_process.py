"""The real routes and pages on loopback, with engines in this process and no Ray."""

import asyncio
import contextlib
import socket
import threading

import uvicorn

from dovetail_serve.cli.batching.local import LocalClient
from dovetail_serve.cluster.messages import LoadReport
from dovetail_serve.cluster.training.state import with_run
from dovetail_serve.ingress.http.lanes import Lanes
from dovetail_serve.ingress.routes import create_app
from dovetail_serve.settings import load_settings
from tests.serve.running import Server
from tests.serve.waiting import wait_until


def _report_loading(feeds):
    """Answer the calls that only a Ray replica does."""
    ask_all = feeds.ask_all

    async def with_reports(method):
        if method != "load_report":
            return await ask_all(method)
        return [LoadReport(None, None if feeds.handle.server else "It failed.")]

    async def order_all(order):
        return [await feeds.handle.server.obey(order)]

    feeds.ask_all = with_reports
    feeds.order_all = order_all


async def _no_metrics():
    return []


@contextlib.contextmanager
def served_in_process(**settings):
    listener = socket.create_server(("127.0.0.1", 0))
    server = uvicorn.Server(uvicorn.Config(None, lifespan="off", log_config=None))

    async def serve():
        catalog = LocalClient(with_run(load_settings(settings))).catalog
        for model in catalog.models:
            _report_loading(model.feeds)
        server.config.app = create_app(catalog, Lanes(), _no_metrics)
        await server.serve([listener])

    thread = threading.Thread(target=lambda: asyncio.run(serve()), daemon=True)
    thread.start()
    try:
        wait_until(lambda: server.started or not thread.is_alive(), 600)
        assert server.started
        yield Server(listener.getsockname()[1])
    finally:
        server.should_exit = True
        thread.join(30)
