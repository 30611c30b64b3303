"""A thread pool that runs programs. Its workers live in compiled code, and never take the GIL.

One launch is open at a time. Its tasks are cut into a share for each thread, and a thread claims
from its own share before it takes from the others'. The thread that finishes a launch opens the
next. So no thread waits for one that has claimed nothing, and only a few threads hit each counter.
"""

import mmap
import threading
import weakref
from dataclasses import dataclass
from typing import Any

import numba
import numpy as np

from dovetail_kernels.cpu.runtime import atomics
from dovetail_kernels.cpu.runtime.native import (
    Pointer,
    address,
    call_task,
    entry_point,
    function,
    inline,
    pointer_at,
)
from dovetail_kernels.cpu.runtime.program import (
    ARGUMENTS,
    CODE,
    GRAIN,
    MAX_CLAIMS,
    TASKS,
    WORDS,
    Program,
)

# These are places in the pool's shared words. Words that different threads write are a line apart.
_LINE = 16
_OPEN = 0  # A ticket: the open launch's number and its claims. It has no claims between programs.
_LAUNCH = 1  # The open launch's address. Only a thread that holds a claim may follow it.
_END = 2
_SLEEPING = 3
_WAKE_UPS = 4
_ENDED_AT = 5  # When the last program ended, in microseconds.
_FINISHED = _LINE
_SHARES = 2 * _LINE  # For each thread: a ticket with the claims taken from its share, and a count.

_TEAM = 8  # So many shares count their finished claims together, and then add them to the total.
_NEXT_NUMBER = MAX_CLAIMS + 1
_NUMBERS = (1 << 62) - _NEXT_NUMBER
_CLOSED = -1

_PATIENT_SPINS = 32  # After so many, a waiting thread looks for work in every share.
_SPINS_PER_LOOK = 64  # It reads the clock this seldom.

# A waiting thread spins, then offers its core to others, and then sleeps. These are microseconds.
_YIELD_AFTER = 30
_SLEEP_IN_LAUNCH = 100  # The last task's thread may have lost its core, and can have this one.
_SLEEP_BETWEEN_PROGRAMS = 1000  # This outlasts the Python between two steps of a few rows.


@inline
def _run_tasks(launch: Pointer, claim: int) -> None:
    first = claim * launch[GRAIN]
    for task in range(first, min(first + launch[GRAIN], launch[TASKS])):
        call_task(launch[CODE], launch + ARGUMENTS, task)


@inline
def _publish(pool: Pointer, ticket: int) -> None:
    atomics.exchange(pool + _OPEN, ticket)
    if atomics.load(pool + _SLEEPING) and atomics.exchange(pool + _SLEEPING, 0):
        atomics.fetch_and_add(pool + _WAKE_UPS, 1)
        atomics.wake_all(pool + _WAKE_UPS)


@function
def _open_from(pool: Pointer, place: int) -> None:
    """Open the next launch that threads can share. This thread runs the small ones before it."""
    claims = 0
    while place < pool[_END]:
        launch = pointer_at(place, np.int64)
        claims = (launch[TASKS] + launch[GRAIN] - 1) // launch[GRAIN]
        if claims > 1:
            break
        _run_tasks(launch, 0)
        claims = 0
        place += 8 * WORDS
    pool[_LAUNCH] = place
    if not claims:
        pool[_ENDED_AT] = atomics.microseconds()
    _publish(pool, (pool[_OPEN] + _NEXT_NUMBER) & _NUMBERS | claims)


@inline
def _first_claim(ticket: int, share: int, threads: int) -> int:
    return (min(share, threads) * (ticket & MAX_CLAIMS) + threads - 1) // threads


@inline
def _claim(pool: Pointer, ticket: int, share: int, size: int) -> int:
    """The next place in a share of this size, or -1 if the launch has no more there."""
    word = pool + (_SHARES + share * 2 * _LINE)
    while True:
        found = atomics.load(word)
        taken = found & MAX_CLAIMS
        if found & _NUMBERS != ticket & _NUMBERS:
            if atomics.load(pool + _OPEN) != ticket:
                return -1
            taken = 0
        if taken >= size:
            return -1
        if atomics.compare_and_swap(word, found, ticket & _NUMBERS | taken + 1):
            return taken


@inline
def _completes(count: Pointer, done: int, whole: int) -> bool:
    """Add to a count. The thread that completes it clears it for the next launch."""
    if done < whole and atomics.fetch_and_add(count, done) + done < whole:
        return False
    count[0] = 0
    return True


