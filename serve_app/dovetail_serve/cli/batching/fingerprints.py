"""Holds a job to one fingerprint for each of its models, within a run and from run to run.

A model that takes images has a second one, for the answers to prompts that have them.
"""

import datetime
import itertools
from collections.abc import Iterable
from pathlib import Path

from dovetail_engine.protocol.fingerprint import system_fingerprint
from dovetail_serve.cli.batching.clients import BatchClient
from dovetail_serve.cli.batching.lines import BatchError, Json
from dovetail_serve.cli.batching.requests import BatchRequest
from dovetail_serve.ingress.errors import ApiError

Fingerprints = dict[str, set[str]]
"""Those of a file's answers, or of a server, by the name of their model."""

_DAYS_SEARCHED = 3660
_SAME_MODEL = (
    "Use the same model and settings, with the same max_model_len if memory lowered it, "
    "or name another output."
)


def note_fingerprint(recorded: Fingerprints, answer: Json) -> None:
    model = answer["response"]["body"]["model"]
    recorded.setdefault(model, set()).add(answer["system_fingerprint"])


async def served_fingerprints(client: BatchClient) -> Fingerprints:
    """A model has none while no replica is up. The default model comes first."""
    of_text = await client.fingerprints()
    of_images = await client.fingerprints(images=True)
    return {name: {*filter(None, [of_text[name], of_images.get(name)])} for name in of_text}


async def recorded_date(client: BatchClient, model: str, fingerprint: str) -> str | None:
    """Find the day on which a model had this fingerprint, if its template prints the date."""
    kinds = [await client.fingerprint_parts(model, images) for images in (False, True)]
    tomorrow = datetime.date.today() + datetime.timedelta(1)  # It may be so in another time zone.
    dates = (str(tomorrow - datetime.timedelta(days)) for days in range(_DAYS_SEARCHED))
    for date, parts in itertools.product(dates, kinds):
        if "date" in parts and system_fingerprint({**parts, "date": date}) == fingerprint:
            return date
    return None


def date_advice(date: str) -> str:
    return f"Only the date that the chat template prints differs: set --chat-template-date {date}."


async def use_recorded_dates(client: BatchClient, recorded: Fingerprints) -> dict[str, str]:
    """Go back to the day of each model's answers. Returns the dates that could not be set."""
    served = await served_fingerprints(client)
    refused = {}
    for name, fingerprints in recorded.items():
        model = name if name in served else next(iter(served))
        if served[model] & fingerprints:
            continue
        date = await recorded_date(client, model, min(fingerprints))
        if date and not await client.use_date(model, date):
            refused[name] = date
    return refused


class FingerprintGuard:
    """It refuses to let the answers of two different models into one file under one name."""

    def __init__(self, client: BatchClient, target: Path) -> None:
        self._client = client
        self._target = target
        self._pinned: dict[str | None, set[str]] = {}
        """By a model's name. None stands for the requests that name no model."""

    async def start(
        self,
        recorded: Fingerprints,
        answered: Iterable[BatchRequest],
        unanswered: Iterable[BatchRequest],
    ) -> None:
        """Check that the server would give the answers of earlier runs."""
        dates = await use_recorded_dates(self._client, recorded)
        served = await served_fingerprints(self._client)
        self._pinned = {name: {*listed} for name, listed in served.items() if listed}
        wanted = _first_for_each_model(unanswered, recorded)
        examples = wanted | _first_for_each_model(answered, recorded)
        for name, fingerprints in recorded.items():
            if name in served:
                model = name
            elif None in examples:
                model = next(iter(served))
            elif name in wanted:
                raise self._refusal(name, fingerprints, "that model is not served here")
            else:
                continue  # Its part of the job is done.
            current = served[model] or await self._ask(examples.get(name) or examples.get(None))
            if current and not fingerprints <= current:
                cause = f"{model!r:.200} now has {_joined(current)}"
                raise self._refusal(name, fingerprints, cause, dates.get(name))
            self._pinned[model] = fingerprints | current
            if None in examples and model == next(iter(served)):
                self._pinned[None] = fingerprints | current

    async def check(self, request: BatchRequest, reply: Json) -> None:
        """Stop the job if a reply's fingerprint is not that of its model's other answers."""
        model = reply["model"]
        current = reply["system_fingerprint"]
        for name in (model, request.model):
            if current in (pinned := self._pinned.setdefault(name, {current})):
                continue
            if {*pinned, current} <= await self._listed(model):  # One of the two is for images.
                pinned.add(current)
                continue
            date = await recorded_date(self._client, model, min(pinned))
            advice = date_advice(date) if date else "Bring the earlier model and settings back."
            raise BatchError(
                f"The fingerprint of {model!r:.200} changed from {_joined(pinned)} to {current} "
                f"during the job, so the job was stopped. {advice} Then run the command again to "
                "go on."
            )

    async def _listed(self, model: str) -> set[str]:
        return (await served_fingerprints(self._client)).get(model, set())

    async def _ask(self, request: BatchRequest | None) -> set[str]:
        """Learn a fingerprint from an answer, since a model that is scaled to zero lists none."""
        if request is None:
            return set()
        try:
            reply = await self._client.answer(request)
        except ApiError:  # Its lines will get errors, or meet `check`.
            return set()
        fingerprint = reply["system_fingerprint"]
        listed = await self._listed(reply["model"])
        return listed if fingerprint in listed else {fingerprint}

    def _refusal(
        self, name: str, fingerprints: set[str], cause: str, date: str | None = None
    ) -> BatchError:
        advice = date_advice(date) if date else _SAME_MODEL
        return BatchError(
            f"{self._target} holds answers of {name!r:.200} with the fingerprint "
            f"{_joined(fingerprints)}, but {cause}. {advice} Nothing was written."
        )


def _joined(fingerprints: set[str]) -> str:
    return " and ".join(sorted(fingerprints))


def _first_for_each_model(
    requests: Iterable[BatchRequest], recorded: Fingerprints
) -> dict[str | None, BatchRequest]:
    """Give the first request that names each recorded model, and the first that names none."""
    firsts: dict[str | None, BatchRequest] = {}
    for request in requests:
        model = request.model
        if not request.problem and (
            model is None or (isinstance(model, str) and model in recorded)
        ):
            firsts.setdefault(model, request)
    return firsts
