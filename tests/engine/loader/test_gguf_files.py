"""The right GGUF file is found, and a bad one is refused with the cause."""

import contextlib
import fnmatch
import shutil
import struct

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dovetail_engine import ModelError
from dovetail_engine.layers.weights import WeightLoader
from dovetail_engine.loader import hub
from dovetail_engine.loader.checkpoint import Checkpoint
from dovetail_engine.loader.files import find_files
from dovetail_engine.loader.gguf.header import read_header
from dovetail_kernels.cpu.backend import cpu_kernels
from tests.engine.driving import engine_for
from tests.gguf_files import convert, save_twin


@pytest.fixture(scope="module")
def twin(tmp_path_factory):
    return save_twin(tmp_path_factory.mktemp("twin"), "qwen2", num_hidden_layers=1)


@pytest.fixture(scope="module")
def good(twin, tmp_path_factory):
    return convert(twin, tmp_path_factory.mktemp("good"))


@pytest.fixture(scope="module")
def header_size(good):
    return min(stored.start for stored in read_header(good)[1].values())


def load(path):
    checkpoint = Checkpoint(str(path))
    model = checkpoint.new_model()
    weights = checkpoint.open_weights()
    model.load(model.stage(0, 1), WeightLoader(weights, cpu_kernels(1), model.config.dtype, 8))


def zeros(*shape, kind="F32", dtype=np.float32):
    return np.zeros(shape, dtype), kind


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"arch": "mamba"}, "architecture 'mamba'.*llama, qwen2"),
        ({"metadata": {"qwen2.expert_count": 8}}, "MoE"),
        ({"arch": "olmoe", "metadata": {"olmoe.expert_count": 8}}, "olmoe.*MoE.*qwen3moe"),
        ({"metadata": {"general.type": "adapter"}}, "LoRA"),
        ({"metadata": {"qwen2.attention.causal": False}}, "not a causal"),
        ({"metadata": {"qwen2.block_count": None}}, "lacks the key qwen2.block_count"),
        ({"metadata": {"qwen2.block_count": 2**30}}, "lacks the tensors of its 1073741824"),
        ({"metadata": {"qwen2.context_length": 2**30}}, "context of more than"),
        ({"metadata": {"qwen2.attention.head_count": 0}}, "head_count is 0"),
        ({"metadata": {"qwen2.attention.head_count": [4, 4]}}, "head_count is an array"),
        ({"metadata": {"qwen2.feed_forward_length": 71}}, r"gate_proj.weight is \(70, 48\)"),
        ({"metadata": {"qwen2.rope.scaling.type": "longrope"}}, "longrope"),
        ({"metadata": {"qwen2.rope.dimension_count": 6}}, "partial_rotary"),
        ({"metadata": {"general.sampling.top_p": 7.0}}, "sampling default: top_p"),
        ({"metadata": {"tokenizer.ggml.pre": "chameleon"}}, "pre-tokenizer 'chameleon'"),
        ({"metadata": {"tokenizer.ggml.pre": None}}, "lacks the key tokenizer.ggml.pre"),
        ({"metadata": {"tokenizer.ggml.model": "bert"}}, "'bert'.*SentencePiece"),
        ({"metadata": {"tokenizer.ggml.tokens": ["a"]}}, "307 long"),
        ({"metadata": {"tokenizer.ggml.eos_token_id": 307}}, "eos_token_id is 307"),
        ({"tensors": {"blk.0.ffn_up.weight": None}}, "lacks the tensor .*up_proj"),
        ({"tensors": {"blk.0.extra.weight": zeros(4)}}, "no place for.*extra"),
        ({"tensors": {"rope_freqs.weight": zeros(6)}}, "rope_freqs must be 6 floats above"),
        ({"tensors": {"output_norm.weight": zeros(48, kind="I8", dtype=np.int8)}}, "I8 tensors"),
    ],
)
def test_an_unsupported_or_inconsistent_file_is_refused_by_name(twin, tmp_path, changes, cause):
    with pytest.raises(ModelError, match=cause):
        engine_for(convert(twin, tmp_path, **changes))


