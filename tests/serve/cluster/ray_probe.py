"""A program that tries `ray_compat` on a private Ray, and writes what it saw as JSON.

It is the builder of an application, so that the real `serve run` command calls it with its flags.
"""

import asyncio
import functools
import json
import os
import time
from pathlib import Path

import psutil
import ray
from ray import serve

from dovetail_serve.cluster import ray_compat
from tests.serve.waiting import wait_until


class KnownError(Exception):
    pass


@serve.deployment(max_constructor_retry_count=1, ray_actor_options={"num_cpus": 0})
class Broken:
    def __init__(self):
        raise KnownError("The cause, in one line.")


@serve.deployment(graceful_shutdown_timeout_s=600, ray_actor_options={"num_cpus": 0})
class Busy:
    async def once(self):
        pass

    async def name(self):
        return serve.get_replica_context().replica_id.unique_id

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


def _unavailable_once_deleted():
    handle = serve.run(Busy.bind(), name="idle", route_prefix=None)
    handle.once.remote().result()  # The first call makes the handle's router.
    before = ray_compat.is_unavailable(handle)
    serve.delete("idle")
    return before, wait_until(lambda: ray_compat.is_unavailable(handle))


def _routes_before_and_in_a_drain():
    handle = serve.run(Busy.bind(), name="drains", route_prefix=None)
    name = handle.name.remote().result()
    before = [ray_compat.routes_only_to(handle, each) for each in (name, "another")]
    next(call := handle.options(stream=True).forever.remote())
    ray_compat.start_deleting("drains")
    dropped = wait_until(lambda: not ray_compat.routes_only_to(handle, name))
    call.cancel()
    return [*before, dropped]


async def _death_is_seen():
    """Whether the wait has ended while an actor lives, after it is killed, and if begun later."""
    actor = ray.remote(num_cpus=0)(type("Mortal", (), {})).options(name="mortal").remote()
    await actor.__ray_ready__.remote()
    watch = asyncio.create_task(ray_compat.wait_for_replica_death("mortal", 0.1))
    early, _ = await asyncio.wait([watch], timeout=1)
    ray.kill(actor)
    await asyncio.wait([watch], timeout=30)
    late = asyncio.create_task(ray_compat.wait_for_replica_death("mortal", 0.1))
    await asyncio.wait([late], timeout=30)
    return [bool(early), *(task.done() and not task.exception() for task in (watch, late))]


def probe(args):
    ray.init = functools.partial(ray.init, include_dashboard=False)  # It is a dozen processes.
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
        "death": asyncio.run(_death_is_seen()),
        "unavailable": _unavailable_once_deleted(),
        "routes": _routes_before_and_in_a_drain(),
        "deleting": _status_while_deleting(),
    }
    Path(args["report"]).write_text(json.dumps(seen))
    ray.shutdown()
    raise SystemExit(0)
