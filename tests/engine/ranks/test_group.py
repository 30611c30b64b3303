"""Which sizes are refused, what each rank holds, and what the loss of one does."""

import os
import socket
import threading
from dataclasses import dataclass, replace
from multiprocessing import AuthenticationError

import psutil
import pytest
import torch

from dovetail_engine import LLM, ModelError, SamplingParams
from dovetail_engine.control import Command, CommandError, DescribeWorker
from dovetail_engine.layers.linear import Linear
from dovetail_engine.loader.checkpoint import Checkpoint
from dovetail_engine.protocol.options import EngineOptions
from dovetail_engine.ranks import numa
from dovetail_engine.ranks.group import RankError
from dovetail_engine.ranks.meeting import Meeting, join
from dovetail_engine.tuning import load_tuning
from dovetail_engine.worker import loading
from dovetail_engine.worker.handlers import handle
from dovetail_engine.worker.worker import Worker
from tests import backends, tiny
from tests.engine import golden_triton
from tests.engine.driving import answers, request, submit
from tests.engine.ranks.splitting import in_a_thread, split_engine, whole_engine
from tests.pooling_models import MINILM
from tests.serve.waiting import wait_until


@dataclass(frozen=True)
class Inspect(Command):
    """Each rank of these tests is a thread, so it can leave its worker here."""

    failing_rank: int = -1
    hanging_rank: int = -1


WORKERS = {}


@handle.register
def _inspect(command: Inspect, worker: Worker):
    WORKERS[worker.ranks.rank] = worker
    if worker.ranks.rank == command.failing_rank:
        raise ValueError("No.")
    if worker.ranks.rank == command.hanging_rank:
        wait_until(lambda: worker.ranks.closed)
    return worker.ranks.rank or None


def linears(model):
    modules = (module for layer in model.layers for module in layer.descendants())
    return [module for module in modules if isinstance(module, Linear)]


def test_a_size_that_the_heads_do_not_allow_is_refused_with_those_that_would_do(
    smollm2, tiny_model
):
    with pytest.raises(ModelError, match=r"size is 2, .* These sizes would do: 1, 3, 9\.$"):
        LLM(smollm2, tensor_parallel_size=2)
    with pytest.raises(ModelError, match=r"would do: 1, 2, 4\.$"):
        Checkpoint(str(tiny_model())).check_ranks(8)
    with pytest.raises(ModelError, match="only a model that generates text"):
        Checkpoint(MINILM).check_ranks(2)


def test_a_delta_nets_heads_count_too(tmp_path):
    kind, options = tiny.HYBRIDS["qwen3_5"]
    tiny.save_random(tmp_path, kind, options | {"linear_num_value_heads": 6})
    with pytest.raises(ModelError, match=r"would do: 1, 2\.$"):
        Checkpoint(str(tmp_path)).check_ranks(4)


def test_two_ranks_hold_each_row_once_and_fit_twice_the_tokens(tiny_model):
    whole = whole_engine(tiny_model("llama-biased"))
    with split_engine(tiny_model("llama-biased"), 2) as engine:
        engine.control(Inspect())
        assert engine.capacity.pages // 2 == whole.capacity.pages

    def rows(worker):
        model = worker.model
        weights = [
            model.head,
            model._embedding.weight,
            *(each.weights[0] for each in linears(model)),
        ]
        return torch.tensor([weight.out_features for weight in weights])

    assert (rows(WORKERS[0]) + rows(WORKERS[1])).equal(rows(whole.executor.worker))


def test_on_a_gpu_a_share_is_summed_in_the_order_of_its_whole_matrix(tiny_model, monkeypatch):
    """Nothing is run, so the interpreter's ranks can be threads."""
    golden_triton.exacting_device(monkeypatch)
    sizes = {"max_batch_size": 2, "max_batch_tokens": 2}
    with split_engine(tiny_model("qwen3_5"), 2, **sizes) as engine:
        split = engine.executor.worker.model
    whole = whole_engine(tiny_model("qwen3_5"), **sizes).executor.worker.model
    assert [split.head.whole_rows, *(each.weights[0].whole_rows for each in linears(split))] == [
        307,
        *(each.out_features for each in linears(whole)),
    ]


