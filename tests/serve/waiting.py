"""Waiting for an event. Ray's workers import this, so it imports nothing heavy."""

import time


def wait_until(condition, seconds=60, longest_pause=0.25):
    """The pauses grow, since a condition such as a scrape costs the server CPU time."""
    deadline = time.monotonic() + seconds
    pause = 0.02
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s: {condition}"
        time.sleep(pause)
        pause = min(1.5 * pause, longest_pause)
    return result
