"""`dovetail batch` gives each line one result, and spoils no file."""

import asyncio
import contextlib
import fcntl
import json
import os
import random
import subprocess
import threading
import time

import pytest

from dovetail_serve.cli.batching.lines import BatchError
from dovetail_serve.cli.batching.local import local_client
from dovetail_serve.cli.batching.result_file import ResultFile
from dovetail_serve.ingress.errors import ApiError
from dovetail_serve.settings import load_settings
from tests.serve.cli.jobs import COMPLETIONS, answers, body_of, line, read, write
from tests.serve.running import BIN
from tests.serve.waiting import wait_until


def test_each_bad_line_gets_an_error_that_names_it_and_the_rest_go_on(local, tmp_path):
    good = [json.dumps(line(name), ensure_ascii=False).encode() for name in ("a", "Zoë")]
    bad = {
        "JSON object": b'{"custom_id": "cut',
        "UTF-8": good[1].decode().replace("Zoë", "Léa").encode("latin-1"),
        "not a JSON object": b"[1]",
        "custom_id must": b'{"url": "/v1/completions", "body": {}}',
        "Line 1 has the same": good[0],
        "url must": json.dumps(line("u", "/v1/images")).encode(),
        "top_p must": json.dumps(line("p", top_p=7)).encode(),
        "NaN": json.dumps(line("n", top_p=float("nan"))).encode(),
        "does not exist": json.dumps(line("m", model="other")).encode(),
        "is for generating": json.dumps(line("e", "/v1/embeddings", input="a")).encode(),
    }
    content = b"\xef\xbb\xbf" + b"\r\n".join([good[0], b"  ", *bad.values(), b"", good[1]])
    (tmp_path / "in").write_bytes(content)
    results = local.batch(tmp_path / "in", tmp_path / "out")
    errors = sorted((r["error"] for r in results if r["error"]), key=lambda error: error["line"])
    for number, (cause, error) in enumerate(zip(bad, errors, strict=True), 3):
        assert error["message"].startswith(f"Line {number}: ")
        assert cause in error["message"]
    local.batch(write(tmp_path / "clean", [line("a"), line("Zoë")]), tmp_path / "expected")
    assert [each for each in answers(tmp_path / "out") if each[1]] == answers(tmp_path / "expected")


def test_an_output_that_ends_at_any_byte_is_completed(local, tmp_path):
    rows = [line(str(n), max_tokens=3, top_p=1 + (n == 2)) for n in range(5)]
    local.batch(source := write(tmp_path / "in", rows), whole := tmp_path / "whole")
    content = whole.read_bytes()
    ends = [place for place, byte in enumerate(content) if byte == ord("\n")]
    for size in {0, 3, *(end + shift for end in ends for shift in (-9, 0, 1, 2, 30))}:
        (tmp_path / "cut").write_bytes(content[:size])
        local.batch(source, tmp_path / "cut")
        assert answers(tmp_path / "cut") == answers(whole), size


def test_the_status_and_the_totals_are_those_of_the_file(local, tmp_path, capsys):
    good = [line("a", max_tokens=1), line("b", max_tokens=1)]
    target = tmp_path / "out"

    def run(rows):
        succeeded = local.succeeds(write(tmp_path / "in", rows), target)
        return succeeded, capsys.readouterr().err.splitlines()[-1].removeprefix(f"{target} has ")

    assert run([*good, line("c", top_p=7)]) == (False, "2 answers, and 1 error.")
    assert run(good) == (True, "2 answers, 2 of them from an earlier run, and 0 errors.")
    assert [result["error"] for result in read(target)] == [None, None]
    assert run(good[:1]) == (True, "2 answers, 2 of them from an earlier run, and 0 errors.")
    write(target, read(target) * 2)
    assert run(good) == (False, "4 answers, 4 of them from an earlier run, and 0 errors.")


