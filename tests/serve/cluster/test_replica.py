"""An engine replica in this process, with no Ray, and the ingresses that it will not work for."""

import asyncio
from types import SimpleNamespace

import pytest

from dovetail_engine import SamplingParams
from dovetail_engine.protocol.request import fan_out
from dovetail_serve.cluster import ray_compat, replica
from dovetail_serve.cluster.messages import Admitted, Caller, GenerateCall, Unhealthy
from dovetail_serve.settings import Settings


@pytest.fixture
def messages(tiny_model, monkeypatch):
    """Gives all that a replica of the tiny model sends to a caller."""
    settings = Settings(model=str(tiny_model()), device="cpu", threads=1, sampling_path="host")
    context = SimpleNamespace(replica_id=SimpleNamespace(unique_id="r"))

    async def wait_for_replica_death(name, period_s):
        if name != "dead":
            await asyncio.Event().wait()

    monkeypatch.setattr(replica.serve, "get_replica_context", lambda: context)
    monkeypatch.setattr(replica, "log_to_stderr", lambda: None)
    monkeypatch.setattr(replica, "collect_garbage_less_often", lambda: None)
    monkeypatch.setattr(ray_compat, "wait_for_replica_death", wait_for_replica_death)

    async def call(name, **other_settings):
        engine = replica.EngineReplica.__new__(replica.EngineReplica)
        await engine.__init__(settings)
        caller = Caller(name, settings.model_copy(update=other_settings).model_at_revision)
        requests = fan_out("a", [[5]], SamplingParams(max_tokens=400, ignore_eos=True))
        sent = [each async for each in engine.generate(GenerateCall(requests, True, caller=caller))]
        async with asyncio.timeout(30):
            while engine._engine.load:
                await asyncio.sleep(0.01)
        return sent

    return lambda *args, **options: asyncio.run(call(*args, **options))


@pytest.mark.parametrize("change", [{"model": "another"}, {"revision": "newer"}])
def test_tokens_of_another_model_are_turned_away(messages, change):
    assert list(map(type, messages("alive", **change))) == [Unhealthy]


@pytest.mark.parametrize(("caller", "finishes"), [("alive", True), ("dead", False)])
def test_an_answer_is_dropped_once_its_ingress_is_dead(messages, caller, finishes):
    verdict, *batches = messages(caller)
    assert (type(verdict), verdict.replica) == (Admitted, "r")
    assert any(output.finish_reason for outputs in batches for output in outputs) == finishes
