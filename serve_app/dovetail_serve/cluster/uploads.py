"""Large images follow their call to a replica, in pieces.

In one message they would be copied several times with the GIL held, at both ends, and would be past
what Serve's gRPC takes. A call that is refused, or that becomes a feed, also sends none of them.
"""

import asyncio
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace

from dovetail_engine.protocol.request import Request
from dovetail_serve.cluster.messages import FileSlice, GenerateCall

PIECE_BYTES = 2 << 20
MAX_INLINE_BYTES = 1 << 20
"""Images that come to no more than this go in the call itself."""

Files = Mapping[bytes, bytes]
"""Images' files, by their digests."""


def _with_files(job: GenerateCall, files: Files) -> list[Request]:
    """The choices of a chat share their images."""
    images = tuple(replace(image, data=files[image.digest]) for image in job.requests[0].images)
    return [replace(request, images=images) for request in job.requests]


def split_off_files(job: GenerateCall) -> tuple[GenerateCall, Files]:
    """Give the call to send, and the files that must follow it."""
    images = job.requests[0].images
    if sum(len(image.data) for image in images) <= MAX_INLINE_BYTES:
        return job, {}
    files = {image.digest: image.data for image in images}
    requests = _with_files(job, dict.fromkeys(files, b""))
    return job._replace(requests=requests, upload_bytes=sum(map(len, files.values()))), files


def in_pieces(files: Files) -> Iterator[list[FileSlice]]:
    piece: list[FileSlice] = []
    size = 0
    for digest, data in files.items():
        for start in range(0, len(data), PIECE_BYTES):
            content = data[start : start + PIECE_BYTES]
            if size + len(content) > PIECE_BYTES:
                yield piece
                piece = []
                size = 0
            piece.append(FileSlice(digest, content))
            size += len(content)
    yield piece


class Upload:
    """The replica's end, which gathers the pieces of one call."""

    def __init__(self, job: GenerateCall) -> None:
        self._job = job
        self._missing_bytes = job.upload_bytes
        self._slices: dict[bytes, list[bytes]] = defaultdict(list)
        self.complete: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    def add(self, piece: list[FileSlice]) -> None:
        for digest, content in piece:
            self._slices[digest].append(content)
            self._missing_bytes -= len(content)
        if not self._missing_bytes:
            self.complete.set_result(None)

    def requests(self) -> list[Request]:
        """Give the call's requests with their files. Do not call this on the event loop."""
        files = {digest: b"".join(self._slices.pop(digest)) for digest in [*self._slices]}
        return _with_files(self._job, files)
