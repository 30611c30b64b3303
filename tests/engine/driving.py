"""Running an engine by hand, and seeing the logits that it draws from."""

import random
from collections import defaultdict
from dataclasses import dataclass, field
from unittest import mock

from dovetail_engine import SamplingParams
from dovetail_engine.builder import load_engine
from dovetail_engine.loader.checkpoint import Checkpoint
from dovetail_engine.protocol.options import EngineOptions
from dovetail_engine.protocol.request import Request

PLAIN = {"device": "cpu", "replay_cache_mb": 0, "speculation": "off"}
"""An engine that computes every token, one at a time."""


def engine_for(folder, pool=None, paced=False, **options):
    options = EngineOptions(**PLAIN | options)
    return load_engine(Checkpoint(str(folder)), options, pool=pool, paced=paced)


def random_prompt(length, seed=0, vocab=290):
    return random.Random(seed).choices(range(2, vocab), k=length)


def request(name, prompt, seed=0, index=0, **params):
    return Request(name, index, prompt, SamplingParams(**{"ignore_eos": True} | params), seed)


@dataclass
class Result:
    outputs: list = field(default_factory=list)
    logits: list = field(default_factory=list)

    @property
    def events(self):
        return [output.event for output in self.outputs if output.event]

    @property
    def tokens(self):
        return [event.token for event in self.events]

    @property
    def text(self):
        return "".join(output.text for output in self.outputs)


def submit(engine, *requests):
    prepared = [engine.prepare(r) for r in requests]
    engine.add(sequence for sequence, _ in prepared)
    return [output for _, outputs in prepared for output in outputs]


def run(engine, *requests):
    """Each request's result, by its id."""
    logits, sampler = defaultdict(list), engine.executor.worker.sampler
    sample = sampler.sample
    runtime = sampler.kernels.runtime

    def spy(hidden, inputs, *rest):
        runtime.seconds(runtime.mark(), runtime.mark())  # The forward pass may still be running.
        names = {s.allocation.table.slot: s.request.id for s in engine.scheduler.running}
        rows = sampler.logits(hidden[list(inputs.rows)]) if inputs.rows else []
        for slot, row in zip(inputs.slots, rows, strict=True):
            logits[names[slot]].append(row.cpu().clone())
        return sample(hidden, inputs, *rest)

    with mock.patch.object(sampler, "sample", spy):
        results = answers(engine, *requests)
    for name, rows in logits.items():
        results[name].logits = rows
    return results


def answers(engine, *requests):
    """Each request's result, by its id, but without its logits."""
    results, outputs = defaultdict(Result), submit(engine, *requests)
    while engine.load:
        outputs += engine.step()
    for output in outputs:
        results[output.request_id].outputs.append(output)
    return results


def metric(engine, name, **labels):
    labels = {"model_name": "", "replica": ""} | labels
    return engine.metrics.registry.get_sample_value(f"dovetail_{name}", labels)
