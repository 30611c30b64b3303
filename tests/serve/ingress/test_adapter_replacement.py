"""While an adapter is replaced, a request gets the old one or the new one, and says which."""

import asyncio
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from dovetail_engine import LLM, SamplingParams
from dovetail_engine.loader.lora import store, versions
from dovetail_serve.cli.batching.local import local_client
from dovetail_serve.ingress.errors import ApiError
from dovetail_serve.settings import Settings
from tests.adapters import save_adapter
from tests.serve.in_process import served_in_process

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
PROMPT, PARAMS = [5, 6, 7], {"seed": 1, "max_tokens": 6, "ignore_eos": True}


@pytest.fixture(scope="module")
def saved(tiny_model, tmp_path_factory):
    """Their ranks agree, so the weights of one would load under the config of the other."""
    root = tmp_path_factory.mktemp("versions")
    save_adapter(root / "old", tiny_model(), seed=1)
    save_adapter(root / "new", tiny_model(), seed=2, lora_alpha=3)
    return root


@pytest.fixture(scope="module")
def expected(tiny_model, saved):
    llm = LLM(tiny_model(), lora_dir=str(saved), device="cpu")
    results = {n: llm.generate(PROMPT, SamplingParams(**PARAMS), lora=n)[0] for n in ("old", "new")}
    assert results["old"].outputs[0].text != results["new"].outputs[0].text
    return {(r.outputs[0].text, r.system_fingerprint): name for name, r in results.items()}


@pytest.fixture
def live(saved, tmp_path):
    return shutil.copytree(saved / "old", tmp_path / "adapters/live")


@pytest.fixture
def serve(tiny_model, live, expected):
    """Run a scenario, which gets a function that asks and tells which version has answered."""

    async def serving(scenario):
        settings = Settings(model=str(tiny_model()), lora_dir=str(live.parent), device="cpu")
        async with local_client(settings) as client:

            async def ask():
                body = {"model": "live", "prompt": PROMPT, **PARAMS}
                reply = await client.post("/v1/completions", body)
                return expected[reply["choices"][0]["text"], reply["system_fingerprint"]]

            await scenario(ask)

    return lambda scenario: asyncio.run(serving(scenario))


def write_in_place(source, live):
    for name in (CONFIG, WEIGHTS):
        content = (source / name).read_bytes()
        with (live / name).open("wb", buffering=0) as file:
            file.write(content[: len(content) // 2])
            time.sleep(0.005)
            file.write(content[len(content) // 2 :])


def swap_folder(source, live):
    shutil.rmtree(live)
    time.sleep(0.05)
    shutil.copytree(source, live)


@pytest.fixture
def in_time(monkeypatch):
    """Runs a write so that it ends before a reader's patience does, however busy the machine is."""
    writing = threading.Lock()

    def sleep_past_the_write(seconds):
        time.sleep(seconds)
        with writing:
            pass

    def run(write, *folders):
        with writing:
            write(*folders)

    clock = SimpleNamespace(time=time.time, monotonic=time.monotonic, sleep=sleep_past_the_write)
    monkeypatch.setattr(versions, "time", clock)
    monkeypatch.setattr(versions, "_GRACE_S", 60)
    return run


@pytest.mark.parametrize("write", [write_in_place, swap_folder])
def test_requests_under_load_get_one_version_and_its_fingerprint(
    serve, saved, live, write, in_time
):
    async def scenario(ask):
        seen, done = set(), False
        answered = asyncio.Event()

        async def keep_asking():
            while not done:
                seen.add(await ask())
                answered.set()

        streams = [asyncio.create_task(keep_asking()) for _ in range(4)]
        for name in ("old", "new", "old", "new"):
            await asyncio.to_thread(in_time, write, saved / name, live)
            assert await ask() == name
            while name not in seen:
                answered.clear()
                await asyncio.wait_for(answered.wait(), 60)
        done = True
        await asyncio.gather(*streams)  # `ask` fails on any other pair of text and fingerprint.

    serve(scenario)


@pytest.mark.parametrize("name", [CONFIG, WEIGHTS])
def test_half_a_file_keeps_the_old_version_until_it_has_stalled(
    serve, saved, live, name, monkeypatch
):
    async def scenario(ask):
        assert await ask() == "old"
        content = (saved / "new" / name).read_bytes()
        for size in (0, 20, len(content) - 2):
            (live / name).write_bytes(content[:size])
            assert await ask() == "old"
        monkeypatch.setattr(versions, "STALLED_S", 0)
        with pytest.raises(ApiError, match=f"{name} is (cut short|not valid JSON)") as caught:
            await ask()
        assert (caught.value.status, caught.value.code) == (400, "bad_adapter")
        write_in_place(saved / "new", live)
        assert await ask() == "new"

    serve(scenario)


def test_an_adapter_that_is_removed_for_good_is_not_found(serve, live):
    async def scenario(ask):
        assert await ask() == "old"
        shutil.rmtree(live)
        with pytest.raises(ApiError) as caught:
            await ask()
        assert caught.value.status == 404

    serve(scenario)


def test_an_adapter_that_another_request_is_reading_is_listed_as_able_to_chat(
    tiny_model, live, monkeypatch
):
    reading = threading.Event()
    listed = threading.Event()
    digest = versions.content_digest

    def digest_once_listed(*files):
        reading.set()
        listed.wait(60)
        return digest(*files)

    def can_chat():
        cards = server.http.get("/v1/models").json()["data"]
        return {card["id"]: card["can_chat"] for card in cards if card["parent"]}

    monkeypatch.setattr(versions, "content_digest", digest_once_listed)
    settings = {"model": str(tiny_model()), "lora_dir": str(live.parent), "device": "cpu"}
    with served_in_process(**settings) as server, ThreadPoolExecutor(1) as thread:
        first = thread.submit(can_chat)
        assert reading.wait(60)
        second = can_chat()
        listed.set()
        assert first.result() == second == {"live": True}


@pytest.fixture
def replaced_before_the_read(saved, live, monkeypatch):
    """The engine finds other files than were hashed for the request."""
    fetch, once = store.fetch_adapter, threading.Lock()

    def replace_and_fetch(*arguments):
        if once.acquire(blocking=False):
            write_in_place(saved / "new", live)
        return fetch(*arguments)

    monkeypatch.setattr(store, "fetch_adapter", replace_and_fetch)


def test_a_call_is_made_again_from_files_that_changed_on_its_way(serve, replaced_before_the_read):
    async def scenario(ask):
        assert await ask() == "new"

    serve(scenario)


def test_so_is_a_call_from_python(tiny_model, live, expected, replaced_before_the_read):
    llm = LLM(tiny_model(), lora_dir=str(live.parent), device="cpu")
    (result,) = llm.generate(iter([PROMPT]), SamplingParams(**PARAMS), lora="live")
    assert expected[result.outputs[0].text, result.system_fingerprint] == "new"
