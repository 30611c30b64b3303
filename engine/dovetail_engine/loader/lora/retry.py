"""Makes a request again if its adapter was replaced before an engine had read it."""

import functools
import time
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from dovetail_engine.loader.lora.files import STALLED_S
from dovetail_engine.protocol.errors import RequestError
from dovetail_engine.protocol.lora import ADAPTER_CHANGING

RETRY_PAUSE_S = 0.05

P = ParamSpec("P")
T = TypeVar("T")


def should_retry(error: RequestError, started: float) -> bool:
    """`started` is the monotonic time of the first attempt."""
    return error.code == ADAPTER_CHANGING and time.monotonic() - started < STALLED_S


def retry_while_changing(attempt: Callable[P, T]) -> Callable[P, T]:
    """`attempt` must look its adapter up anew each time, and with it the template."""

    @functools.wraps(attempt)
    def retrying(*args: P.args, **kwargs: P.kwargs) -> T:
        started = time.monotonic()
        while True:
            try:
                return attempt(*args, **kwargs)
            except RequestError as error:
                if not should_retry(error, started):
                    raise
            time.sleep(RETRY_PAUSE_S)

    return retrying