@function
def _work_on(pool: Pointer, ticket: int, share: int, threads: int) -> bool:
    """Run what is left of a share, and tell whether anything was."""
    first = _first_claim(ticket, share, threads)
    size = _first_claim(ticket, share + 1, threads) - first
    done = 0
    place = _claim(pool, ticket, share, size)
    while place >= 0:
        _run_tasks(pointer_at(pool[_LAUNCH], np.int64), first + place)
        done += 1
        place = _claim(pool, ticket, share, size) if place + 1 < size else -1
    if not done:
        return False
    leader = share - share % _TEAM
    of_team = _first_claim(ticket, leader + _TEAM, threads) - _first_claim(ticket, leader, threads)
    team = pool + (_SHARES + (leader * 2 + 1) * _LINE)
    claims = ticket & MAX_CLAIMS
    if _completes(team, done, of_team) and _completes(pool + _FINISHED, of_team, claims):
        _open_from(pool, pool[_LAUNCH] + 8 * WORDS)
    return True


@inline
def _sleep(pool: Pointer, ticket: int) -> None:
    wake_ups = atomics.load(pool + _WAKE_UPS)
    atomics.exchange(pool + _SLEEPING, 1)
    if atomics.load(pool + _OPEN) == ticket:
        atomics.sleep_on(pool + _WAKE_UPS, wake_ups)


@function
def _take_part(pool: Pointer, ticket: int, thread: int, threads: int) -> None:
    """Work on an open launch, and wait until another ticket is out."""
    shares = threads if ticket & MAX_CLAIMS else 0
    for step in range(shares):
        if atomics.load(pool + _OPEN) != ticket:
            return
        if not _work_on(pool, ticket, (thread + step) % threads, threads) and step:
            break
    spins = 0
    since = 0
    while atomics.load(pool + _OPEN) == ticket:
        spins += 1
        atomics.pause()
        if spins == _PATIENT_SPINS:
            for step in range(2, shares):
                _work_on(pool, ticket, (thread + step) % threads, threads)
            since = atomics.microseconds()
        elif spins % _SPINS_PER_LOOK == 0:
            waited = atomics.microseconds() - since
            if waited > (_SLEEP_IN_LAUNCH if shares else _SLEEP_BETWEEN_PROGRAMS):
                _sleep(pool, ticket)
            elif waited > _YIELD_AFTER:
                atomics.yield_core()


@inline
def _finish(pool: Pointer, threads: int) -> None:
    ticket = atomics.load(pool + _OPEN)
    while ticket & MAX_CLAIMS:
        _take_part(pool, ticket, 0, threads)
        ticket = atomics.load(pool + _OPEN)


@numba.njit(nogil=True, cache=True)
@entry_point
def _submit(words: Any, threads: int, table: int, size: int, wait: bool) -> int:
    """Finish the last program, and start the one at this address. Tell when the last one ended."""
    pool = address(words)
    _finish(pool, threads)
    ended_at = pool[_ENDED_AT]
    if size:
        pool[_END] = table + size
        _open_from(pool, table)
    if wait:
        _finish(pool, threads)
    return ended_at


@numba.njit(nogil=True, cache=True)
@entry_point
def _serve(words: Any, threads: int, thread: int) -> None:
    pool = address(words)
    ticket = atomics.load(pool + _OPEN)
    while ticket != _CLOSED:
        _take_part(pool, ticket, thread, threads)
        ticket = atomics.load(pool + _OPEN)


@numba.njit(nogil=True, cache=True)
@entry_point
def _close(words: Any, threads: int) -> None:
    _finish(address(words), threads)
    _publish(address(words), _CLOSED)


_NOTHING = Program([])


@dataclass
class Started:
    """A program that was left to the workers."""

    program: Program | None
    ended_at: float = 0.0
    """In seconds of `time.monotonic`. It is set once the pool has been waited for."""


class ThreadPool:
    """Runs programs on the calling thread and `threads - 1` workers."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        # A mapping starts on a cache line. So does a tensor, but the last worker frees the words,
        # and a daemon thread that frees a tensor while Python exits aborts the process.
        size = 8 * (_SHARES + threads * 2 * _LINE)
        self._words = np.frombuffer(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE), np.int64)
        self._lock = threading.Lock()
        self.started: Started | None = None
        if threads > 1:
            # Both are compiled here: a finaliser can interrupt the compiler, and a worker that
            # compiled would join late.
            kind = numba.typeof(self._words)
            _close.compile((kind, numba.int64))
            _serve.compile((kind, numba.int64, numba.int64))
            weakref.finalize(self, _close, self._words, threads).atexit = False
        for thread in range(1, threads):
            arguments = self._words, threads, thread
            threading.Thread(target=_serve, args=arguments, name="kernels", daemon=True).start()

    def run(self, program: Program, wait: bool = True) -> None:
        """Without `wait`, the workers go on alone until the next call."""
        with self._lock:
            before = self.started
            if not wait:  # This comes first, so that an interrupt cannot hide a running program.
                self.started = Started(program)
            ended_at = _submit(self._words, self.threads, program.address, program.size, wait)
            if wait:
                self.started = None
            if before:
                before.ended_at = ended_at / 1e6
                before.program = None

    def wait(self) -> None:
        if self.started:
            self.run(_NOTHING)