def test_a_command_reaches_every_rank_and_a_failure_names_its_rank(tiny_model):
    with split_engine(tiny_model(), 4) as engine:
        WORKERS.clear()
        with pytest.raises(CommandError, match=r"stage 0: rank 2: ValueError\('No.'\)$"):
            engine.control(Inspect(failing_rank=2))
        assert WORKERS.keys() == {0, 1, 2, 3}
        assert engine.control(Inspect()) == [1]
        assert answers(engine, request("a", [5], max_tokens=2))["a"].tokens


def test_a_rank_that_hangs_in_a_command_ends_the_group(tiny_model, monkeypatch):
    monkeypatch.setattr("dovetail_engine.worker.handlers._RANK_GRACE_S", 0.1)
    with split_engine(tiny_model(), 2) as engine, pytest.raises(RankError, match="1 has not answ"):
        engine.control(Inspect(hanging_rank=1))


def test_ranks_on_different_devices_are_refused(tiny_model, monkeypatch):
    names = iter(["one card", "another"])
    monkeypatch.setattr(loading, "device_parts", lambda *_: {"device": next(names)})
    with pytest.raises(ModelError, match="another and one card"), split_engine(tiny_model(), 2):
        pass


@pytest.mark.parametrize("failing", [0, 1])
def test_a_rank_that_fails_in_a_step_ends_the_group_and_no_token_gets_out(tiny_model, failing):
    def exhausted(*_):
        raise torch.OutOfMemoryError("CUDA")

    with split_engine(tiny_model(), 2) as engine:
        engine.control(Inspect())
        submit(engine, request("a", [5], max_tokens=9))
        assert engine.step()
        WORKERS[failing].runner._inputs.upload = exhausted
        with pytest.raises(RankError, match=f"^Rank {failing}: The GPU ran out of memory"):
            engine.step()
        with pytest.raises(RankError):
            engine.control(DescribeWorker())
        wait_until(lambda: WORKERS[1].ranks.closed)


def test_an_answer_that_loses_a_rank_resumes_at_another_degree_with_its_tokens(tiny_model):
    asked = request("a", [5, 6], seed=3, max_tokens=12, logprobs=2)
    with split_engine(tiny_model(), 2) as engine:
        engine.control(Inspect())
        submit(engine, asked)
        delivered = [output.event for _ in range(5) for output in engine.step()]
        WORKERS[1].ranks.close()
        with pytest.raises(RankError, match="rank has died"):
            engine.step()
    with split_engine(tiny_model(), 4) as engine:
        resumed = answers(engine, replace(asked, events=delivered, delivered=5))["a"].events
    assert delivered + resumed == answers(whole_engine(tiny_model()), asked)["a"].events


@pytest.mark.parametrize("machines", [None, ["first", "second"]], ids=["memory", "gloo"])
def test_a_rank_that_cannot_load_gives_its_cause(tiny_model, tmp_path, machines):
    def elsewhere(invitation, rank, folder, *rest):
        in_a_thread(invitation, rank, tmp_path / "absent", *rest)

    with (
        pytest.raises(ModelError, match=r"^Rank 1: .*absent does not exist"),
        split_engine(tiny_model(), 2, elsewhere, machines),
    ):
        pass


def test_ranks_on_one_machine_must_fit_its_memory_together(tiny_model, monkeypatch):
    monkeypatch.setattr("dovetail_engine.machine.available_memory", lambda: 3 << 29)
    assert whole_engine(tiny_model(), kv_cache_gb=1)
    with (
        pytest.raises(ModelError, match="Not enough memory"),
        split_engine(tiny_model(), 2, kv_cache_gb=1),
    ):
        pass


