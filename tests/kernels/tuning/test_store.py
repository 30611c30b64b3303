"""The stored table, and what a start makes of it."""

import codecs
import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import triton

from dovetail_kernels.gpu.tuning import store as store_module
from dovetail_kernels.gpu.tuning.store import TileStore, TimedTile
from dovetail_kernels.gpu.tuning.tuner import Tuner
from dovetail_kernels.interface.tuning import TuningCase, TuningError
from tests.kernels.tuning.row_sums import LARGE, MEDIUM, OTHER, REORDERED, SMALL, RowSums

CARD = "NVIDIA H100 80GB HBM3"


@pytest.fixture
def store(tmp_path):
    return TileStore(str(tmp_path / "tables"), CARD)


def add(store, rows, tile, problem="row sums"):
    store.add(TuningCase(problem, rows), TimedTile(tile, 1.5, 2.0))


def test_a_stored_tile_takes_the_rows_above_half_of_its_own(triton_device, store):
    add(store, 1, LARGE)
    add(store, 8, OTHER)
    add(store, 32, LARGE)  # This is the default there, so the default's border at 24 stays.
    add(store, 128, OTHER)
    tuner = Tuner(store)
    problem = RowSums(triton_device)
    expected = {1: LARGE, 2: SMALL, 4: SMALL, 5: OTHER, 8: OTHER, 9: MEDIUM, 24: MEDIUM, 25: LARGE}
    expected |= {64: LARGE, 65: OTHER, 128: OTHER, 129: LARGE}
    assert {rows: tuner.tile(problem, rows) for rows in expected} == expected
    assert tuner.tile(RowSums(triton_device, name="another"), 1) == SMALL


def test_a_stored_tile_must_pass_the_check_too(triton_device, store, caplog):
    add(store, 8, REORDERED)
    problem = RowSums(triton_device, candidates=[REORDERED])
    assert Tuner(store, check=True).tile(problem, 8) == MEDIUM
    assert "8x1x2 1/4 of row sums, because its bits differ" in caplog.text


def test_a_stored_tile_that_is_no_candidate_is_never_run(triton_device, store, caplog):
    add(store, 8, OTHER._replace(block_k=512))
    problem = RowSums(triton_device)
    assert Tuner(store, check=True).tile(problem, 8) == MEDIUM
    assert {tile.block_k for tile, _ in problem.launches} == {1}
    assert "is not a candidate" in caplog.text


def test_a_table_serves_one_card_one_triton_and_one_version_of_the_kernels(
    triton_device, store, monkeypatch, caplog
):
    def first_tile(card):
        caplog.clear()
        return Tuner(TileStore(str(store.path.parent), card)).tile(RowSums(triton_device), 1)

    add(store, 1, OTHER)
    assert first_tile(CARD) == OTHER
    assert first_tile("NVIDIA H100") == SMALL and not caplog.messages
    for change in [(triton, "__version__", "9"), (store_module, "_kernels_digest", lambda: "0")]:
        with monkeypatch.context() as patch:
            patch.setattr(*change)
            assert first_tile(CARD) == SMALL and "Run dovetail tune again" in caplog.text


def test_writers_side_by_side_keep_each_others_results(store):
    names = [f"problem {number}" for number in range(12)]
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda name: add(store, 2, OTHER, name), names))
    assert store.read() == {name: {2: TimedTile(OTHER, 1.5, 2.0)} for name in names}


def test_a_write_that_fails_leaves_the_table_as_it_was(store, monkeypatch):
    def disk_is_full(descriptor):
        raise OSError(28, "No space left on device")

    add(store, 1, OTHER)
    before = store.path.read_bytes()
    monkeypatch.setattr("os.fsync", disk_is_full)
    with pytest.raises(TuningError, match="No space left on device"):
        add(store, 2, OTHER)
    assert store.path.read_bytes() == before


@pytest.mark.parametrize(
    "save",
    [
        lambda text: codecs.BOM_UTF8 + text.replace("\n", "\r\n\r\n").encode(),
        lambda text: text.encode("utf-16"),
    ],
    ids=["BOM and CRLF", "UTF-16"],
)
def test_a_table_that_an_editor_has_saved_reads_the_same(store, save):
    add(store, 1, OTHER)
    store.path.write_bytes(save(store.path.read_text()))
    assert store.read() == {"row sums": {1: TimedTile(OTHER, 1.5, 2.0)}}


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda text: text[:60], "line 4"),
        (lambda text: "", "line 1"),
        (lambda text: json.dumps([text]), "must be an object"),
        (lambda text: text.replace('"1"', '"3"'), "'3' of 'row sums' must be a row count"),
        (lambda text: text.replace("block_m", "BLOCK_M"), "must have the fields"),
        (lambda text: text.replace("32", '"32"'), "must hold whole numbers"),
        (lambda text: text.replace("1.5", "0"), "must be positive"),
    ],
)
def test_a_damaged_table_is_named_stops_no_start_and_is_not_overwritten(
    triton_device, store, caplog, damage, cause
):
    add(store, 1, OTHER)
    damaged = damage(store.path.read_text())
    store.path.write_text(damaged)
    tuner = Tuner(store)
    assert [tuner.tile(RowSums(triton_device, name=name), 1) for name in "ab"] == [SMALL, SMALL]
    (warning,) = caplog.messages
    assert f"{store.path} is damaged" in warning and cause in warning
    with pytest.raises(TuningError, match="is damaged"):
        add(store, 2, OTHER)
    assert store.path.read_text() == damaged


def test_a_start_writes_nothing_and_a_folder_that_cannot_be_made_is_named(triton_device, tmp_path):
    absent = TileStore(str(tmp_path / "absent"), CARD)
    assert Tuner(absent).tile(RowSums(triton_device), 1) == SMALL
    assert not [*tmp_path.iterdir()]
    (tmp_path / "file").touch()
    blocked = TileStore(str(tmp_path / "file" / "tables"), CARD)
    assert Tuner(blocked).tile(RowSums(triton_device), 1) == SMALL
    with pytest.raises(TuningError, match=r"Not a directory\. Set tuning_dir"):
        blocked.check_writable()


def test_the_default_folder_is_in_the_users_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", "")
    assert TileStore(None, CARD).path.parent == tmp_path / ".cache/dovetail/tuning"
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "moved"))
    assert TileStore(None, CARD).path.parent == tmp_path / "moved/dovetail/tuning"
