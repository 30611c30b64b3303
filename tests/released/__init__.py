"""What commit 35d3afe, the first release, offered and answered. Later commits must keep both.

The code here uses only public interfaces, so that it also runs on that commit: see `record`.
"""

import json
from pathlib import Path

FOLDER = Path(__file__).parent


def recorded(name):
    return json.loads((FOLDER / f"{name}.json").read_text())


def lost(old, new, where=""):
    """What `old` holds and `new` does not. Dicts and lists may gain entries."""
    if isinstance(old, dict):
        found = [f"{where}{key} is gone" for key in old if key not in new]
        for key in filter(new.__contains__, old):
            found += lost(old[key], new[key], f"{where}{key}: ")
        return found
    if isinstance(old, list):
        return [f"{where}{entry} is gone" for entry in old if entry not in new]
    return [] if old == new else [f"{where}{old!r} is now {new!r}"]
