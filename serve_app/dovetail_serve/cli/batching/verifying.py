"""Checks that each request of a batch has one result, and that each is a true answer."""

import contextlib
import json
import re
from collections import Counter
from pathlib import Path

from dovetail_serve.cli.batching.checking import AnswerChecker
from dovetail_serve.cli.batching.clients import Connection, for_each
from dovetail_serve.cli.batching.fingerprints import (
    Fingerprints,
    date_advice,
    note_fingerprint,
    served_fingerprints,
    use_recorded_dates,
)
from dovetail_serve.cli.batching.lines import (
    BatchError,
    DiskIndex,
    Json,
    counted,
    parse_object,
    read_lines,
)
from dovetail_serve.cli.batching.requests import ID_PREFIX, BatchRequest, read_requests
from dovetail_serve.cli.batching.results import is_answer, is_error, is_torn
from dovetail_serve.ingress.errors import ApiError

_RESULT_ID = re.compile(rf"{ID_PREFIX}[0-9a-f]+")
_MISSING_NAMED = 10
"""A file that was cut short may lack millions of results. So many of them are named."""


def _key(custom_id: str | None, request_id: str) -> str:
    """A line that has no usable `custom_id` is known by its hash."""
    return json.dumps([custom_id, None if custom_id else request_id])


class _Verifier:
    def __init__(self, source: Path, partial: bool) -> None:
        self._source = source
        self._partial = partial
        self._requests = DiskIndex()
        self._sizes = DiskIndex()
        self._lines_of_results = DiskIndex()
        self.counts = Counter[str]()
        """How many results are `right`, `wrong` or an `error`, and how many are `missing`."""
        for request in read_requests(source):
            key = _key(request.custom_id, request.id)
            fields = {name: value for name, value in vars(request).items() if name != "id"}
            self._requests.put(key, json.dumps(fields))
            self._sizes.put(request.id, str(request.size))

    def size_of_request(self, text: str) -> int:
        """Give the size of the request that a result answers, without reading that request."""
        found = _RESULT_ID.search(text)
        return int(self._sizes.get(found[0]) or 0) if found else 0

    async def check(self, checker: AnswerChecker, number: int, text: str) -> None:
        if self._partial and is_torn(text):
            return
        name = ""
        try:
            result = parse_object(text, unique_keys=True)
            name = f" ({result.get('custom_id')!r:.80})"
            verdict, cause = await self._judge(checker, number, result)
        except ApiError as error:
            verdict = "wrong"
            cause = f"it cannot be checked. {error}"
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            verdict = "wrong"
            cause = f"it is not a result of dovetail batch ({type(error).__name__}: {error})"
        self.counts[verdict] += 1
        if cause:
            print(f"Line {number}{name}: {cause.removesuffix('.')}.", flush=True)

    def count_missing(self) -> None:
        for request in read_requests(self._source):
            if self._lines_of_results.get(_key(request.custom_id, request.id)):
                continue
            self.counts["missing"] += 1
            if not self._partial and self.counts["missing"] <= _MISSING_NAMED:
                name = f"{request.custom_id!r:.80}"
                print(f"The request on line {request.line} ({name}) has no result.")

    async def _judge(
        self, checker: AnswerChecker, number: int, result: Json
    ) -> tuple[str, str | None]:
        key = _key(result["custom_id"], result["id"])
        if not (stored := self._requests.get(key)):
            return "wrong", f"{self._source} has no such request"
        if earlier := self._lines_of_results.get(key):
            return "wrong", f"line {earlier} is a result for the same request"
        self._lines_of_results.put(key, str(number))
        if is_error(result):
            cause = f"it is an error, {result['error']['message']!r:.300}"
            return "error", None if self._partial else cause
        request = BatchRequest(**json.loads(stored))
        if request.problem or result["id"] != request.id:
            return "wrong", f"its id is not that of the request on line {request.line}"
        difference = await checker.difference(request, result)
        return "wrong" if difference else "right", difference


def _recorded_fingerprints(target: Path) -> Fingerprints:
    recorded: Fingerprints = {}
    for _, text in read_lines(target):
        with contextlib.suppress(ValueError):
            if is_answer(result := parse_object(text)):
                note_fingerprint(recorded, result)
    return recorded


async def verify_batch(
    source: Path, target: Path, connection: Connection, concurrency: int, partial: bool = False
) -> bool:
    """Print each fault, and return whether there is none. If `partial`, answers may be missing."""
    verifier = _Verifier(source, partial)
    if not (recorded := _recorded_fingerprints(target)):
        raise BatchError(f"{target} holds no answer to check.")
    total = sum(1 for _ in read_lines(target))
    async with connection as client:
        dates = await use_recorded_dates(client, recorded)
        checker = AnswerChecker(client, await served_fingerprints(client))
        await for_each(
            read_lines(target),
            lambda line: verifier.check(checker, number=line[0], text=line[1]),
            lambda line: verifier.size_of_request(line[1]),
            concurrency or client.concurrency,
            total,
        )
    verifier.count_missing()
    counts = verifier.counts
    for date in sorted(set(dates.values())):
        print(date_advice(date))
    checked = counts["right"] + counts["wrong"]
    print(f"{counts['right']} of {checked} answers are what this model gives.")
    if unanswered := counts["error"] + counts["missing"]:
        advice = "" if partial else " To check a part of a job, give --partial."
        print(
            f"There is no answer to {counted(unanswered, 'request')}: "
            f"{counts['error']} failed, and {counts['missing']} did not run.{advice}"
        )
    return not counts["wrong"] and (partial or not unanswered)
