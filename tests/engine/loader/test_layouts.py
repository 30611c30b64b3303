"""Checkpoints whose files are named, split or described in the less usual ways."""

import json
import os
import shutil

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from dovetail_engine import LLM, ModelError, SamplingParams
from dovetail_engine.fingerprint import engine_parts
from dovetail_engine.loader import hub
from dovetail_engine.loader.checkpoint import Checkpoint
from dovetail_engine.loader.files import ModelFiles
from dovetail_engine.protocol.options import EngineOptions
from tests.engine.driving import engine_for
from tests.gguf_files import convert
from tests.pooling_models import add_modules, edit, save_xlm, texts, vectors

INDEX = "model.safetensors.index.json"


@pytest.fixture
def folder(tiny_model, tmp_path):
    return shutil.copytree(tiny_model(), tmp_path / "model")


@pytest.fixture
def repository(tmp_path, monkeypatch):
    """Makes a folder stand in for a repository on the hub. Gives the folder of its downloads."""
    from huggingface_hub.utils import filter_repo_objects

    def publish(folder):
        snapshot = tmp_path / "snapshot"
        names = [str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()]

        def download(_, revision, **patterns):
            for name in filter_repo_objects(names, **patterns):
                (snapshot / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(folder / name, snapshot / name)
            return snapshot

        monkeypatch.setattr(hub, "snapshot_download", download)
        return snapshot

    return publish


def weights_in(folder):
    found = (path for path in folder.rglob("*") if path.suffix in (".safetensors", ".bin", ".pt"))
    return sorted(str(path.relative_to(folder)) for path in found)


def shard(folder, *names):
    tensors = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").rename(folder / "model-old.safetensors")
    places = dict(zip(tensors, names * len(tensors), strict=False))
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True)
        save_file({key: t for key, t in tensors.items() if places[key] == name}, folder / name)
    edit(folder / INDEX, weight_map=places)


def answer(model):
    params = SamplingParams(temperature=0, max_tokens=4, logprobs=1)
    return LLM(model, device="cpu").generate("the fox", params)[0].outputs[0].logprobs


def test_the_shards_that_the_index_lists_are_downloaded_and_no_others(folder, repository):
    expected = answer(folder)
    shard(folder, "part[1].safetensors", "parts/two.safetensors")
    snapshot = repository(folder)
    assert answer("owner/repo") == expected
    assert weights_in(snapshot) == ["part[1].safetensors", "parts/two.safetensors"]


def test_the_config_can_name_the_file_of_the_weights(folder, repository):
    (folder / "model.safetensors").rename(folder / "whole.safetensors")
    edit(folder / "config.json", transformers_weights="whole.safetensors")
    snapshot = repository(folder)
    assert Checkpoint("owner/repo").weight_files() == [snapshot / "whole.safetensors"]


@pytest.mark.parametrize("name", ["../beside.safetensors", "{beside}", 5])
def test_an_index_cannot_name_a_file_outside_the_folder(folder, name):
    beside = (folder / "model.safetensors").rename(folder.parent / "beside.safetensors")
    name = name.format(beside=beside) if isinstance(name, str) else name
    edit(folder / INDEX, weight_map=dict.fromkeys(load_file(beside), name))
    with pytest.raises(ModelError, match="not a path inside its folder"):
        Checkpoint(str(folder)).open_weights()


