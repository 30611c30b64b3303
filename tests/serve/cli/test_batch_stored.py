"""A job that version 0.1.0 wrote still resumes and verifies, and so does one of every route."""

from pathlib import Path

import pytest

from dovetail_serve.cli.batching.lines import BatchError
from dovetail_serve.ingress.routes import OPERATIONS
from tests.serve.cli.jobs import Local, body_of, edited_fields, read, write

STORED = Path(__file__).parent / "stored"
SOURCE = STORED / "input.jsonl"
OUTPUT = STORED / "output.jsonl"
MODEL_FOR = {"generate": "chat", "embed": "embed", "score": "rerank"}


@pytest.fixture(scope="module")
def several():
    return Local(STORED / "models.yaml")


def content(result):
    body = body_of(result)
    found = [choice["token_ids"] for choice in body.get("choices", ())]
    return result["id"], found, body.get("data"), body.get("results")


def test_the_stored_jobs_generated_answers_are_true(several, tmp_path):
    # Version 0.1.0 refused the last line, for its route.
    assert [bool(result["error"]) for result in read(OUTPUT)] == [False] * 5 + [True]
    assert several.verify(SOURCE, write(tmp_path / "out", read(OUTPUT)[:3]), partial=True)


def test_the_stored_job_goes_on_to_the_same_answers(several, tmp_path):
    first, second, *_ = OUTPUT.read_text().splitlines(keepends=True)
    (target := tmp_path / "out").write_text(first + second[:100])
    assert several.succeeds(SOURCE, target, concurrency=1)
    assert [content(r) for r in read(target)[:5]] == [content(r) for r in read(OUTPUT)[:5]]
    pairs = zip(read(target)[:5], read(OUTPUT)[:5], strict=True)
    kept = [new["system_fingerprint"] == old["system_fingerprint"] for new, old in pairs]
    assert kept == [True, True, True, False, False]  # The changelog lists embedders and rerankers.
    assert several.verify(SOURCE, target)


def test_stored_vectors_of_another_fingerprint_are_kept_and_not_mixed(several, tmp_path):
    (target := tmp_path / "out").write_bytes(OUTPUT.read_bytes())
    with pytest.raises(BatchError, match=read(OUTPUT)[3]["system_fingerprint"]):
        several.succeeds(SOURCE, target)
    assert target.read_bytes() == OUTPUT.read_bytes()


def test_every_route_that_an_engine_answers_runs_and_is_checked(several, tmp_path):
    rows = []
    for operation in (each for each in OPERATIONS if each.call):
        body = operation.endpoint.example | {"model": MODEL_FOR[operation.call.task]}
        body |= {"max_tokens": 2, "max_output_tokens": 2}
        rows.append({"custom_id": operation.path, "url": operation.path, "body": body})
    assert {"/v1/responses", "/v1/messages", "/v2/rerank", "/score"} < {row["url"] for row in rows}
    source = write(tmp_path / "in", rows)
    assert several.succeeds(source, tmp_path / "out")
    assert several.verify(source, tmp_path / "out")

    results = {result["custom_id"]: result for result in read(tmp_path / "out")}
    for url in ("/v1/embeddings", "/v2/rerank", "/score"):
        for path, edited in edited_fields(results[url]):
            target = write(tmp_path / "edited", [edited, results["/v1/rerank"]])
            assert not several.verify(source, target, partial=True), (url, path)
