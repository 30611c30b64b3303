"""Updates on real servers: several replicas, kills, restarts, edits and the Serve handle."""

import contextlib
import itertools
import json
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import yaml

from tests import tiny
from tests.adapters import save_adapter
from tests.serve.nodes import ray_cluster
from tests.serve.running import BIN, ENGINE, INGRESS, Server, dovetail_serve, free_port, kill_all
from tests.serve.trainer import Trainer, seen_in
from tests.serve.waiting import wait_until

pytestmark = pytest.mark.slow

PLUGIN = "tests.plugins:dawdle"


def updates_folder(folder, base):
    shutil.copytree(base, folder / "updates" / "base")
    return folder / "updates"


@contextlib.contextmanager
def trained_server(folder, base, *flags, **settings):
    root = updates_folder(folder, base)
    flags += ("--device", "cpu", "--threads", 1, "--logits-processors", PLUGIN)
    with dovetail_serve(folder, base, "--weight-update-dir", root, *flags) as server:
        yield Trainer(server, root, **settings)


def version_of_each(server):
    return [sample.value for sample in server.samples("weight_version")]


def answers_everywhere(trainer, name, adapter=None):
    """Ask until each replica has answered. Prompts that begin alike would all go to one."""
    model = {"model": "policy"} if adapter else {}

    def generated():
        samples = trainer.server.samples("generation_tokens_total")
        return {sample.labels["replica"]: sample.value for sample in samples}

    before = generated()
    expected = [trainer.fresh(name, seed, adapter) for seed in range(24)]

    def all_have_answered():
        with ThreadPoolExecutor(24) as threads:
            assert [*threads.map(lambda seed: trainer.answer(seed, **model), range(24))] == expected
        return all(count > before[replica] for replica, count in generated().items())

    wait_until(all_have_answered)


@pytest.fixture(scope="module")
def pair(tiny_model, tmp_path_factory):
    replicas = "--min-replicas", 2, "--max-replicas", 2
    with trained_server(tmp_path_factory.mktemp("pair"), tiny_model(), *replicas) as trainer:
        wait_until(lambda: trainer.server.metric("replicas") == 2, 240)
        yield trainer


def test_fifty_updates_under_load_lose_no_request_and_no_memory(pair):
    names = [pair.step(number) for number in (1, 2, 3)]
    stopping = threading.Event()

    def keep_streaming(seed):
        seen = []
        while not stopping.is_set():
            seen.append(seen_in(pair.stream(seed)))
        return seen

    def memory():
        processes = pair.server.processes(ENGINE) + pair.server.processes(INGRESS)
        return sum(process.memory_info().rss for process in processes)

    pair.update(names[0])
    with ThreadPoolExecutor(6) as threads:
        streams = [threads.submit(keep_streaming, seed) for seed in range(6)]
        try:
            for number, name in zip(range(60), itertools.cycle(names)):
                pair.update(name)
                assert len(set(version_of_each(pair.server))) == 1
                assert pair.answer(9) == pair.fresh(name, 9)
                if number == 9:
                    early = memory()
            late = memory()
        finally:
            stopping.set()
    for seed, stream in enumerate(streams):
        expected = [pair.fresh(name, seed) for name in names]
        assert all(seen in expected for seen in stream.result())
        assert all(each in stream.result() for each in expected)
    assert late - early < 24 << 20
    assert len(pair.copies()) == 1


def test_a_kill_in_mid_update_is_reported_and_the_replacement_has_everything(pair):
    server = pair.server
    save_adapter(pair.root / "adapter", pair.root / "base")
    pair.call("/v1/load_lora_adapter", lora_name="policy", lora_path="adapter")
    pair.update(pair.step(1))
    saved = shutil.copytree(pair.root / pair.step(4), pair.root / "deleted-soon")
    with ThreadPoolExecutor(1) as thread, pair.slow_stream(max_tokens=400) as running:
        update = thread.submit(pair.refusal, "/update_weights", 503, weight_dir=str(saved))
        wait_until(lambda: len(set(version_of_each(server))) == 2)
        behind = min(server.samples("weight_version"), key=lambda sample: sample.value)
        server.engine(behind.labels["replica"]).kill()
        assert "A replica was lost during the update" in update.result()
        shutil.rmtree(saved)
    *chunks, last = running.result()
    assert "no other has its system_fingerprint" in last["error"]["message"]
    tokens = seen_in(chunks).tokens[:40]
    assert tokens == pair.fresh(pair.step(1)).tokens[: len(tokens)]

    wait_until(lambda: len(version_of_each(server)) == 2, 240)
    assert version_of_each(server) == [behind.value + 1] * 2
    answers_everywhere(pair, pair.step(4))
    answers_everywhere(pair, pair.step(4), "adapter")