def test_unseeded_prompts_of_a_list_each_get_a_seed_that_gives_their_text_again(local, tmp_path):
    listed = {"prompt": ["the"] * 3, "max_tokens": 12, "ignore_eos": True}
    rows = [
        line("unseeded", COMPLETIONS, **listed),
        line("shared", COMPLETIONS, **listed, seed=4),
        line("own", COMPLETIONS, **listed, seed=[4, 5, 4]),
    ]
    results = local.batch(source := write(tmp_path / "in", rows), tmp_path / "out", concurrency=1)
    unseeded, shared, own = ([c["text"] for c in body_of(r)["choices"]] for r in results)
    assert [len(set(texts)) for texts in (unseeded, shared, own)] == [3, 1, 2]
    for seed, text in zip(results[0]["seed"], unseeded, strict=True):
        alone = local.run(local.client.post(COMPLETIONS, listed | {"prompt": "the", "seed": seed}))
        assert alone["choices"][0]["text"] == text
    assert local.verify(source, tmp_path / "out")


def test_resuming_touches_no_other_file_whatever_its_name(local, tmp_path):
    source = write(tmp_path / "job.tmp", [line("a", max_tokens=1), line("b", top_p=7)])
    before = source.read_bytes()
    (tmp_path / "job").symlink_to("real")
    local.batch(source, tmp_path / "job")
    (tmp_path / "real").chmod(0o640)
    (tmp_path / "real.tmp").write_text("Mine.")
    assert len(local.batch(source, tmp_path / "job")) == len(local.batch(source, tmp_path / "job"))
    assert (source.read_bytes(), (tmp_path / "real.tmp").read_text()) == (before, "Mine.")
    assert {path.name for path in tmp_path.iterdir()} == {"job", "job.tmp", "real", "real.tmp"}
    assert (tmp_path / "job").is_symlink()
    assert (tmp_path / "real").stat().st_mode & 0o777 == 0o640


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_the_output_is_not_the_input_under_any_name(local, tmp_path, link):
    # This input is also the beginning of a result, which a later run would drop.
    (source := tmp_path / "in").write_text("{")
    link(source, tmp_path / "alias")
    for target in (source, tmp_path / "alias"):
        with pytest.raises(BatchError, match="is the input"):
            local.batch(source, target)
    assert source.read_text() == "{"


@pytest.mark.parametrize(
    "content",
    [
        "Notes",
        '{"id": "batch_req_1", "custom_id": "x", "response": null, "error": {"code": "expired"}}\n',
        '{"id": "batch_req_1", "custom_id": "x", "note": "whole, but with no line end"}',
    ],
)
def test_a_file_that_something_else_wrote_is_left_alone(local, tmp_path, content):
    (target := tmp_path / "out").write_text(content)
    with pytest.raises(BatchError, match="is not a result of dovetail batch"):
        local.batch(write(tmp_path / "in", [line("a")]), target)
    assert target.read_text() == content


def test_an_answered_line_that_was_edited_stops_the_job(local, tmp_path):
    local.batch(write(tmp_path / "in", [line("a"), line("b")]), target := tmp_path / "out")
    before = target.read_bytes()
    with pytest.raises(BatchError, match="line 2 has changed"):
        local.batch(write(tmp_path / "edited", [line("a"), line("b", top_k=2)]), target)
    assert target.read_bytes() == before


def test_a_second_run_is_refused_even_as_the_first_replaces_the_file(local, tmp_path, monkeypatch):
    source = write(tmp_path / "in", [line("a", max_tokens=1), line("b", top_p=7)])
    local.batch(source, target := tmp_path / "out")
    with contextlib.closing(ResultFile(target)) as first:
        with pytest.raises(BatchError, match="Another dovetail"):
            local.batch(source, target)

        def lock_late(file, how):
            monkeypatch.undo()
            first.drop_failures()
            fcntl.flock(file, how)

        monkeypatch.setattr(fcntl, "flock", lock_late)
        with pytest.raises(BatchError, match="Another dovetail"):
            local.batch(source, target)
    assert [result["custom_id"] for result in read(target)] == ["a"]


