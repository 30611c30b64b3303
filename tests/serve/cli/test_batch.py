"""`dovetail batch` gives each line one result, and `dovetail verify` catches what was changed."""

import asyncio
import contextlib
import json
import random
import subprocess
import time

import pytest

from dovetail_engine.spec_decode.step_cost import StepCost
from dovetail_serve.cli.batching.lines import BatchError
from dovetail_serve.cli.batching.local import LocalClient
from dovetail_serve.cli.batching.results import ResultFile
from dovetail_serve.cli.batching.running import run_batch
from dovetail_serve.cli.batching.verifying import verify_batch
from dovetail_serve.ingress.errors import ApiError
from dovetail_serve.settings import load_settings
from tests import tiny
from tests.schemas import TOOLS
from tests.serve.running import BIN, wait_until

CHAT = "/v1/chat/completions"
SCHEMA = {"type": "array", "items": {"enum": ["fox", "dog"]}, "minItems": 3, "maxItems": 9}
KINDS = [
    {"temperature": 0.9, "top_p": 0.9},
    {"frequency_penalty": 0.8, "repetition_penalty": 1.2, "logprobs": True, "top_logprobs": 2},
    {"structured_outputs": {"json": SCHEMA}, "thinking_token_budget": 6},
    {"thinking_token_budget": 9, "n": 2},
    {"allowed_token_ids": [70, 71], "max_tokens": 100, "stop": "zzz"},
    {"tools": TOOLS[2:], "tool_choice": "required", "thinking_token_budget": 0, "max_tokens": 90},
]


def line(name, url=CHAT, **body):
    prompt = {"messages": [{"role": "user", "content": f"Say {name}"}]} if url == CHAT else {}
    return {
        "custom_id": name,
        "method": "POST",
        "url": url,
        "body": prompt | {"max_tokens": 40} | body,
    }


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read(path):
    return [json.loads(text) for text in path.read_bytes().splitlines()]


def answers(path):
    """What must be the same in every run: all but the server's ids and times."""
    choices = lambda r: r["response"] and r["response"]["body"].get("choices")  # noqa: E731
    return sorted((r["id"], r.get("seed"), str(r["error"]), str(choices(r))) for r in read(path))


class Local:
    """Runs the commands' work on one engine in this process."""

    def __init__(self, **settings):
        self._runner = asyncio.Runner()
        self.client = self.run(self._load(load_settings(settings)))

    async def _load(self, settings):
        return LocalClient(settings)

    def run(self, work):
        return self._runner.run(work)

    def batch(self, source, target):
        self.run(run_batch(source, target, contextlib.nullcontext(self.client), 0))
        return read(target)

    def verify(self, source, target):
        return self.run(verify_batch(source, target, contextlib.nullcontext(self.client), 0))


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    shape = {"hidden_size": 64, "intermediate_size": 96, "max_position_embeddings": 2048}
    folder = tiny.save_random(tmp_path_factory.mktemp("thinker"), "llama", shape)
    template = tiny.TEMPLATE.rpartition("<|start|>")[0]
    template += "{% if add_generation_prompt %}<|start|>assistant\n<think>{% endif %}{# </think> #}"
    return {"model": str(folder), "device": "cpu", "dtype": "bfloat16", "chat_template": template}


@pytest.fixture(scope="module")
def local(thinker):
    return Local(**thinker, speculation="off")


@pytest.fixture(scope="module")
def recorded(thinker, tmp_path_factory):
    """200 mixed answers, from a full batch that drafts."""
    folder = tmp_path_factory.mktemp("recorded")
    source = write(folder / "in.jsonl", [line(str(n), **KINDS[n % len(KINDS)]) for n in range(200)])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(StepCost, "of_next_row", lambda *_: 0)
        Local(**thinker, trace_file=str(folder / "trace")).batch(source, folder / "out.jsonl")
    assert (folder / "trace").read_text().count('"draft"') > 200
    return source, folder / "out.jsonl"


def test_verify_passes_answers_made_under_load_with_drafts(local, recorded, capsys):
    choices = [c for result in read(recorded[1]) for c in result["response"]["body"]["choices"]]
    assert {"budget"} <= {choice["thinking_closed_by"] for choice in choices}
    assert {"stop", "length", "tool_calls"} == {choice["finish_reason"] for choice in choices}
    assert local.verify(*recorded)
    assert "200 of 200 answers" in capsys.readouterr().out


@pytest.mark.parametrize("options", [{}, {"async_scheduling": True, "max_batch_tokens": 20}])
def test_an_answer_is_checked_many_tokens_to_a_step(thinker, recorded, tmp_path, options):
    (result,) = (r for r in read(recorded[1]) if r["custom_id"] == "4")
    checker = Local(**thinker, **options, trace_file=str(trace := tmp_path / "trace"))
    assert checker.verify(recorded[0], write(tmp_path / "one", [result]))
    labels = [row["verification"] for row in read(trace)]
    assert (len(labels), labels.count("accepted") >= 90) == (100, True)


