"""A feed's messages, and the socket that carries them on one node."""

import asyncio
import contextlib
import socket

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dovetail_engine.protocol.outputs import EngineOutput, TokenEvent, ToolCallDelta
from dovetail_serve.cluster import feed_message, feed_socket
from dovetail_serve.cluster.feed import Feed
from dovetail_serve.cluster.feed_message import FeedMessage
from dovetail_serve.cluster.messages import FeedMoved, WeightsNote
from tests.serve.cluster.test_replica import until

FIGURES = st.none() | st.floats(allow_nan=False)
EVENTS = st.builds(
    TokenEvent,
    st.integers(0, 9),
    logprob=FIGURES,
    forced=st.booleans(),
    rank=st.sampled_from([None, 1]),
    sampling_mask=st.sampled_from([None, bytes(4)]),
)
OUTPUTS = st.builds(
    EngineOutput,
    st.sampled_from("ab"),
    st.integers(0, 1),
    st.none() | EVENTS,
    text=st.text(max_size=2),
    calls=st.sampled_from([(), (ToolCallDelta(0, "{", "id", "f"),)]),
    finish_reason=st.sampled_from([None, "stop"]),
    stop_reason=st.sampled_from([None, 0, ""]),
    prompt_scores=st.none() | st.lists(EVENTS, max_size=2),
)


@pytest.mark.parametrize("columns_from", [1, 5], ids=["columns", "rows"])
@given(st.lists(OUTPUTS, max_size=4))
def test_a_message_comes_out_of_its_bounded_pieces_as_it_went_in(
    monkeypatch, columns_from, outputs
):
    monkeypatch.setattr(feed_message, "_COLUMNS_FROM", columns_from)
    monkeypatch.setattr(feed_message, "MAX_PIECE_BYTES", 7)
    tickets = [output.request_id for output in outputs]
    sent = [["x"], ["y"], tickets, outputs, [("z", None)], [("y", WeightsNote("1", {}, {0: 2}))]]
    pieces, lasts = zip(*FeedMessage(*sent).pieces(), strict=True)
    assert max(map(len, pieces)) == 7 and lasts == (False,) * (len(pieces) - 1) + (True,)
    message = FeedMessage.decode(b"".join(pieces))
    assert repr([*map(list, message)]) == repr(sent)


@contextlib.asynccontextmanager
async def running_feed():
    """A feed that has one answer, a queue of what its call carries, and the task that runs it."""
    feed = Feed(lambda: False, None)
    feed.answers = 1
    carried = asyncio.Queue()

    async def run():
        async for piece in feed.run():
            carried.put_nowait(piece)

    task = asyncio.create_task(run())
    try:
        async with asyncio.timeout(60):
            yield feed, carried, task
    finally:
        task.cancel()
        feed.close()


async def move(feed, carried, connection):
    feed_socket.try_to_join(connection, feed.invitation)
    while not isinstance(await carried.get(), FeedMoved):
        pass


async def read(connection, take, silence_s):
    reader = feed_socket.FrameReader(take)
    async with feed_socket.reading(connection, reader):
        await reader.wait_for_end(silence_s)


def send(feed, text):
    feed.add(["t"], [EngineOutput("a", 0, TokenEvent(1), text=text)])
    feed.hurry()


def test_a_process_without_the_secret_gets_nothing_and_keeps_no_ingress_out():
    async def scenario():
        async with running_feed() as (feed, carried, _):
            with socket.socket(socket.AF_UNIX) as stranger, socket.socket(socket.AF_UNIX) as own:
                feed_socket.try_to_join(stranger, feed.invitation._replace(secret=b"x" * 32))
                assert await asyncio.get_running_loop().sock_recv(stranger, 100) == b""
                send(feed, "private")
                assert FeedMessage.decode((await carried.get())[0]).outputs[0].text == "private"
                await move(feed, carried, own)

    asyncio.run(scenario())


def test_a_thread_writes_to_the_socket_while_the_replicas_loop_is_busy():
    async def scenario():
        async with running_feed() as (feed, carried, _):
            with socket.socket(socket.AF_UNIX) as connection:
                await move(feed, carried, connection)
                await until(lambda: feed._free_socket)
                send(feed, "at once")
                assert b"at once" in connection.recv(1 << 16)

    asyncio.run(scenario())


def test_a_full_socket_blocks_no_step_and_loses_nothing():
    texts = [f"{number}" * 100_000 for number in range(60)]

    async def scenario():
        arrived = []
        async with running_feed() as (feed, carried, task):

            def take(data):
                arrived.extend(output.text for output in FeedMessage.decode(data).outputs)
                if len(arrived) >= len(texts):
                    task.cancel()
                    feed.close()

            with socket.socket(socket.AF_UNIX) as connection:
                await move(feed, carried, connection)
                await asyncio.to_thread(lambda: [send(feed, text) for text in texts[:30]])
                reading = asyncio.create_task(read(connection, take, 60))
                await asyncio.to_thread(lambda: [send(feed, text) for text in texts[30:]])
                await reading
        return arrived

    assert asyncio.run(scenario()) == texts


def test_a_feed_ends_when_its_ingress_closes_the_socket():
    async def scenario():
        async with running_feed() as (feed, carried, task):
            with socket.socket(socket.AF_UNIX) as connection:
                await move(feed, carried, connection)
            send(feed, "to no one")
            assert await task is None

    asyncio.run(scenario())


def test_a_silent_socket_times_out():
    ours, theirs = socket.socketpair()
    with ours, theirs, pytest.raises(TimeoutError):
        asyncio.run(read(ours, print, 0.05))