def test_a_caller_without_the_key_is_turned_away_and_the_ranks_still_meet():
    meeting = Meeting(["first", "second"])
    invitation = meeting.invitation
    joined = []

    def call():
        socket.create_connection(invitation.address).close()
        with pytest.raises(AuthenticationError):
            join(invitation._replace(key=b"another"), 1)
        joined.append(join(invitation, 1))
        joined[0].tell("here")

    threading.Thread(target=call).start()
    assert meeting.wait(lambda: True).replies() == ["here"]
    assert invitation.address[0] == "127.0.0.1"


def test_a_rank_that_never_comes_fails_the_start():
    with pytest.raises(ModelError, match="rank did not start"):
        Meeting(["here", "here"]).wait(all_alive=lambda: False)


@pytest.fixture
def two_nodes(tmp_path):
    """A machine whose first core is one node, with a second that has only memory."""
    cores = os.sched_getaffinity(0)
    if len(cores) < 2:
        pytest.skip("Two nodes need two cores.")
    first, *others = sorted(cores)
    listings = {"node0": f"{first}", "node2": "", "node10": f"{others[0]}-{others[-1]},9999"}
    for name, listing in listings.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "cpulist").write_text(f"{listing}\n")
    yield [{first}, set(others)]
    numa.unpin()
    assert os.sched_getaffinity(0) == cores


@pytest.mark.parametrize("place", [0, 1, 2])
def test_ranks_take_the_numa_nodes_in_turn_with_all_their_threads(tmp_path, two_nodes, place):
    done = threading.Event()
    (other := threading.Thread(target=done.wait)).start()
    expected = two_nodes[place % 2]
    numa.pin_to_node(place + 1, places=2, nodes=tmp_path)  # That of an earlier engine.
    cores = numa.pin_to_node(place, places=2, nodes=tmp_path)
    found = os.sched_getaffinity(0), os.sched_getaffinity(other.native_id)
    done.set()
    assert (cores, *found) == (len(expected), expected, expected)


def test_ranks_share_out_a_machines_cores_and_keep_within_their_nodes(tiny_model, monkeypatch):
    monkeypatch.setattr("dovetail_engine.machine.available_cores", lambda: 6)
    monkeypatch.setattr(loading.numa, "pin_to_node", lambda place, places: {0: 2, 1: None}[place])
    with split_engine(tiny_model(), 2, threads=None) as engine:
        engine.control(Inspect())
    assert [WORKERS[rank].kernels.runtime.threads for rank in (0, 1)] == [2, 3]


@pytest.mark.slow
@pytest.mark.parametrize("end", ["close", "kill", "freeze"])
def test_the_python_api_starts_its_ranks_and_leaves_none_behind(tiny_model, end):
    params = SamplingParams(max_tokens=8, seed=1, logprobs=2)
    whole = LLM(tiny_model(), device="cpu")
    split = LLM(tiny_model(), device="cpu", tensor_parallel_size=2)
    (child,) = (p for p in psutil.Process().children() if "rank_processes" in p.cmdline()[-1])
    assert split.generate("Once", params)[0].outputs == whole.generate("Once", params)[0].outputs
    assert split.system_fingerprint == whole.system_fingerprint
    if end == "kill":
        child.kill()
        with pytest.raises(RankError, match="rank has died"):
            split.generate("Twice", params)
    else:
        if end == "freeze":
            child.suspend()
        split.close()
    wait_until(lambda: not child.is_running())


@pytest.mark.slow
@pytest.mark.skipif(backends.ON_GPU, reason="Ranks on GPUs need a card each.")
def test_tuning_meets_a_ranks_shapes(tiny_model, monkeypatch):
    device = backends.select("triton", monkeypatch)
    sizes = {"max_batch_size": 2, "max_batch_tokens": 4, "kv_cache_gb": 0.01}
    options = EngineOptions(device=device, dtype="bfloat16", tensor_parallel_size=2, **sizes)
    problems = {case.problem for case in load_tuning(str(tiny_model()), options, 0).cases()}
    assert "attention 2/1x12 bfloat16" in problems
