"""Batch files, and the work of `dovetail batch` and `dovetail verify` in this process."""

import asyncio
import contextlib
import json

from dovetail_serve.cli.batching.local import LocalClient
from dovetail_serve.cli.batching.running import run_batch
from dovetail_serve.cli.batching.verifying import verify_batch
from dovetail_serve.settings import load_settings

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"


def line(name, url=CHAT, **body):
    if url in (CHAT, "/v1/messages"):
        body = {"messages": [{"role": "user", "content": f"Say {name}"}]} | body
    return {"custom_id": name, "method": "POST", "url": url, "body": {"max_tokens": 40} | body}


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read(path):
    return [json.loads(text) for text in path.read_bytes().splitlines()]


def body_of(result):
    return result["response"]["body"]


def answers(path):
    """What must be the same in every run: all but the server's ids and times."""
    choices = lambda r: r["response"] and body_of(r).get("choices")  # noqa: E731
    return sorted((r["id"], r.get("seed"), str(r["error"]), str(choices(r))) for r in read(path))


def edited_fields(value, path=""):
    """Yield each path in a JSON value, with a copy in which that one field is changed or gone."""
    if isinstance(value, dict):
        for name, inner in value.items():
            yield f"{path}.{name} is gone", {key: value[key] for key in value if key != name}
            for place, edited in edited_fields(inner, f"{path}.{name}"):
                yield place, value | {name: edited}
    elif isinstance(value, list) and value:
        yield f"{path} is longer", [*value, value[-1]]
        for place, edited in edited_fields(value[-1], f"{path}[-1]"):
            yield place, [*value[:-1], edited]
    elif isinstance(value, bool):
        yield path, not value
    elif isinstance(value, int | float) and not path.endswith((".created", ".created_at")):
        yield path, value + 1000 if path.endswith(".cached_tokens") else value + 1
    else:
        yield path, f"{value}x"


class Local:
    """Runs the commands' work on engines in this process."""

    def __init__(self, config=None, **settings):
        self._runner = asyncio.Runner()
        self.client = self.load(config, **settings)

    def load(self, config=None, **settings):
        async def on_the_loop():
            return LocalClient(load_settings(settings, config))

        return self.run(on_the_loop())

    def run(self, work):
        return self._runner.run(work)

    def close(self):
        self.client.stop()
        self._runner.close()
        del self.client

    def succeeds(self, source, target, concurrency=0):
        return self.run(run_batch(source, target, contextlib.nullcontext(self.client), concurrency))

    def batch(self, source, target, concurrency=0):
        self.succeeds(source, target, concurrency)
        return read(target)

    def verify(self, source, target, partial=False):
        connection = contextlib.nullcontext(self.client)
        return self.run(verify_batch(source, target, connection, 0, partial))