@pytest.mark.parametrize(
    ("after", "skip", "written", "cause"),
    [
        (b"", 0, b"PK\x03\x04", "not a GGUF file: it starts with b'PK"),
        (b"", 4, struct.pack(">I", 3), "little-endian"),
        (b"", 8, struct.pack("<Q", 2**60), "claims 1,152,921,504,606,846,976 tensors"),
        (b"", 24, struct.pack("<Q", 2**63), "a key would end at byte"),
        (b"ggml.tokens", 0, struct.pack("<I", 99), "unknown type 99"),
        (b"ggml.tokens", 8, struct.pack("<Q", 2**40), "values of tokenizer.ggml.tokens would end"),
        (b"ggml.tokens", 16, struct.pack("<Q", 2**40), "tokenizer.ggml.tokens would end"),
        (b"output_norm.weight", 0, struct.pack("<I", 2**31), "dimensions"),
        (b"output_norm.weight", 4, struct.pack("<Q", 2**62), "output_norm.weight would end"),
        (b"output_norm.weight", 12, struct.pack("<I", 999), "type 999"),
        (b"output_norm.weight", 12, struct.pack("<I", 12), "Q4_K cannot hold"),
        (b"output_norm.weight", 16, struct.pack("<Q", 2**40), "output_norm.weight would end"),
        (b"output_norm.weight", 16, struct.pack("<Q", 32), "on top of another"),
    ],
)
def test_a_damaged_header_is_refused_with_the_cause(good, tmp_path, after, skip, written, cause):
    data = bytearray(good.read_bytes())
    at = data.index(after) + len(after) + skip
    data[at : at + len(written)] = written
    (tmp_path / "bad.gguf").write_bytes(data)
    with pytest.raises(ModelError, match=cause):
        find_files(str(tmp_path / "bad.gguf"))


def test_a_wrong_count_does_not_make_a_large_file_slow_to_refuse(good, tmp_path):
    data = good.read_bytes()
    with (tmp_path / "large.gguf").open("wb") as file:
        file.write(data[: data.index(b"ggml.tokens") + 19] + struct.pack("<Q", 2**24))
        file.truncate(2**28)
    with pytest.raises(ModelError, match="more than 4,194,304 values"):
        find_files(file.name)


def test_a_file_cut_anywhere_is_refused(good, header_size, tmp_path):
    data = good.read_bytes()
    for size in [*range(40), *range(40, header_size, 61), header_size, len(data) - 1]:
        (tmp_path / "cut.gguf").write_bytes(data[:size])
        with pytest.raises(ModelError, match="cut short" if size >= 4 else "not a GGUF file"):
            find_files(str(tmp_path / "cut.gguf"))


@settings(max_examples=200)
@given(data=st.data())
def test_any_damage_to_the_header_loads_or_is_a_model_error(good, header_size, tmp_path, data):
    content = bytearray(good.read_bytes())
    # The vocabulary is most of a header, and would otherwise draw most of the damage.
    spans = [(0, content.index(b"ggml.tokens") + 40), (content.index(b"ggml.eos"), header_size)]
    places = st.one_of(*(st.integers(*span) for span in [*spans, (0, header_size)]))
    extremes = st.sampled_from([b"\0", b"\0" * 4, b"\xff" * 4, b"\xff" * 8, b"\0\0\x80\x7f"])
    edit = st.tuples(places, extremes | st.binary(min_size=1, max_size=2))
    for at, written in data.draw(st.lists(edit, min_size=1, max_size=2)):
        content[at : at + len(written)] = written
    (tmp_path / "bad.gguf").write_bytes(content)
    with contextlib.suppress(ModelError):
        load(tmp_path / "bad.gguf")


def test_a_missing_file_or_part_is_named(twin, tmp_path):
    with pytest.raises(ModelError, match=r"The file models/nothing\.gguf does not exist"):
        find_files("models/nothing.gguf")
    convert(twin, tmp_path, split_max_tensors=10)
    (tmp_path / "model-00002-of-00002.gguf").rename(tmp_path / "moved.gguf")
    with pytest.raises(ModelError, match=r"Cannot read .*model-00002-of-00002\.gguf"):
        find_files(str(tmp_path / "model-00001-of-00002.gguf"))
    with pytest.raises(ModelError, match="one of 2 parts"):
        find_files(str(tmp_path / "moved.gguf"))


