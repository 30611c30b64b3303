"""Sending a whole reply."""

import asyncio
from collections.abc import AsyncIterator, Iterator, Mapping

from starlette.responses import Response, StreamingResponse

from dovetail_serve.ingress.encoding import encode_in_pieces

_BLOCK_BYTES = 32 << 10


def _take_block(pieces: Iterator[bytes | bytearray]) -> bytes:
    block = bytearray()
    for piece in pieces:
        block += piece
        if len(block) >= _BLOCK_BYTES:
            break
    return bytes(block)


def json_response(
    reply: Mapping[str, object], headers: Mapping[str, str] | None = None
) -> Response:
    """A large reply is encoded as it is sent, and other requests get a turn after each block."""
    pieces = encode_in_pieces(reply)
    first = _take_block(pieces)
    if len(first) < _BLOCK_BYTES:
        return Response(first, 200, headers, "application/json")

    async def blocks() -> AsyncIterator[bytes]:
        yield first
        while block := _take_block(pieces):
            yield block
            await asyncio.sleep(0)

    return StreamingResponse(blocks(), 200, headers, "application/json")
