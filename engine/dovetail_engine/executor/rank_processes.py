"""Ranks as child processes, for an engine that runs without Ray. They end with their group."""

import os
import pickle
import subprocess
import sys
import threading
from typing import NamedTuple

from dovetail_engine.executor.following import follow
from dovetail_engine.loader.checkpoint import Checkpoint
from dovetail_engine.protocol.options import EngineOptions
from dovetail_engine.ranks import numa
from dovetail_engine.ranks.group import RankGroup
from dovetail_engine.ranks.meeting import Meeting, RankInvitation, join
from dovetail_engine.worker.device import rank_gpus, use_gpu
from dovetail_engine.worker.loading import ModelSource


class _Assignment(NamedTuple):
    checkpoint: tuple[str, str | None, str | None]
    options: EngineOptions
    stage: int
    invitation: RankInvitation
    rank: int
    gpu: int | None


def start_rank_processes(
    checkpoint: Checkpoint, options: EngineOptions, stage: int = 0
) -> RankGroup:
    """This process is the first rank. The others take the GPUs that follow its own."""
    size = options.tensor_parallel_size
    gpus = rank_gpus(options)
    meeting = Meeting(["here"] * size)
    children = [
        _start(_Assignment(checkpoint.named, options, stage, meeting.invitation, rank, gpus[rank]))
        for rank in range(1, size)
    ]

    def kill_children() -> None:
        for child in children:
            child.kill()

    try:
        ranks = meeting.wait(lambda: all(child.returncode is None for child in children))
        ranks.when_closed(kill_children)  # One that is frozen would never notice the end.
    except BaseException:
        kill_children()
        raise
    return ranks


def _start(assignment: _Assignment) -> "subprocess.Popen[bytes]":
    """It has a session of its own, so that an interrupt at the terminal reaches only its parent."""
    child = subprocess.Popen(
        [sys.executable, "-P", "-c", f"import {__name__} as rank; rank.main()"],
        stdin=subprocess.PIPE,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
        start_new_session=True,
    )
    os.sched_setaffinity(child.pid, numa.allowed_cores())  # An earlier engine may have pinned us.
    threading.Thread(target=child.communicate, args=[pickle.dumps(assignment)], daemon=True).start()
    return child


def main() -> None:
    assignment: _Assignment = pickle.load(sys.stdin.buffer)
    options = assignment.options
    if assignment.gpu is not None:
        use_gpu(assignment.gpu)
    ranks = join(assignment.invitation, assignment.rank)
    follow(
        ranks,
        lambda: ModelSource.open(Checkpoint(*assignment.checkpoint), options),
        options,
        assignment.stage,
    )
    os._exit(0)  # Closing a process group in good order would wait for ranks that are gone.
