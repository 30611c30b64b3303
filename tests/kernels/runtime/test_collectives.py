"""Ranks copy values between them exactly, in shared memory and through gloo."""

import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from dovetail_kernels.backends import host_kernels
from dovetail_kernels.cpu.runtime.gather import BUFFER_BYTES
from dovetail_kernels.gpu.collectives import listening_on
from dovetail_kernels.interface.runtime import Rendezvous

BOUNDS = 0, 5, 37, 40
BOTH_WAYS = pytest.mark.parametrize("shares_memory", [True, False], ids=["memory", "gloo"])


def on_three_ranks(work, shares_memory=True, threads=1):
    file = os.memfd_create("ranks")

    def run(rank):
        rendezvous = Rendezvous(
            rank=rank, size=3, host="127.0.0.1", shares_memory=shares_memory, file=os.dup(file)
        )
        return work(rank, host_kernels(threads, rendezvous=rendezvous))

    with ThreadPoolExecutor(3) as ranks:
        return list(ranks.map(run, range(3)))


def own(whole, rank):
    return whole[:, BOUNDS[rank] : BOUNDS[rank + 1]]


@BOTH_WAYS
@pytest.mark.parametrize(("rows", "threads"), [(3, 1), (BUFFER_BYTES // 160 + 7, 2)])
def test_uneven_parts_are_gathered_bit_for_bit(shares_memory, rows, threads):
    """Random words hold NaNs of every kind. The larger case takes two rounds, on two threads."""
    whole = torch.randint(-(2**31), 2**31, (rows, 40), dtype=torch.int32)

    def work(rank, kernels):
        wider = torch.zeros(rows, 50)
        kernels.collectives.gather(own(whole, rank).view(torch.float32), BOUNDS, wider[:, 3:43])
        return wider.view(torch.int32)

    expected = torch.nn.functional.pad(whole, (3, 7))
    assert all(each.equal(expected) for each in on_three_ranks(work, shares_memory, threads))


@BOTH_WAYS
def test_a_capture_looks_up_a_split_table_for_ids_that_it_is_sent(shares_memory):
    table = torch.randn(40, 6)
    batches = torch.randint(0, 40, (60, 1, 4), dtype=torch.int32)
    batches[0] = torch.tensor([0, 4, 5, 39])

    def work(rank, kernels):
        collectives = kernels.collectives
        weight = kernels.linear.pack(own(table.T, rank).T)
        ids, local = torch.zeros(2, 4, dtype=torch.int32)
        part, out = torch.zeros(2, 4, 6)

        def look_up():
            collectives.broadcast(ids[None])
            collectives.local_ids(ids, BOUNDS, local)
            kernels.linear.embed(local, weight, part)
            collectives.gather_rows(part, ids, BOUNDS, out)

        replay = kernels.runtime.capture(look_up)
        found = []
        for step, batch in enumerate(batches):
            if rank == 0:
                ids.copy_(batch[0])
            if step % 7 == rank:  # The others go to sleep, and must be woken.
                time.sleep(0.002)
            replay()
            found.append(out.clone())
        assert collectives.seconds()() > 0
        return torch.stack(found)

    assert all(each.equal(table[batches[:, 0]]) for each in on_three_ranks(work, shares_memory))


def test_an_aborted_rank_stops_waiting_and_lets_no_other_pass():
    aborted = threading.Event()

    def work(rank, kernels):
        out = torch.zeros(1, 40)
        if rank == 0:
            kernels.collectives.abort()
            aborted.set()
        else:
            aborted.wait()
            threading.Timer(0.2, kernels.collectives.abort).start()
        kernels.collectives.gather(own(torch.ones(1, 40), rank), BOUNDS, out)
        return out

    assert not torch.cat(on_three_ranks(work)).any()


def test_a_part_of_the_wrong_width_or_type_is_refused():
    def work(rank, kernels):
        out = torch.zeros(1, 40)
        with pytest.raises(ValueError, match="The part to gather is"):
            kernels.collectives.gather(out, BOUNDS, out)
        with pytest.raises(ValueError, match="cannot be gathered into"):
            kernels.collectives.gather(own(out, rank).half(), BOUNDS, out)

    on_three_ranks(work)


@pytest.mark.parametrize(("host", "inside"), [("127.0.0.1", "lo"), ("10.0.0.1", "eth0")])
def test_nccl_is_told_of_loopback_only_while_it_connects(monkeypatch, host, inside):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "eth0")
    with listening_on(host):
        assert os.environ["NCCL_SOCKET_IFNAME"] == inside
    assert os.environ["NCCL_SOCKET_IFNAME"] == "eth0"
