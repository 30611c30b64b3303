"""Makes a call from its body, and waits until an engine admits it."""

import asyncio
import time
from collections.abc import Callable
from typing import Any

from dovetail_engine.loader.lora.retry import RETRY_PAUSE_S, should_retry
from dovetail_engine.protocol.errors import RequestError
from dovetail_serve.ingress.engine_call import EngineCall
from dovetail_serve.ingress.http.exchange import Exchange
from dovetail_serve.ingress.http.lanes import Lanes


async def start_call(
    prepare: Callable[[bytes], EngineCall[Any, Any]], body: bytes, lanes: Lanes, exchange: Exchange
) -> EngineCall[Any, Any]:
    """The answer is aborted with the exchange.

    If the call's adapter is replaced before a replica has read it, the whole call is made again.
    So its prompt, its weights and its fingerprint all come from one version.
    """
    started = time.monotonic()
    while True:
        try:
            call = await lanes.run(prepare, body)
            exchange.answer = call.answer
            await call.start(exchange.cleanup)
            return call
        except RequestError as error:
            if not should_retry(error, started):
                raise
        await asyncio.sleep(RETRY_PAUSE_S)
