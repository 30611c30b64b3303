"""Jobs that mix text with images."""

import asyncio

import pytest

from dovetail_serve.cli.batching import clients
from dovetail_serve.cli.batching.clients import url_client
from dovetail_serve.cli.batching.lines import BatchError
from dovetail_serve.cli.batching.running import run_batch
from dovetail_serve.cli.batching.verifying import verify_batch
from tests.serve.cli.jobs import Local, answers, body_of, line, read, write
from tests.serve.image_requests import CHAT, PROTOCOLS, asking, limited, picture, reporting
from tests.serve.in_process import served_in_process


@pytest.fixture(scope="module")
def settings(tiny_vision):
    model = {"model": str(tiny_vision()), "served_model_name": "m"}
    return model | {"device": "cpu", "kv_cache_gb": 0.01, "replay_cache_mb": 0}


@pytest.fixture(scope="module")
def seeing(settings):
    return Local(**settings)


@pytest.fixture(scope="module")
def text_only(settings):
    return Local(**settings, language_model_only=True)


def lines(body, image):
    return [line(path, path, **body(path, image), **limited(path, 6)) for path in PROTOCOLS]


MIXED = [line("first", max_tokens=6), *lines(asking, picture()), line("last", max_tokens=6)]


def test_a_mixed_job_resumes_and_verifies_here_and_on_a_server(seeing, settings, tmp_path):
    source = write(tmp_path / "in", MIXED)
    results = seeing.batch(source, tmp_path / "whole", concurrency=1)
    fingerprints = [result["system_fingerprint"] for result in results]
    assert fingerprints[0] == fingerprints[4] != fingerprints[1] == fingerprints[3]
    for kept in (results[:1], results[1:2], results[:3]):
        assert seeing.succeeds(source, write(tmp_path / "resumed", kept))
        assert answers(tmp_path / "resumed") == answers(tmp_path / "whole")
    assert seeing.verify(source, tmp_path / "whole")

    target = write(tmp_path / "remote", results[1:2])
    with served_in_process(**settings) as server:
        assert asyncio.run(run_batch(source, target, url_client(server.url, None), 0))
        assert asyncio.run(verify_batch(source, target, url_client(server.url, None), 0))
    assert answers(target) == answers(tmp_path / "whole")


def test_the_answer_to_another_image_does_not_verify(seeing, tmp_path, capsys):
    sources = [
        write(tmp_path / f"in{seed}", [line("a", **reporting(CHAT, picture(seed)), seed=1)])
        for seed in (0, 1)
    ]
    (own,), (other,) = (seeing.batch(source, source.with_suffix(".out")) for source in sources)
    body_of(own)["choices"] = body_of(other)["choices"]
    assert not seeing.verify(sources[0], write(tmp_path / "forged", [own]))
    assert "but the model gives" in capsys.readouterr().out


def test_a_job_with_images_does_not_go_on_without_the_tower(seeing, text_only, tmp_path):
    source = write(tmp_path / "in", MIXED)
    target = write(tmp_path / "out", seeing.batch(source, tmp_path / "whole", concurrency=1)[:2])
    with pytest.raises(BatchError, match="Nothing was written"):
        text_only.batch(source, target)


@pytest.mark.parametrize("image", [picture(), b"not an image"], ids=["readable", "unreadable"])
def test_answers_that_had_a_note_for_an_image_verify_with_the_tower_loaded(
    seeing, text_only, tmp_path, image
):
    source = write(tmp_path / "in", lines(reporting, image))
    assert text_only.succeeds(source, tmp_path / "out")
    assert seeing.verify(source, tmp_path / "out")


def test_a_line_may_be_past_the_limit_for_text(seeing, tmp_path):
    large = picture(0, 2100, 2100, compress_level=0)
    source = write(tmp_path / "in", [line("a", **asking(CHAT, large), max_tokens=2)])
    assert source.stat().st_size > 16 << 20
    assert seeing.succeeds(source, tmp_path / "out"), read(tmp_path / "out")


@pytest.mark.parametrize(("size", "most"), [(1, 8), (100 << 20, 3), (1 << 30, 1)])
def test_fewer_large_lines_are_in_flight_at_once(size, most):
    in_flight = set()
    counts = []

    def items():
        for number in range(20):
            in_flight.add(number)
            yield number

    async def work(number):
        await asyncio.sleep(0)
        counts.append(len(in_flight))
        in_flight.remove(number)

    asyncio.run(clients.for_each(items(), work, lambda _: size, concurrency=8, total=20))
    assert (len(counts), max(counts)) == (20, most)
