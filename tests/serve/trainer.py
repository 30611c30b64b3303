"""A trainer's view of a server, with a fresh engine's answers on each of its checkpoints."""

import contextlib
import functools
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from dovetail_engine import LLM, SamplingParams
from tests.engine.driving import random_prompt
from tests.serve.failover import Brake
from tests.training import trained

PROMPT = random_prompt(70)
TOKENS = 40


class Seen(NamedTuple):
    fingerprint: str
    tokens: list
    logprobs: list


def body_for(seed, **fields):
    body = {"prompt": PROMPT, "seed": seed, "max_tokens": TOKENS, "ignore_eos": True}
    return body | {"logprobs": 0, "return_token_ids": True} | fields


def seen_in(chunks):
    """What a completion's chunks, or its one whole reply, hold of its first choice."""
    assert all("error" not in chunk for chunk in chunks), chunks[-1]
    choices = [chunk["choices"][0] for chunk in chunks]
    scored = [choice["logprobs"] for choice in choices if choice["logprobs"]]
    return Seen(
        chunks[-1]["system_fingerprint"],
        [token for choice in choices for token in choice.get("token_ids", ())],
        [each for part in scored for each in part["token_logprobs"]],
    )


class Trainer:
    """`root` is the server's weight_update_dir, and has a copy of its model in `base`."""

    def __init__(self, server, root, **settings):
        self.server = server
        self.root = root
        self.brake = Brake(root)
        self._settings = {"device": "cpu", "logits_processors": ["tests.plugins:dawdle"]} | settings
        self._fresh_engine = functools.cache(self._fresh_engine)

    def step(self, number):
        """The name of a checkpoint, which is saved if it is not there."""
        name = f"step-{number}"
        if not (self.root / name).exists():
            trained(self.root / "base", self.root / name, seed=number)
        return name

    def call(self, path, **body):
        reply = self.server.post(path, **body)
        assert reply.status_code == 200, reply.text
        return reply.json()

    def refusal(self, path, status=400, **body):
        reply = self.server.post(path, **body)
        assert reply.status_code == status, reply.text
        return reply.json()["error"]["message"]

    def update(self, name, **fields):
        return self.call("/update_weights", weight_dir=str(self.root / name), **fields)

    def answer(self, seed=1, **fields):
        return seen_in([self.call("/v1/completions", **body_for(seed, **fields))])

    def stream(self, seed=1, on_chunk=lambda: None, **fields):
        chunks = []
        body = body_for(seed, stream=True, **fields)
        with self.server.http.stream("POST", "/v1/completions", json=body) as response:
            assert response.status_code == 200, response.read()
            for line in response.iter_lines():
                if "{" in line:
                    chunks.append(json.loads(line.removeprefix("data: ")))
                    on_chunk()
        return chunks

    @contextlib.contextmanager
    def slow_stream(self, seed=1, **fields):
        """A stream that has begun, and crawls until the block ends. It gives a future of chunks."""
        begun = threading.Event()
        with ThreadPoolExecutor(1) as thread, self.brake.applied():
            chunks = thread.submit(self.stream, seed, begun.set, **self.brake.fields | fields)
            assert begun.wait(60)
            yield chunks

    def fresh(self, name, seed=1, adapter=None):
        llm = self._fresh_engine(name, adapter)
        params = SamplingParams(seed=seed, max_tokens=TOKENS, ignore_eos=True, logprobs=0)
        (result,) = llm.generate(PROMPT, params, lora=adapter)
        (choice,) = result.outputs
        pairs = zip(choice.token_ids, choice.logprobs, strict=True)
        logprobs = [each[token].logprob for token, each in pairs]
        return Seen(result.system_fingerprint, choice.token_ids, logprobs)

    def copies(self, kind="weights"):
        return [*self.root.glob(f".dovetail/*/{kind}/*")]

    def _fresh_engine(self, name, adapter):
        adapters = {adapter: str(self.root / adapter)} if adapter else {}
        return LLM(self.root / name, lora_modules=adapters, **self._settings)