def test_the_state_outlasts_the_ingress_and_every_replica_at_once(pair):
    server = pair.server
    save_adapter(pair.root / "adapter", pair.root / "base")
    pair.call("/v1/load_lora_adapter", lora_name="policy", lora_path="adapter")
    pair.update(pair.step(5), weight_version="five")
    pair.call("/pause?mode=wait")
    kill_all(server.processes(ENGINE) + server.processes(INGRESS))

    def is_back():
        with contextlib.suppress(httpx.TransportError):
            return server.healthy() and server.metric("replicas") == 2

    wait_until(is_back, 300)
    assert server.http.get("/weight_info").json()["weight_version"] == "five"
    pair.refusal("/v1/completions", 503, prompt="a")
    pair.call("/resume")
    answers_everywhere(pair, pair.step(5), "adapter")


def test_stages_of_a_quantised_hybrid_with_experts_and_a_clean_exit(tmp_path):
    kind, shape = tiny.HYBRIDS["qwen3_5_moe"]
    base = tiny.save_random(tmp_path / "model", kind, shape | {"hidden_size": 64})
    flags = "--stages", 2, "--quantize", "q8_0"
    with trained_server(tmp_path, base, *flags, quantize="q8_0") as trainer:
        assert trainer.answer() == trainer.fresh("base")
        trainer.update(trainer.step(1))
        assert trainer.answer() == trainer.fresh(trainer.step(1)) != trainer.fresh("base")
        assert trainer.server.http.get("/get_world_size").json() == {"world_size": 2}
        trainer.server.process.terminate()
        assert trainer.server.process.wait(120) == 0
        assert not [*(trainer.root / ".dovetail").iterdir()]


def test_the_real_model_with_its_tied_and_screened_head(smollm2, tmp_path):
    with trained_server(tmp_path, smollm2) as trainer:
        trainer.update(trainer.step(1))
        expected = trainer.fresh(trainer.step(1))
        assert trainer.answer() == expected
        assert trainer.answer(logprobs=None).tokens == expected.tokens


SEND_TENSORS = """
import asyncio, json, sys, ray, transformers
from ray import serve
ray.init(address=sys.argv[1], log_to_driver=False)
tensors = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[2]).state_dict()
async def main():
    handle = serve.get_app_handle("dovetail")
    print(json.dumps(await handle.update_weights.remote(tensors, weight_version="sent")))
asyncio.run(main())
"""


def test_tensors_by_the_handle_wake_a_model_and_outlast_an_edit(tmp_path):
    base = tiny.save_random(tmp_path / "model", "llama", {"intermediate_size": 8192})
    root = updates_folder(tmp_path, base)
    with ray_cluster(tmp_path, {"num_cpus": 2}) as cluster:
        trainer = Trainer(Server(free_port()), root)

        def run(*command):
            return subprocess.check_output(command, env=cluster.environment, timeout=600)

        def deploy(**settings):
            args = {"model": str(base), "device": "cpu", "weight_update_dir": str(root)}
            args |= {"logits_processors": PLUGIN} | settings
            application = {"name": "dovetail", "import_path": "dovetail_serve:app", "args": args}
            address = {"host": "127.0.0.1", "port": trainer.server.port}
            config = {"http_options": address, "applications": [application]}
            (file := tmp_path / "serve.yaml").write_text(yaml.safe_dump(config))
            run(BIN / "serve", "run", "--non-blocking", file, "--address", cluster.address)

        def lora_slots():
            with contextlib.suppress(httpx.TransportError, ValueError, KeyError):
                info = trainer.server.http.get("/server_info").json()
                return info["vllm_config"]["lora_config"]["max_loras"]

        deploy(min_replicas=0, downscale_delay_s=3, upscale_delay_s=0)
        wait_until(lambda: lora_slots() == 8, 300)
        wait_until(lambda: trainer.server.metric("replicas") == 0, 300)
        step = trainer.step(1)
        printed = run(sys.executable, "-c", SEND_TENSORS, cluster.address, root / step)
        assert json.loads(printed.splitlines()[-1])["weight_version"] == "sent"
        assert trainer.answer() == trainer.fresh(step)

        deploy(max_loras=3)
        wait_until(lambda: lora_slots() == 3 and trainer.server.healthy(), 400)
        assert trainer.answer(2) == trainer.fresh(step, 2)
