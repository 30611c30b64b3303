"""A model on the hub is pinned to one commit, with the hub's own client and cache."""

import shutil
from types import SimpleNamespace

import huggingface_hub
import pytest
from huggingface_hub import constants

from dovetail_engine.loader.files import find_files, pin_revision
from tests.gguf_files import convert

OLD = "a" * 40
NEW = "b" * 40


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """The cache's folder for owner/repo, with the hub out of reach."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    (folder := tmp_path / "cache" / "models--owner--repo" / "refs").mkdir(parents=True)
    return folder.parent


@pytest.mark.parametrize("model", ["owner/repo", "owner/repo:F32", "owner/repo:m-F32.gguf"])
def test_a_pinned_model_stays_the_same_after_a_push(cache, tiny_model, tmp_path, model):
    for commit in (OLD, NEW):
        snapshot = shutil.copytree(tiny_model(), cache / "snapshots" / commit)
        convert(tiny_model(), tmp_path / commit).rename(snapshot / "m-F32.gguf")
    (cache / "refs" / "main").write_text(OLD)
    pinned = pin_revision(model, None)
    (cache / "refs" / "main").write_text(NEW)
    assert OLD in find_files(model, pinned).fetch_weights().parts
    assert NEW in find_files(model, None).fetch_weights().parts


def test_the_weights_come_from_the_commit_of_the_config(cache, tiny_model):
    for commit in (OLD, NEW):
        shutil.copytree(tiny_model(), cache / "snapshots" / commit)
    (cache / "refs" / "main").write_text(OLD)
    files = find_files("owner/repo")
    (cache / "refs" / "main").write_text(NEW)
    assert files.fetch_weights().name == OLD


def test_the_hub_names_the_commit_and_the_cache_remembers_it(cache, monkeypatch):
    def repo_info(self, repo_id, revision, **options):
        return SimpleNamespace(sha={("owner/repo", "v2"): NEW}[repo_id, revision])

    (cache / "refs" / "v2").write_text(OLD)
    with monkeypatch.context() as online:
        online.setattr(huggingface_hub.HfApi, "repo_info", repo_info)
        assert pin_revision("owner/repo:Q4_K_M", "v2") == NEW
    assert pin_revision("owner/repo", "v2") == NEW


def test_what_cannot_be_pinned_is_left_to_the_replicas(cache, tmp_path, caplog):
    for model in (tmp_path, f"{tmp_path}:Q8_0", "./missing", "models/missing.gguf", "a/b/c"):
        assert pin_revision(str(model), "v2") == "v2"
    caplog.clear()
    assert pin_revision("owner/repo", None) is None
    assert "owner/repo is not pinned" in caplog.text