def drop_dtype(folder, dtype):
    """Stores the matrices in `dtype`, and the norms in fp32."""
    tensors = load_file(folder / "model.safetensors")
    stored = {name: t.to(dtype) if t.ndim > 1 else t for name, t in tensors.items()}
    save_file(stored, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    del config["dtype"]
    (folder / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize("name", ["bfloat16", "float16", "float32"])
def test_the_tensors_give_the_type_that_the_config_leaves_out(folder, repository, name):
    drop_dtype(folder, getattr(torch, name))
    snapshot = repository(folder)
    checkpoint = Checkpoint("owner/repo")
    assert weights_in(snapshot) == []
    assert checkpoint.new_model().config.dtype == getattr(torch, name)
    assert engine_for("owner/repo").device_parts()["dtype"] == name


@pytest.mark.parametrize(
    ("file", "saved", "method"),
    [
        ("quantize_config.json", {"bits": 4, "group_size": 16, "sym": False}, "gptq"),
        ("quant_config.json", {"w_bit": 4, "zero_point": True, "version": "GEMM"}, "awq"),
        ("hf_quant_config.json", {"quantization": {"quant_algo": "FP8"}}, "fp8"),
        ("hf_quant_config.json", {"quantization": {"quant_algo": None}}, ""),
    ],
)
def test_quantisation_settings_are_found_in_a_file_of_their_own(folder, file, saved, method):
    edit(folder / file, **saved)
    found = ModelFiles(str(folder)).quantisation
    assert found.method == method
    if method == "gptq":
        (folder / file).unlink()
        edit(folder / "config.json", quantization_config=saved | {"quant_method": "gptq"})
        assert ModelFiles(str(folder)).quantisation == found


@pytest.mark.parametrize(
    ("file", "saved", "cause"),
    [
        ("quantize_config.json", {"bits": 3}, "gptq with 3 bits"),
        ("quantize_config.json", {"bits": 4, "is_marlin_format": True}, "marlin"),
        ("quant_config.json", {"w_bit": 4, "version": "GEMV"}, "gemv"),
        ("hf_quant_config.json", {"quantization": {"quant_algo": "NVFP4"}}, "nvfp4"),
    ],
)
def test_such_settings_are_checked_like_any(folder, file, saved, cause):
    edit(folder / file, **saved)
    with pytest.raises(ModelError, match=cause):
        ModelFiles(str(folder))


def test_gptq_settings_in_their_own_file_enter_the_fingerprint(folder):
    digests = set()
    for layout in ("gptq", "gptq_v2"):
        edit(folder / "quantize_config.json", bits=4, checkpoint_format=layout)
        digests.add(
            engine_parts(Checkpoint(str(folder)), EngineOptions(device="cpu"), 64, {})["config"]
        )
    assert len(digests) == 2


def to_torch_file(folder, **options):
    tensors = {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}
    (folder / "model.safetensors").unlink()
    tensors["embeddings.position_ids"] = torch.arange(66)[None]
    torch.save(tensors, folder / "pytorch_model.bin", **options)


@pytest.mark.parametrize("zipped", [True, False])
def test_an_encoder_with_only_a_torch_file_loads_as_bge_m3_must(tmp_path, repository, zipped):
    folder = add_modules(save_xlm(tmp_path / "model"), "cls_token", "Normalize")
    expected = vectors(LLM(folder, device="cpu"), texts(3, 20))
    to_torch_file(folder, _use_new_zipfile_serialization=zipped)
    torch.save({}, folder / "sparse_linear.pt")
    snapshot = repository(folder)
    assert (vectors(LLM("owner/repo", device="cpu"), texts(3, 20)) == expected).all()
    assert weights_in(snapshot) == ["pytorch_model.bin"]


def test_a_torch_file_is_left_alone_beside_safetensors(tmp_path, repository):
    folder = save_xlm(tmp_path / "model")
    torch.save({}, folder / "pytorch_model.bin")
    snapshot = repository(folder)
    Checkpoint("owner/repo").open_weights()
    assert weights_in(snapshot) == ["model.safetensors"]


def test_a_torch_file_that_names_code_is_refused_and_none_runs(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    folder = save_xlm(tmp_path / "model")
    (folder / "model.safetensors").unlink()
    torch.save({"weight": MakesAFolder()}, folder / "pytorch_model.bin")
    with pytest.raises(ModelError, match="holds more than tensors"):
        Checkpoint(str(folder)).open_weights()
    assert not (tmp_path / "made").exists()


def test_a_decoders_torch_file_is_not_read(folder):
    to_torch_file(folder)
    with pytest.raises(ModelError, match="Pickled weights"):
        Checkpoint(str(folder)).open_weights()


def test_an_embedders_gguf_gives_the_state_of_its_end_token(tiny_model, tmp_path):
    import transformers

    keys = {"qwen3.pooling_type": int(gguf.PoolingType.LAST), "tokenizer.ggml.add_eos_token": True}
    file = convert(tiny_model("qwen3"), tmp_path, metadata=keys)
    (result,) = LLM(file, device="cpu").embed("the quick fox")
    ids = [*transformers.AutoTokenizer.from_pretrained(tmp_path).encode("the quick fox"), 1]
    assert result.prompt_token_ids == ids
    with torch.no_grad():
        states = transformers.AutoModel.from_pretrained(tmp_path)(torch.tensor([ids]))[0]
    expected = torch.nn.functional.normalize(states[0, -1], dim=0)
    np.testing.assert_allclose(result.outputs.embedding, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"qwen3.pooling_type": int(gguf.PoolingType.MEAN)}, "pooling is mean"),
        ({"qwen3.pooling_type": int(gguf.PoolingType.RANK)}, "pooling is rank"),
        ({"general.name": "Qwen3 Embedding 0.6B"}, "has no qwen3.pooling_type"),
    ],
)
def test_no_other_gguf_for_retrieval_is_taken_for_a_chat_model(tiny_model, tmp_path, keys, cause):
    with pytest.raises(ModelError, match=cause):
        Checkpoint(str(convert(tiny_model("qwen3"), tmp_path, metadata=keys)))
