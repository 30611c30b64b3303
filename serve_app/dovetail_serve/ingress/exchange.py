"""What surrounds every HTTP exchange: errors in one shape, and clean-up however it ends."""

import contextlib

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from dovetail_serve.ingress.errors import ApiError

CLEANUP = "dovetail.cleanup"
"""The scope's key for an `AsyncExitStack` that closes once the response has ended or been left."""


class Exchange:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        status = None

        async def watch(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            async with contextlib.AsyncExitStack() as cleanup:
                await self._app({**scope, CLEANUP: cleanup}, receive, watch)
        except Exception as error:
            if status is not None:
                raise
            await ApiError.of(error).response()(scope, receive, watch)
