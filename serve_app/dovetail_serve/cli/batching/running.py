"""Runs a batch file, going on from the results that are already there."""

import contextlib
import sys
from contextlib import AbstractAsyncContextManager
from pathlib import Path

from dovetail_serve.cli.batching.clients import BatchClient, for_each
from dovetail_serve.cli.batching.lines import BatchError, BatchRequest, read_requests
from dovetail_serve.cli.batching.results import ResultFile, answered, failed
from dovetail_serve.ingress.errors import ApiError

Connection = AbstractAsyncContextManager[BatchClient]


async def run_batch(source: Path, target: Path, connection: Connection, concurrency: int) -> None:
    if not (total := sum(1 for _ in read_requests(source))):
        raise BatchError(f"{source} holds no request.")
    try:
        with contextlib.closing(ResultFile(target)) as results:
            done, errors = sum(map(results.has, read_requests(source))), 0
            if done < total:
                async with connection as client:
                    results.drop_failures()
                    errors = await _run_rest(source, results, client, concurrency, total, done)
    except OSError as error:
        raise BatchError(f"Cannot write {target}: {error.strerror}.") from None
    earlier = f", {done} of them from an earlier run" if done else ""
    print(f"{target} has {total - errors} answers{earlier}, and {errors} errors.", file=sys.stderr)
    for model, prints in results.fingerprints.items():
        if len(prints) > 1:
            print(f"The answers of {model} have {len(prints)} fingerprints.", file=sys.stderr)


async def _run_rest(
    source: Path, results: ResultFile, client: BatchClient, concurrency: int, total: int, done: int
) -> int:
    """Returns how many requests failed."""
    errors = 0

    async def run(request: BatchRequest) -> None:
        nonlocal errors
        try:
            if request.problem:
                raise ApiError(400, request.problem, code="invalid_line")
            result = answered(
                request, await client.call(request.path, request.to_send(request.seed))
            )
        except ApiError as error:
            result, errors = failed(request, error), errors + 1
        results.write(result)

    rest = (request for request in read_requests(source) if not results.has(request))
    await for_each(rest, run, concurrency or client.concurrency, total, done)
    return errors
