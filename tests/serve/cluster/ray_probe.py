"""A program that tries `ray_compat` on a private Ray, and writes what it saw as JSON.

It is the builder of an application, so that the real `serve run` command calls it with its flags.
"""

import asyncio
import json
import os
import time
from pathlib import Path

import psutil
import ray
from ray import serve

from dovetail_serve.cluster import ray_compat


class KnownError(Exception):
    pass


@serve.deployment(max_constructor_retry_count=1, ray_actor_options={"num_cpus": 0})
class Broken:
    def __init__(self):
        raise KnownError("The cause, in one line.")


@serve.deployment(graceful_shutdown_timeout_s=600, ray_actor_options={"num_cpus": 0})
class Busy:
    async def forever(self):
        yield "started"
        await asyncio.Event().wait()


def _in_a_task():
    return ray_compat.in_worker(), psutil.Process().nice(), os.environ.get("PROBE")


def _startup_failures():
    try:
        serve.run(Broken.bind(), name="broken", route_prefix=None)
    except RuntimeError as error:
        return [ray_compat.startup_failure("broken", error, [k]) for k in (KnownError, KeyError)]


def _status_while_deleting():
    """A blocking delete could not return, because the call in progress never ends."""
    handle = serve.run(Busy.bind(), name="busy", route_prefix=None)
    next(call := handle.options(stream=True).forever.remote())
    ray_compat.start_deleting("busy")
    time.sleep(1)
    status = serve.status().applications["busy"].status.value
    call.cancel()
    return status


def probe(args):
    ray_compat.init_like_serve_run()
    serve.start(http_options={"host": "127.0.0.2", "port": int(args["port"])})
    (node,) = ray.nodes()
    seen = {
        "flags": sorted(ray_compat.serve_run_flags()),
        "namespace": ray.get_runtime_context().namespace,
        "node": node,
        "driver_is_worker": ray_compat.in_worker(),
        "task": ray.get(ray.remote(_in_a_task).remote()),
        "address": ray_compat.http_address(),
        "free": ray_compat.free_resources_by_node(),
        "failures": _startup_failures(),
        "deleting": _status_while_deleting(),
    }
    Path(args["report"]).write_text(json.dumps(seen))
    ray.shutdown()
    raise SystemExit(0)
