"""Plug-ins for the tests, most of them badly behaved."""

import os
import time
from pathlib import Path


def boost(logits, tokens, arguments):
    logits[arguments["token"]] += arguments["by"]


def spell(logits, tokens, arguments):
    """Emit the given tokens, then leave the choice to the model."""
    return arguments[len(tokens.output)] if len(tokens.output) < len(arguments) else None


def sharpen(logits, tokens, arguments):
    return logits * 3


sharpen.argmax_invariant = True


def misbehave(logits, tokens, arguments):
    """Fail at the third token: only the first time, if a path is given to remember that by."""
    if len(tokens.output) != 2:
        return
    if once := arguments.get("once"):
        if Path(once).exists():
            return
        Path(once).touch()
    logits.zero_()
    if arguments["how"] == "hang":
        time.sleep(600)
    if arguments["how"] == "die":
        os._exit(1)
    raise ValueError("on purpose")


def dawdle(logits, tokens, arguments):
    """Hold an answer back for as long as the given file exists, without changing it."""
    if Path(arguments).exists():
        time.sleep(0.1)


def nap(logits, tokens, arguments):
    """Take the given seconds over each token, without changing it."""
    time.sleep(arguments)


PATHS = [f"tests.plugins:{name}" for name in ("boost", "spell", "sharpen", "misbehave")]
