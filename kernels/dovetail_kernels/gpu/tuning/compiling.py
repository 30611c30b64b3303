"""Compiles many tiles side by side, since Triton's compiler mostly runs without the GIL."""

import contextlib
import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from unittest import mock

import triton

from dovetail_kernels.gpu.tuning.tiles import Tile, TileRunner

_MOST_THREADS = 16


def compile_tiles(run: TileRunner, tiles: Iterable[Tile]) -> None:
    """Nothing is launched. A tile that does not compile raises its error when it is first run.

    Meanwhile every launch in the process only compiles, so this is not for one that serves.
    """
    launch = triton.JITFunction.run

    def compile_only(kernel: Any, *arguments: Any, **options: Any) -> Any:
        return launch(kernel, *arguments, **options | {"warmup": True})

    if triton.knobs.runtime.interpret:
        return
    threads = ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), _MOST_THREADS))
    try:
        with (
            mock.patch.object(triton.JITFunction, "run", compile_only),
            triton.AsyncCompileMode(threads, ignore_errors=True),
        ):
            for tile in tiles:
                with contextlib.suppress(Exception):
                    run(tile)
    finally:
        threads.shutdown(cancel_futures=True)  # After an interrupt, some are still queued.