class Hub:
    """The hub's client, over one repository in a folder."""

    def __init__(self, remote, cache):
        self.remote = remote
        self.cache = cache
        self.online = True

    @staticmethod
    def files_in(folder):
        return sorted(str(path.relative_to(folder)) for path in folder.rglob("*.*"))

    def list_repo_files(self, model, revision):
        if not self.online:
            raise ConnectionError("no route to the hub")
        return self.files_in(self.remote)

    def cat_file(self, path, start, end, **options):
        if not self.online:
            raise ConnectionError("no route to the hub")
        return (self.remote / path.removeprefix("owner/repo/")).read_bytes()[start:end]

    def snapshot_download(self, model, allow_patterns, ignore_patterns=None, **options):
        if not self.online and not self.cache.exists():
            raise FileNotFoundError
        for name in self.files_in(self.remote) if self.online else []:
            wanted, ignored = (
                any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns or ())
                for patterns in (allow_patterns, ignore_patterns)
            )
            if wanted and not ignored:
                (self.cache / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(self.remote / name, self.cache / name)
        return self.cache


@pytest.fixture
def repository(twin, good, tmp_path, monkeypatch):
    remote = tmp_path / "remote"
    (remote / "BF16").mkdir(parents=True)
    for name in ["m-Q4_K_M", "m-Q4_K_S", "m.q8_0", "m-F16", "mmproj-F16", "a-Q2_K", "b-Q2_K"]:
        shutil.copy(good, remote / f"{name}.gguf")
    for part in convert(twin, tmp_path / "split", split_max_tensors=10).parent.glob("*.gguf"):
        part.rename(remote / "BF16" / part.name.replace("model", "m-BF16"))
    fake = Hub(remote, tmp_path / "cache")
    monkeypatch.setattr(hub, "list_repo_files", fake.list_repo_files)
    monkeypatch.setattr(hub, "snapshot_download", fake.snapshot_download)
    monkeypatch.setattr(hub, "HfFileSystem", lambda: fake)
    return fake


def test_another_architecture_is_refused_before_it_is_downloaded(repository, twin, tmp_path):
    convert(twin, tmp_path / "other", arch="mamba").rename(repository.remote / "m-Q3_K.gguf")
    with pytest.raises(
        ModelError, match="architecture 'mamba' of owner/repo:Q3_K is not supported"
    ):
        find_files("owner/repo:Q3_K")
    assert not repository.cache.exists()


@pytest.mark.parametrize(
    ("tag", "files"),
    [
        ("Q4_K_M", ["m-Q4_K_M.gguf"]),
        ("Q8_0", ["m.q8_0.gguf"]),
        ("f16", ["m-F16.gguf"]),
        ("b-Q2_K.gguf", ["b-Q2_K.gguf"]),
        ("BF16", ["BF16/m-BF16-00001-of-00002.gguf", "BF16/m-BF16-00002-of-00002.gguf"]),
    ],
)
def test_a_tag_downloads_its_files_and_no_others(repository, tag, files):
    load(f"owner/repo:{tag}")
    assert repository.files_in(repository.cache) == files


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        ("owner/repo", "holds GGUF files"),
        ("owner/repo:", "no GGUF file"),
        ("owner/repo:Q5_0", "no GGUF file for Q5_0"),
        ("owner/repo:Q2_K", "several GGUF files for Q2_K"),
    ],
)
def test_without_a_tag_that_chooses_one_file_the_choices_are_listed(repository, model, cause):
    choices = "BF16, a-Q2_K, b-Q2_K, F16, Q4_K_M, Q4_K_S, q8_0"
    with pytest.raises(ModelError, match=f"{cause}.*Choose from: {choices}"):
        find_files(model)
    assert not repository.cache.exists()


def test_a_folder_takes_a_tag_too(repository):
    assert find_files(f"{repository.remote}:Q4_K_S").path == repository.remote / "m-Q4_K_S.gguf"


def test_a_cached_file_is_found_without_the_hub(repository):
    repository.online = False
    with pytest.raises(ModelError, match="cannot be downloaded: no route to the hub"):
        find_files("owner/repo:Q4_K_M")
    repository.online = True
    path = find_files("owner/repo:Q4_K_M").path
    repository.online = False
    assert find_files("owner/repo:Q4_K_M").path == path
