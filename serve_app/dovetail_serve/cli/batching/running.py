"""Runs a batch file, going on from the results that are already there."""

import contextlib
import itertools
import sys
from pathlib import Path

from dovetail_serve.cli.batching.clients import BatchClient, Connection, for_each
from dovetail_serve.cli.batching.fingerprints import FingerprintGuard
from dovetail_serve.cli.batching.lines import BatchError, Json, counted
from dovetail_serve.cli.batching.requests import BatchRequest, read_requests
from dovetail_serve.cli.batching.result_file import ResultFile, Totals
from dovetail_serve.cli.batching.results import answered, failed
from dovetail_serve.ingress.errors import ApiError


async def run_batch(source: Path, target: Path, connection: Connection, concurrency: int) -> bool:
    """Returns whether each request now has one answer."""
    if not (total := sum(1 for _ in read_requests(source))):
        raise BatchError(f"{source} holds no request.")
    with contextlib.suppress(OSError):  # The output need not exist yet.
        if source.samefile(target):
            raise BatchError(f"The output, {target}, is the input. Name another output.")
    with contextlib.closing(ResultFile(target)) as results:
        done = sum(map(results.has, read_requests(source)))
        async with connection as client:
            guard = FingerprintGuard(client, target)
            await guard.start(
                results.fingerprints,
                answered=filter(results.has, read_requests(source)),
                unanswered=itertools.filterfalse(results.has, read_requests(source)),
            )
            results.drop_failures()

            async def run(request: BatchRequest) -> None:
                results.write(await _result(request, client, guard))

            earlier = results.totals.answers
            rest = itertools.filterfalse(results.has, read_requests(source))
            concurrency = concurrency or client.concurrency
            await for_each(rest, run, lambda request: request.size, concurrency, total, done)
    _print_totals(source, target, results.totals, earlier, done)
    return not results.totals.errors and not results.totals.repeated


async def _result(request: BatchRequest, client: BatchClient, guard: FingerprintGuard) -> Json:
    try:
        reply = await client.answer(request)
    except ApiError as error:
        return failed(request, error)
    await guard.check(request, reply)
    return answered(request, client.route(request).seed(request), reply)


def _print_totals(source: Path, target: Path, totals: Totals, earlier: int, done: int) -> None:
    """Earlier runs left `earlier` answers, which cover `done` lines of this input."""
    if totals.repeated:
        print(f"{counted(totals.repeated, 'answer')} repeated a custom_id.", file=sys.stderr)
    if strays := earlier - done - totals.repeated:
        print(f"{source} has no line for {counted(strays, 'answer')}.", file=sys.stderr)
    answers = counted(totals.answers, "answer")
    if earlier:
        answers += f", {earlier} of them from an earlier run"
    print(f"{target} has {answers}, and {counted(totals.errors, 'error')}.", file=sys.stderr)