def tamper(choice, what):
    if what == "token":
        choice["token_ids"][7] ^= 1
    elif what == "word":
        text = choice["message"]["reasoning"]
        choice["message"]["reasoning"] = text[:5] + "X" + text[6:]
    elif what == "ending":
        del choice["token_ids"][-2:]
    elif what == "reason":
        choice["finish_reason"] = "stop"


@pytest.mark.parametrize(
    ("what", "message"),
    [
        ("token", "in choice 0, token 7 is recorded as"),
        ("word", "in choice 0, token 5 reads"),
        ("ending", "token 98 is recorded as nothing"),
        ("reason", "its finish_reason is not"),
        ("seed", "is recorded as"),
    ],
)
def test_verify_names_the_first_token_that_was_changed(
    local, recorded, tmp_path, capsys, what, message
):
    results = sorted(read(recorded[1]), key=lambda result: int(result["custom_id"]))[:6]
    tamper(results[4]["response"]["body"]["choices"][0], what)
    results[4]["seed"] += what == "seed"
    assert not local.verify(recorded[0], write(tmp_path / "changed", results))
    finding, summary, _ = capsys.readouterr().out.splitlines()
    assert finding.startswith("Line 5 ('4'): ")
    assert message in finding
    assert summary.startswith("5 of 6 answers")


def test_verify_catches_q8_0_passed_off_as_bf16(thinker, local, tmp_path, capsys):
    source = write(
        tmp_path / "in", [line(str(n), max_tokens=100, ignore_eos=True) for n in range(12)]
    )
    results = Local(**thinker, quantize="q8_0").batch(source, tmp_path / "q8")
    (honest,) = {result["system_fingerprint"] for result in local.batch(source, tmp_path / "bf16")}
    forged = [result | {"system_fingerprint": honest} for result in results]
    assert not local.verify(source, write(tmp_path / "forged", forged))
    assert capsys.readouterr().out.count("but the model gives") >= 3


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


def test_no_file_is_spoilt_by_a_wrong_or_a_second_run(local, tmp_path):
    source, target = write(tmp_path / "in", [line("a"), line("b")]), tmp_path / "out"
    local.batch(source, target)
    before = source.read_bytes(), target.read_bytes()
    with pytest.raises(BatchError, match="is not a result of dovetail batch"):
        local.batch(source, source)
    with pytest.raises(BatchError, match="line 2 has changed"):
        local.batch(write(tmp_path / "edited", [line("a"), line("b", top_k=2)]), target)
    with (
        contextlib.closing(ResultFile(target)),
        pytest.raises(BatchError, match="Another dovetail"),
    ):
        local.batch(source, target)
    assert (source.read_bytes(), target.read_bytes()) == before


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


def test_a_batch_killed_at_random_points_ends_as_an_undisturbed_one(server, tmp_path):
    rows = [line(str(n), "/v1/completions", prompt=f"{n} is", max_tokens=n % 5) for n in range(90)]
    source = write(tmp_path / "in", [*rows[:9], {"custom_id": "bad"}, *rows[9:]])

    def command(name, *words):
        return [BIN / "dovetail", name, source, *words, "--url", server.url, "--concurrency", "8"]

    subprocess.run(command("batch", "-o", whole := tmp_path / "whole"), check=True)
    (killed := tmp_path / "killed").touch()
    for delay in random.Random(0).sample(range(100), 4):
        size = killed.stat().st_size
        with subprocess.Popen(command("batch", "-o", killed)) as process:
            wait_until(lambda: killed.stat().st_size > size or process.poll() == 0)  # noqa: B023
            time.sleep(delay / 1000)
            process.kill()
        assert size or len(killed.read_bytes().splitlines()) < 91
    subprocess.run(command("batch", "-o", killed), check=True)
    assert answers(killed) == answers(whole)
    assert subprocess.run(command("verify", killed)).returncode == 0
    wrong = [result | {"seed": 1} for result in read(killed)]
    assert subprocess.run(command("verify", write(tmp_path / "wrong", wrong))).returncode == 1


def test_bench_counts_the_answers_that_stay_the_same(server, tmp_path):
    sizes = "--requests", "3", "--input-tokens", "60", "--output-tokens", "6"
    command = [BIN / "dovetail", "bench", "--invariance", server.url, *sizes]
    subprocess.run([*command, "--json", tmp_path / "rows"], check=True)
    (row,) = json.loads((tmp_path / "rows").read_text())
    assert [row[name] for name in ("alone", "in_a_batch", "from_a_warm_cache")] == [3, 3, 3]
    assert row["cached_tokens"] >= 3 * 32
