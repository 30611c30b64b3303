"""Holds a job to one fingerprint for each of its models, within a run and from run to run."""

import datetime
from collections.abc import Iterable
from pathlib import Path

from dovetail_engine.protocol.fingerprint import system_fingerprint
from dovetail_serve.cli.batching.clients import BatchClient
from dovetail_serve.cli.batching.lines import BatchError, Json
from dovetail_serve.cli.batching.requests import BatchRequest
from dovetail_serve.ingress.errors import ApiError

Fingerprints = dict[str, set[str]]
"""Those that a file's answers have, by the name of their model."""

_DAYS_SEARCHED = 3660
_SAME_MODEL = (
    "Use the same model and settings, with the same max_model_len if memory lowered it, "
    "or name another output."
)


def note_fingerprint(recorded: Fingerprints, answer: Json) -> None:
    model = answer["response"]["body"]["model"]
    recorded.setdefault(model, set()).add(answer["system_fingerprint"])


async def recorded_date(client: BatchClient, model: str, fingerprint: str) -> str | None:
    """Find the day on which a model had this fingerprint, if its template prints the date."""
    parts = await client.fingerprint_parts(model)
    if "date" not in parts:
        return None
    tomorrow = datetime.date.today() + datetime.timedelta(1)  # It may be so in another time zone.
    dates = (str(tomorrow - datetime.timedelta(days)) for days in range(_DAYS_SEARCHED))
    return next((d for d in dates if system_fingerprint({**parts, "date": d}) == fingerprint), None)


def date_advice(date: str) -> str:
    return f"Only the date that the chat template prints differs: set --chat-template-date {date}."


async def use_recorded_dates(client: BatchClient, recorded: Fingerprints) -> dict[str, str]:
    """Go back to the day of each model's answers. Returns the dates that could not be set."""
    served = await client.fingerprints()
    refused = {}
    for name, fingerprints in recorded.items():
        model = name if name in served else next(iter(served))
        if served[model] in fingerprints:
            continue
        date = await recorded_date(client, model, min(fingerprints))
        if date and not await client.use_date(model, date):
            refused[name] = date
    return refused


class FingerprintGuard:
    """It refuses to let answers of two fingerprints into one file under one model's name."""

    def __init__(self, client: BatchClient, target: Path) -> None:
        self._client = client
        self._target = target
        self._pinned: dict[str | None, str] = {}
        """By a model's name. None stands for the requests that name no model."""

    async def start(
        self,
        recorded: Fingerprints,
        answered: Iterable[BatchRequest],
        unanswered: Iterable[BatchRequest],
    ) -> None:
        """Check that the server would give the answers of earlier runs."""
        dates = await use_recorded_dates(self._client, recorded)
        served = await self._client.fingerprints()
        self._pinned = {name: fingerprint for name, fingerprint in served.items() if fingerprint}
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
            if current and fingerprints != {current}:
                cause = f"{model!r:.200} now has {current}"
                raise self._refusal(name, fingerprints, cause, dates.get(name))
            self._pinned[model] = min(fingerprints)
            if None in examples and model == next(iter(served)):
                self._pinned[None] = min(fingerprints)

    async def check(self, request: BatchRequest, reply: Json) -> None:
        """Stop the job if a reply's fingerprint is not that of its model's other answers."""
        model = reply["model"]
        current = reply["system_fingerprint"]
        for name in (model, request.model):
            if (pinned := self._pinned.setdefault(name, current)) == current:
                continue
            date = await recorded_date(self._client, model, pinned)
            advice = date_advice(date) if date else "Bring the earlier model and settings back."
            raise BatchError(
                f"The fingerprint of {model!r:.200} changed from {pinned} to {current} during "
                f"the job, so the job was stopped. {advice} Then run the command again to go on."
            )

    async def _ask(self, request: BatchRequest | None) -> str | None:
        """Learn a fingerprint from an answer, since a model that is scaled to zero lists none."""
        if request is None:
            return None
        try:
            reply = await self._client.answer(request)
        except ApiError:  # Its lines will get errors, or meet `check`.
            return None
        return reply["system_fingerprint"]

    def _refusal(
        self, name: str, fingerprints: set[str], cause: str, date: str | None = None
    ) -> BatchError:
        advice = date_advice(date) if date else _SAME_MODEL
        return BatchError(
            f"{self._target} holds answers of {name!r:.200} with the fingerprint "
            f"{' and '.join(sorted(fingerprints))}, but {cause}. {advice} Nothing was written."
        )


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
