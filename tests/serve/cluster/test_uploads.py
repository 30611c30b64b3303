"""How a call's images reach a replica, and which replicas may go on with its answer."""

import asyncio
import hashlib
import pickle
import random
from dataclasses import replace

import pytest

from dovetail_engine import SamplingParams
from dovetail_engine.protocol.images import Grid, ImageRun, PromptImage
from dovetail_engine.protocol.request import fan_out
from dovetail_serve.cluster import uploads
from dovetail_serve.cluster.messages import GenerateCall


def call_with(*files):
    runs = (ImageRun(0, Grid(1, 1)),)
    images = tuple(PromptImage(f, hashlib.sha256(f).digest(), 0, runs, "image") for f in files)
    requests = fan_out("a", [[5]], SamplingParams(n=4))
    return GenerateCall([replace(request, images=images) for request in requests], True)


def test_large_files_follow_their_call_once_each_in_bounded_pieces():
    sizes = [1, uploads.PIECE_BYTES, 5 << 20, 300_000, 300_000]
    files = [random.Random(seed).randbytes(size) for seed, size in enumerate(sizes)]
    job = call_with(*files, files[2])
    sent, following = uploads.split_off_files(job)
    assert len(pickle.dumps(sent)) < 10_000
    pieces = [*uploads.in_pieces(following)]
    lengths = [sum(len(each.content) for each in piece) for piece in pieces]
    assert (sum(lengths), max(lengths)) == (sum(sizes), uploads.PIECE_BYTES)

    async def gather():
        upload = uploads.Upload(sent)
        for piece in pieces:
            assert not upload.complete.done()
            upload.add(piece)
        assert upload.complete.done()
        return upload.requests()

    assert asyncio.run(gather()) == job.requests


def test_a_small_file_goes_in_its_call_once_for_all_choices():
    sent, following = uploads.split_off_files(call_with(bytes(100_000)))
    assert not following
    assert 100_000 < len(pickle.dumps(sent)) < 110_000


@pytest.mark.parametrize(
    ("parts", "with_text", "with_images"),
    [
        ({"weights": "a", "images": "b"}, True, True),
        ({"weights": "a", "images": "c"}, True, False),
        ({"weights": "a"}, True, False),
        ({"weights": "c", "images": "b"}, False, False),
    ],
)
def test_only_an_answer_with_images_needs_the_same_tower_to_resume(parts, with_text, with_images):
    jobs = (call_with(), call_with(b"file"))
    began = [job._replace(parts={"weights": "a", "images": "b"}) for job in jobs]
    assert [job.began_under(parts) for job in began] == [with_text, with_images]