def test_the_routes_can_be_called_whole_or_streamed_with_their_errors(local):
    body = {"prompt": "a", "seed": 1, "logprobs": 0, "ignore_eos": True}

    async def scenario():
        whole = await local.client.post("/v1/completions", body)
        chunks = [c async for c in local.client.stream("/v1/completions", body | {"stream": True})]
        assert "".join(c["choices"][0]["text"] for c in chunks) == whole["choices"][0]["text"]
        assert len(whole["choices"][0]["logprobs"]["token_logprobs"]) == 16
        for bad, param in [({"top_p": 9}, "top_p"), ({"prompt": object()}, None)]:
            with pytest.raises(ApiError) as caught:
                await local.client.post("/v1/completions", body | bad)
            assert (caught.value.status, caught.value.param) == (400, param)

    local.run(scenario())


def command(server, *words):
    return [BIN / "dovetail", *words, "--url", server.url, "--concurrency", "8"]


def test_the_commands_exit_with_1_unless_each_line_has_its_answer(server, tmp_path):
    rows = [line("a", max_tokens=2), line("b", "/v1/messages", max_tokens=2), line("c", top_p=7)]
    source, target = write(tmp_path / "in", rows), tmp_path / "out"
    runs = [
        ("batch", source, "-o", target),
        ("verify", source, target),
        ("verify", source, target, "--partial"),
    ]
    assert [subprocess.run(command(server, *words)).returncode for words in runs] == [1, 1, 0]


def test_a_job_at_a_url_loads_no_torch(server, tmp_path):
    source = write(tmp_path / "in", [line("a", max_tokens=1)])
    environment = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    words = command(server, "batch", source, "-o", tmp_path / "out")
    done = subprocess.run(words, env=environment, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "aiohttp" in imported and "torch" not in imported


def test_a_batch_killed_at_random_points_ends_as_an_undisturbed_one(server, tmp_path):
    rows = [line(str(n), COMPLETIONS, prompt=f"{n} is", max_tokens=n % 5) for n in range(90)]
    source = write(tmp_path / "in", rows)
    subprocess.run(command(server, "batch", source, "-o", whole := tmp_path / "whole"), check=True)
    (killed := tmp_path / "killed").touch()
    for delay in random.Random(0).sample(range(100), 3):
        size = killed.stat().st_size
        with subprocess.Popen(command(server, "batch", source, "-o", killed)) as process:
            wait_until(
                lambda: killed.stat().st_size > size or process.poll() == 0,  # noqa: B023
                longest_pause=0.02,
            )
            time.sleep(delay / 1000)
            process.kill()
        assert size or len(killed.read_bytes().splitlines()) < 90
    subprocess.run(command(server, "batch", source, "-o", killed), check=True)
    assert answers(killed) == answers(whole)
    subprocess.run(command(server, "verify", source, killed), check=True)


def test_bench_counts_the_answers_that_stay_the_same(server, tmp_path):
    sizes = "--requests", "3", "--input-tokens", "60", "--output-tokens", "6"
    command = [BIN / "dovetail", "bench", "--invariance", server.url, *sizes]
    subprocess.run([*command, "--json", tmp_path / "rows"], check=True)
    (row,) = json.loads((tmp_path / "rows").read_text())
    assert [row[name] for name in ("alone", "in_a_batch", "from_a_warm_cache")] == [3, 3, 3]
    assert row["cached_tokens"] >= 3 * 32


def test_a_job_that_is_left_in_mid_answer_stops_its_engine_before_the_loop_closes(thinker):
    def step_threads():
        return {thread for thread in threading.enumerate() if thread.name == "engine"}

    async def leave_early():
        body = {"prompt": "a", "max_tokens": 2000, "ignore_eos": True}
        async with local_client(load_settings(thinker)) as client:
            chunks = client.stream(COMPLETIONS, body)
            await anext(chunks)
            (thread,) = step_threads() - others
        assert not thread.is_alive()

    others = step_threads()
    asyncio.run(leave_early())
