"""The program in which grammars are compiled first, where a crash or a hang harms nothing.

It builds the tokenizer once, and forks for each grammar, so every compile has limits of its own
and a killed one costs the next nothing. Its standard input is a socket to the engine, which sends
the tokenizer and then one new socket for each job.
"""

import contextlib
import os
import pickle
import resource
import select
import signal
import socket
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import llguidance
import psutil

from dovetail_engine.grammar.lark import LarkWriter
from dovetail_engine.grammar.limits import NICENESS, CompileLimits, run_on_stack
from dovetail_engine.grammar.literals import LiteralChecker
from dovetail_engine.grammar.process import CompileJob, CompileReport
from dovetail_engine.protocol.errors import RequestError

# Each is half of what the engine has for the same work, so what fits here fits there.
_COMPILE_STACK = 16 << 20
_MASK_STACK = 1 << 20


def _fork(work: Callable[[], object]) -> int:
    if pid := os.fork():
        return pid
    try:
        work()
        os._exit(0)
    finally:
        os._exit(1)


def _confine(limits: CompileLimits) -> None:
    """The operating system enforces these, so they also stop native code."""
    memory = psutil.Process().memory_info().vms + limits.memory_bytes
    wanted = {resource.RLIMIT_CPU: limits.cpu_seconds, resource.RLIMIT_AS: memory}
    for kind, limit in (wanted | {resource.RLIMIT_CORE: 0}).items():
        _, hard = resource.getrlimit(kind)
        resource.setrlimit(kind, (limit if hard < 0 else min(limit, hard), hard))
    for number in (signal.SIGALRM, signal.SIGXCPU):
        signal.signal(number, signal.SIG_DFL)
    signal.alarm(limits.wall_seconds)
    with contextlib.suppress(OSError):  # If the machine runs out of memory, this goes first.
        Path("/proc/self/oom_score_adj").write_text("1000")
    os.dup2(1, 2)  # A crash is reported to the caller, and need not fill the server's log.


def _compile(
    job: CompileJob, tokenizer: Any, checker: LiteralChecker
) -> CompileReport | RequestError:
    writer = LarkWriter(job.structure, job.use, job.special_tokens, checker, job.frame)
    before = psutil.Process().memory_info().rss
    try:
        grammar = run_on_stack(_COMPILE_STACK, writer.write)
        matcher = run_on_stack(_COMPILE_STACK, lambda: grammar.matcher(tokenizer))
        if not matcher.is_error():
            run_on_stack(_MASK_STACK, matcher.compute_bitmask)
        if error := matcher.get_error():
            return run_on_stack(_COMPILE_STACK, lambda: writer.blame(error))
    except RequestError as refusal:
        return refusal
    except UnicodeError:
        return RequestError.for_field(job.param, "holds a lone surrogate, which is not text.")
    used = psutil.Process().memory_info().rss - before
    return CompileReport(grammar, used, tuple(writer.unenforced))


def _supervise(connection: socket.socket, tokenizer: Any, checker: LiteralChecker) -> None:
    """Compiles one job in a child, and sends the engine its exit status and what it wrote."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    job = pickle.load(connection.makefile("rb"))
    reader, writer = os.pipe()

    def work() -> None:
        connection.close()
        _confine(job.limits)
        with os.fdopen(writer, "wb") as pipe:
            pickle.dump(_compile(job, tokenizer, checker), pipe)

    child = _fork(work)
    os.close(writer)
    verdict = os.fdopen(reader, "rb").read()
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    connection.sendall(pickle.dumps((status, verdict)))


def _receive(control: socket.socket, size: int) -> bytearray:
    data = bytearray()
    while len(data) < size:
        if not (part := control.recv(min(size - len(data), 1 << 20))):
            sys.exit()
        data += part
    return data


def _serve(control: socket.socket, engine: int) -> None:
    source, ends = pickle.loads(_receive(control, int.from_bytes(_receive(control, 8))))
    tokenizer = llguidance.LLTokenizer(source, eos_token=ends)
    checker = LiteralChecker(tokenizer)
    os.nice(NICENESS)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The system reaps the children.

    def accept(descriptor: int) -> None:
        with socket.socket(fileno=descriptor) as connection:
            _fork(lambda: _supervise(connection, tokenizer, checker))

    # The socket closes when the engine dies, unless the engine's process has forked.
    while os.getppid() == engine:
        if select.select([control], [], [], 1)[0]:
            _, descriptors, _, _ = socket.recv_fds(control, 1, 1)
            if not descriptors:
                return
            accept(descriptors[0])


if __name__ == "__main__":
    with contextlib.suppress(ConnectionError):
        _serve(socket.socket(fileno=0), int(sys.argv[1]))
    os.killpg(os.getpid(), signal.SIGKILL)  # This takes every compile with it.
