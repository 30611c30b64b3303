"""`bench --invariance` notices a server whose answers depend on its batch or its cache."""

import asyncio
import itertools

from aiohttp import web
from aiohttp.test_utils import TestServer

from dovetail_serve.cli.benchmarking.invariance import measure_invariance
from dovetail_serve.cli.benchmarking.load import Workload


def test_each_kind_of_difference_is_counted_apart():
    seen = set()
    arrivals = itertools.count()
    whole_batch = asyncio.Barrier(4)

    async def complete(request):
        body = await request.json()
        seed = body["seed"]
        crowded = next(arrivals) // 4 == 2  # The third round must send its four at once.
        if crowded:
            await asyncio.wait_for(whole_batch.wait(), 60)
        warm = body["cache_salt"] in seen
        seen.add(body["cache_salt"])
        text = f"{seed} {warm and seed == 1} {crowded and seed > 2}"
        return web.json_response({"choices": [{"text": text}]})

    async def measure():
        app = web.Application()
        app.router.add_post("/v1/completions", complete)
        async with TestServer(app, host="127.0.0.1") as server:
            workload = Workload(20, 4, 40, requests=4, models=("m",))
            return await measure_invariance([str(server.make_url(""))], workload)

    (row,) = asyncio.run(measure())
    assert (row.answers, row.alone, row.in_a_batch, row.from_a_warm_cache) == (4, 4, 2, 3)
