"""Rewrite the records from the Dovetail that this Python has installed.

Run it in this checkout, with the Python of a checkout of the release:

    ../release/.venv/bin/python -m tests.released.record [python] [flags] [http] [answers]

Record from a later commit only to correct a wrong result, and read the diff.
"""

import json
import sys
import tempfile
import textwrap
from pathlib import Path

import dovetail_engine
from tests.conftest import SMOLLM2
from tests.released import FOLDER, answers, surface


def _python(folder):
    return surface.python_names()


def _flags(folder):
    return {command: surface.flags(command) for command in surface.COMMANDS}


def _http(folder):
    from tests.serve.running import dovetail_serve

    with dovetail_serve(folder, SMOLLM2, "--device", "cpu", "--max-model-len", 256) as server:
        return {"routes": surface.routes(server.http), "metrics": surface.metrics(server.http)}


def _answers(folder):
    return {case: answers.answers(case, folder / case, lambda: SMOLLM2) for case in answers.CASES}


RECORDS = {"python": _python, "flags": _flags, "http": _http, "answers": _answers}


def _text(value, depth=0):
    """JSON with one line for each entry of the second level, or several for a long list."""
    indent = "  " * (depth + 1)
    if depth == 2 and isinstance(value, list) and value:
        lines = textwrap.wrap(json.dumps(value)[1:-1], 94, break_on_hyphens=False)
    elif depth < 2 and value:
        entries = [f"{json.dumps(key)}: {_text(part, depth + 1)}" for key, part in value.items()]
        lines = [f",\n{indent}".join(entries)]
    else:
        return json.dumps(value)
    opening, closing = "[]" if isinstance(value, list) else "{}"
    return "\n".join([opening, *(indent + line for line in lines), indent[2:] + closing])


def main():
    print(f"Recording from {Path(dovetail_engine.__file__).parents[2]}.")
    for name in sys.argv[1:] or RECORDS:
        with tempfile.TemporaryDirectory() as folder:
            (FOLDER / f"{name}.json").write_text(_text(RECORDS[name](Path(folder))) + "\n")


if __name__ == "__main__":
    main()
