"""Whole weights from a folder."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from dovetail_engine import ModelError
from dovetail_serve.cluster.training.state import StateStore, with_run
from dovetail_serve.ingress.control.routes import routes
from dovetail_serve.ingress.service import Service
from dovetail_serve.settings import load_settings
from tests.serve.in_process import served_in_process
from tests.serve.trainer import body_for, seen_in
from tests.serve.waiting import wait_until
from tests.training import changed

LAST = "model.norm.weight"


def test_an_update_gives_a_fresh_servers_answers_and_fingerprint(trainer):
    assert trainer.answer() == trainer.fresh("base")
    reply = trainer.update(trainer.step(1))
    expected = trainer.fresh(trainer.step(1))
    assert trainer.answer() == expected != trainer.fresh("base")
    listed = trainer.server.http.get("/v1/models").json()["data"][0]
    assert reply["system_fingerprint"] == listed["system_fingerprint"] == expected.fingerprint

    reply = trainer.call("/update_weights_from_disk", model_path=trainer.step(2), flush_cache=True)
    assert reply["success"] is True
    assert trainer.answer() == trainer.fresh(trainer.step(2))
    assert len(trainer.copies()) == 1


def test_a_repeat_changes_nothing_and_versions_count_up_unless_they_are_named(trainer):
    first = trainer.update(trainer.step(1))
    trainer.answer(seed=2)
    assert trainer.update(trainer.step(1)) == first
    usage = trainer.call("/v1/completions", **body_for(3))["usage"]
    assert usage["prompt_tokens_details"]["cached_tokens"] > 0
    number = int(first["weight_version"])
    assert trainer.update(trainer.step(2))["weight_version"] == str(number + 1)
    assert trainer.server.metric("weight_version") == number + 1
    assert trainer.server.metric("weight_update_seconds") > 0

    trainer.update(trainer.step(2), weight_version=700)
    assert trainer.server.http.get("/weight_info").json()["weight_version"] == "700"
    reply = trainer.call("/v1/completions", **body_for(1, return_weight_versions=True))
    assert reply["choices"][0]["weight_versions"] == [{"version": "700", "start": 0, "end": 40}]


def test_a_running_answer_finishes_on_the_old_weights_while_a_new_one_waits(trainer):
    def published():
        return trainer.server.http.get("/weight_info").json()["weight_version"] == "next"

    with ThreadPoolExecutor(2) as threads:
        with trainer.slow_stream() as running:
            update = threads.submit(trainer.update, trainer.step(1), weight_version="next")
            wait_until(published)
            later = threads.submit(trainer.answer, seed=2)
            assert not update.done()
            assert trainer.server.http.get("/weight_info").json()["system_fingerprint"] is None
        assert seen_in(running.result()) == trainer.fresh("base")
        assert later.result() == trainer.fresh(trainer.step(1), seed=2)
        assert update.result()["success"]


def cut_short(folder):
    os.truncate(folder / "model.safetensors", 200_000 // 3)


def lose_a_shard(folder):
    (folder / "model.safetensors").rename(folder / "a.safetensors")
    index = {"weight_map": {"x": "a.safetensors", "y": "b.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def pickle_it(folder):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")


def make_a_pipe(folder):
    (folder / "model.safetensors").unlink()
    os.mkfifo(folder / "model.safetensors")


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (cut_short, "Cannot read model.safetensors; it may be cut short"),
        (lose_a_shard, "The file b.safetensors cannot be read: No such file"),
        (pickle_it, "has no model.safetensors"),
        (make_a_pipe, "model.safetensors is not a plain file"),
        (lambda folder: (folder / "config.json").write_text("{"), "config.json"),
        (lambda tensors: tensors.pop(LAST), f"lacks the tensor {LAST}"),
        (lambda tensors: tensors.update({LAST: tensors[LAST][1:]}), f"{LAST} is (47,)"),
    ],
)
def test_a_bad_checkpoint_is_refused_and_changes_nothing(trainer, spoil, message):
    good = trainer.root / trainer.step(1)
    bad = trainer.root / "bad"
    shutil.rmtree(bad, ignore_errors=True)
    if LAST in message:
        changed(good, bad, spoil)
    else:
        spoil(shutil.copytree(good, bad))
    before = trainer.server.http.get("/weight_info").json(), trainer.copies()
    refusal = trainer.refusal("/update_weights", weight_dir="bad")
    assert refusal.startswith("Nothing was changed.")
    assert message in refusal
    assert ".dovetail" not in refusal
    assert (trainer.server.http.get("/weight_info").json(), trainer.copies()) == before
    assert trainer.answer() == trainer.fresh("base")


def test_no_path_or_link_leads_out_of_the_folder(trainer, tiny_model):
    root = trainer.root
    (root / "link").symlink_to(tiny_model())
    for name in ("model.safetensors", "config.json"):
        folder = shutil.copytree(root / "base", root / f"linked-{name}")
        (folder / name).unlink()
        (folder / name).symlink_to(tiny_model() / name)
    indexed = shutil.copytree(root / "base", root / "linked-index")
    (indexed / "config.json").write_text(json.dumps({"transformers_weights": "x.index.json"}))
    (indexed / "x.index.json").symlink_to(tiny_model() / "config.json")
    outside = [str(tiny_model()), f"../{tiny_model().name}", "link", f"{root}-sibling", "/nowhere"]
    outside += [
        "linked-model.safetensors",
        "linked-config.json",
        "linked-index",
        str(trainer.copies()[0]),
    ]
    for path in outside:
        assert "outside weight_update_dir" in trainer.refusal("/update_weights", weight_dir=path)
    refusal = trainer.refusal("/v1/load_lora_adapter", lora_name="a", lora_path="link")
    assert "outside weight_update_dir" in refusal
    for path in ("missing", "a\0b", "x" * 300, "base/config.json"):
        assert "Nothing was changed" in trainer.refusal("/update_weights", weight_dir=path)

    (root / "latest").symlink_to(trainer.step(1))
    trainer.update("latest")
    assert trainer.answer() == trainer.fresh(trainer.step(1))


def test_trl_is_told_that_adapters_work_and_nccl_does_not(trainer):
    http = trainer.server.http
    config = http.get("/server_info?config_format=json").json()["vllm_config"]
    assert config["weight_transfer_config"] is None
    assert config["lora_config"] == {"max_lora_rank": 64, "max_loras": 8}
    assert config["parallel_config"]["data_parallel_size"] == 1
    assert config["model_config"]["dtype"] == "torch.float32"
    assert config["model_config"]["quantization"] is None
    assert http.get("/get_world_size").json() == {"world_size": 1}
    assert "NCCL" in trainer.refusal("/update_weights", update_info={"names": []})


def test_every_control_route_needs_the_key_and_the_setting(tiny_model):
    with served_in_process(model=str(tiny_model()), device="cpu", api_key="secret") as server:
        keyed = httpx.Client(base_url=server.url, headers={"Authorization": "Bearer secret"})
        for operation in routes.operations:
            asked = {"method": operation.method, "url": operation.path}
            asked |= {"json": operation.endpoint.example}
            assert server.http.request(**asked).status_code == 401
            reply = keyed.request(**asked)
            assert reply.status_code == 403
            assert "set weight_update_dir" in reply.text


def test_only_the_copies_of_a_run_that_has_ended_are_removed(tmp_path):
    settings = load_settings({"model": "any", "weight_update_dir": str(tmp_path)})
    ended, restarting, live = stores = [StateStore(with_run(settings)) for _ in range(3)]
    for store in stores:
        store.create()
    for store in (ended, restarting):
        store._alive.close()
    for store in (ended, live):
        os.utime(store.weights_folder.parent, (0, 0))
    restarting.remove_ended_runs()
    assert {path.name for path in (tmp_path / ".dovetail").iterdir()} == {restarting.run, live.run}


def test_a_folder_that_cannot_be_written_is_refused_at_the_start(tiny_model, tmp_path):
    (tmp_path / "file").touch()
    settings = {"model": str(tiny_model()), "weight_update_dir": str(tmp_path / "file")}
    with pytest.raises(ModelError, match="must be a folder that the server can write to"):
        Service(with_run(load_settings(settings)), None, None)
