"""One control call runs a command on every worker, between steps."""

import queue
from dataclasses import dataclass, replace

import pytest

from dovetail_engine.control import Command, CommandError, DescribeWorker
from dovetail_engine.core.engine_thread import EngineThread
from dovetail_engine.loader.lora.catalog import AdapterCatalog
from dovetail_engine.protocol.fingerprint import ARITHMETIC_VERSION
from dovetail_engine.protocol.options import EngineOptions
from dovetail_engine.worker.handlers import handle
from tests.adapters import save_adapter
from tests.engine.driving import answers, engine_for, metric, random_prompt, request, submit
from tests.engine.staging import staged_engine

LAYOUTS = [{"stages": 1}, {"stages": 1, "async_scheduling": True}, {"stages": 3}]
BATCH = [request(str(i), random_prompt(5 + i, i), i, max_tokens=9, logprobs=1) for i in range(3)]


@dataclass(frozen=True)
class MarkLayers(Command[list[int]]):
    """Leaves a mark on each worker, and reports its layers. The stages of `failing` ones raise."""

    failing: tuple[int, ...] = ()


@handle.register
def _mark_layers(command: MarkLayers, worker):
    layers = [*worker.model.layer_range.layers]
    if set(layers) & set(command.failing):
        raise ValueError(f"no room for {layers[0]}")
    worker.marked = True
    return layers


@dataclass(frozen=True)
class CountCalls(Command[dict[str, int]]):
    """Reports what `count_calls` has seen so far."""


@handle.register
def _count_calls(command: CountCalls, worker):
    return dict(worker.calls)


def count_calls(worker):
    def counting(name, method):
        def counted(*arguments, **options):
            worker.calls[name] += 1
            return method(*arguments, **options)

        return counted

    worker.calls = {"execute": 0, "sample": 0}
    for name in worker.calls:
        setattr(worker, name, counting(name, getattr(worker, name)))


def engine_and_workers(folder, **options):
    engine, remote = staged_engine(folder, **options)
    return engine, [engine.executor.worker, *(remote.workers if remote else ())]


@pytest.fixture(scope="module")
def deep(tiny_model):
    return tiny_model("llama-deep")


@pytest.fixture(scope="module")
def expected(deep):
    return {name: result.events for name, result in answers(engine_for(deep), *BATCH).items()}


def events_by_request(outputs):
    names = {output.request_id for output in outputs}
    return {name: [o.event for o in outputs if o.request_id == name] for name in names}


def test_results_come_back_in_the_order_of_the_stages(deep):
    engine, _ = staged_engine(deep, stages=3, dtype="float32", max_model_len=64)
    layers = engine.control(MarkLayers())
    assert (len(layers), [layer for stage in layers for layer in stage]) == (3, [*range(5)])
    infos = engine.control(DescribeWorker())
    assert {(info.device, info.dtype, info.capacity.max_model_len) for info in infos} == {
        ("cpu", "float32", 64)
    }
    # A token has a key and a value for each of 2 heads, of 12 floats each.
    tokens = engine.capacity.pages * engine.capacity.page_size
    assert [info.kv_bytes for info in infos] == [len(s) * tokens * 2 * 2 * 12 * 4 for s in layers]


def test_a_failure_names_its_stages_and_the_others_still_run_the_command(deep, expected):
    engine, workers = engine_and_workers(deep, stages=3)
    outputs = submit(engine, *BATCH) + engine.step()
    causes = r"stage 0: ValueError\('no room for 0'\); stage 2: ValueError"
    with pytest.raises(CommandError, match=f"^MarkLayers failed on {causes}"):
        engine.control(MarkLayers(failing=(0, 4)))
    assert [hasattr(worker, "marked") for worker in workers] == [False, True, False]
    while engine.load:
        outputs += engine.step()
    assert events_by_request(outputs) == expected


def test_the_worker_reports_the_devices_parts_of_the_fingerprint(deep):
    parts = engine_for(deep, dtype="bfloat16").device_parts()
    assert parts == {
        "arithmetic": str(ARITHMETIC_VERSION),
        "dtype": "bfloat16",
        "device": "cpu",
        "precision": "fast",
        "reproducible": "yes",
    }


def test_a_command_with_no_handler_is_an_error(deep):
    with pytest.raises(CommandError, match="has no handler"):
        engine_for(deep).control(Command())


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_a_command_follows_every_step_in_flight_and_changes_no_event(deep, expected, layout):
    engine, workers = engine_and_workers(deep, **layout)
    for worker in workers:
        count_calls(worker)
    outputs = submit(engine, *BATCH)
    met_steps_in_flight = False
    while engine.load:
        outputs += engine.step()
        started = workers[0].calls["execute"]
        met_steps_in_flight |= started > metric(engine, "forward_seconds_count")
        calls = engine.control(CountCalls())
        assert [stage["execute"] for stage in calls] == [started] * len(workers)
        assert calls[-1]["sample"] == started
    assert met_steps_in_flight == (layout != {"stages": 1})
    assert events_by_request(outputs) == expected


def test_another_thread_can_send_commands_and_one_that_fails_stops_no_request(deep, expected):
    engine = engine_for(deep)
    delivered = queue.SimpleQueue()
    thread = EngineThread(engine, delivered.put, on_failure=delivered.put)
    thread.add([engine.prepare(asked)[0] for asked in BATCH])
    failed = thread.control(MarkLayers(failing=(0,)))
    assert thread.control(MarkLayers()).result(60) == [[*range(5)]]
    assert isinstance(failed.exception(60), CommandError)
    outputs = []
    while sum(bool(output.finish_reason) for output in outputs) < len(BATCH):
        outputs += delivered.get(timeout=60)
    assert events_by_request(outputs) == expected


def test_an_adapter_that_fails_to_load_ends_only_its_request_and_is_loaded_for_the_next(
    tiny_model, tmp_path, monkeypatch
):
    save_adapter(tmp_path / "a", tiny_model())
    adapter = AdapterCatalog(EngineOptions(lora_dir=str(tmp_path))).find("a")
    asked = replace(BATCH[0], adapter=adapter)
    engine, unharmed = (engine_for(tiny_model(), lora_dir=str(tmp_path)) for _ in range(2))
    with monkeypatch.context() as patch:
        patch.setattr(engine.executor.worker.kernels.lora, "fill", lambda *_: 1 / 0)
        results = answers(engine, asked, BATCH[1])
    (failed,) = results.pop(asked.id).outputs
    assert failed.finish_reason == "error"
    assert failed.stop_reason.startswith("LoadAdapter failed")
    assert results == answers(unharmed, BATCH[1])
    assert answers(engine, asked) == answers(unharmed, asked) != answers(unharmed, BATCH[0])
    assert metric(engine, "lora_loads_total") == 1
