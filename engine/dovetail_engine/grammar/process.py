"""The engine's end of the sandbox, in which each grammar is compiled first."""

import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable, Mapping
from typing import NamedTuple

from dovetail_engine.grammar.limits import CheckedGrammar, CompileLimits
from dovetail_engine.protocol.constraints import StructuredOutput, ToolUse
from dovetail_engine.protocol.errors import GRAMMAR_BUSY, RequestError

_ENVIRONMENT = {
    "TOKENIZERS_PARALLELISM": "false",  # A process that forks must have only one thread.
    "MALLOC_ARENA_MAX": "1",  # Further arenas would reserve much of the limit on memory.
    "RUST_BACKTRACE": "0",
}


class CompileJob(NamedTuple):
    structure: StructuredOutput | None
    use: ToolUse | None
    special_tokens: Mapping[bytes, int]
    """The special tokens that the output parser sees, by their text."""
    limits: CompileLimits
    frame: str | None = None

    @property
    def param(self) -> str:
        return self.structure.param if self.structure else "tools"


class CompileReport(NamedTuple):
    grammar: CheckedGrammar
    memory_bytes: int
    """About how much memory its matcher takes."""
    unenforced: tuple[str, ...]
    """Why some tools that are not strict take any object."""


def busy_error() -> RequestError:
    return RequestError("The server is busy compiling grammars. Try again.", code=GRAMMAR_BUSY)


def _stop(process: subprocess.Popen[bytes], control: socket.socket, owner: int) -> None:
    control.close()
    if os.getpid() == owner and process.poll() is None:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()


class SandboxProcess:
    """Starts `sandbox.py` in a new interpreter, and again if it has died. Any thread may use it.

    `tokenizer` gives the arguments of an `LLTokenizer`.
    """

    def __init__(self, tokenizer: Callable[[], tuple[str, list[int] | None]]) -> None:
        self._tokenizer = tokenizer
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None

    def start(self) -> None:
        with self._lock:
            self._ensure_running()

    def compile(self, job: CompileJob) -> CompileReport | RequestError:
        """Returns the verdict on a grammar. It raises only for a cause that may pass."""
        ours, theirs = socket.socketpair()
        with ours, ours.makefile("rb") as replies:
            try:
                with theirs, self._lock:
                    self._ensure_running()
                    socket.send_fds(self._control, [b"."], [theirs.fileno()])
                ours.settimeout(2 * job.limits.wall_seconds)
                ours.sendall(pickle.dumps(job))
                status, verdict = pickle.load(replies)
            except (OSError, EOFError, pickle.UnpicklingError) as error:
                raise RuntimeError("The process that compiles grammars has failed.") from error
        if status == 0:
            return pickle.loads(verdict)
        if status == -signal.SIGALRM:
            raise busy_error()
        if status == -signal.SIGKILL:
            raise RuntimeError("A grammar's compile was killed. The machine may be out of memory.")
        if status == -signal.SIGXCPU:
            problem = f"did not compile within {job.limits.cpu_seconds} s"
        else:
            memory = job.limits.memory_bytes >> 20
            problem = f"is nested too deeply, or needs over {memory} MiB to compile"
        return RequestError.for_field(job.param, f"{problem}. Simplify it.")

    def _ensure_running(self) -> None:
        if self._process and self._process.poll() is None:
            return
        self._control, theirs = socket.socketpair()
        with theirs:
            # A session of its own keeps Ctrl-C from it, and lets it be killed with its children.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", f"{__package__}.sandbox", str(os.getpid())],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                env=os.environ | _ENVIRONMENT | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
                start_new_session=True,
            )
        weakref.finalize(self, _stop, self._process, self._control, os.getpid())
        setup = pickle.dumps(self._tokenizer())
        self._control.sendall(len(setup).to_bytes(8) + setup)
