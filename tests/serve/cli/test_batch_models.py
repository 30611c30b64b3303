"""A batch job keeps to one fingerprint for each model, and outlives a model that cannot load."""

import contextlib
import datetime
import shutil

import pytest
from aiohttp import web

from dovetail_serve.cli.batching.clients import url_client
from dovetail_serve.cli.batching.lines import BatchError
from dovetail_serve.cli.batching.running import run_batch
from dovetail_serve.ingress.errors import ApiError
from dovetail_serve.ingress.routes import error_format
from tests import tiny
from tests.adapters import save_adapter
from tests.serve.cli.jobs import CHAT, Local, answers, line, read, write

DATED = "{{ strftime_now('%d %B %Y') }}" + tiny.TEMPLATE
YESTERDAY = str(datetime.date.today() - datetime.timedelta(1))


def short(name, url=CHAT, **body):
    return line(name, url, max_tokens=3, **body)


def begun(runner, folder, rows):
    """A job with its first answer, an error and a torn line, which a new run would drop."""
    source, target = write(folder / "in", rows), folder / "out"
    runner.batch(write(folder / "first", [rows[0], short("bad", top_p=7)]), target)
    target.write_text(target.read_text() + '{"id": "batch_req_')
    return source, target


def refusal(run, source, target):
    before = target.read_bytes()
    with pytest.raises(BatchError) as caught:
        run(source, target)
    assert target.read_bytes() == before
    return str(caught.value)


class Remote:
    """Runs `batch --url` against a stand-in on loopback, behind which the models can be swapped."""

    def __init__(self, local, lists_fingerprints=True):
        self.client = local.client
        self.after_answer = lambda: None
        self._local = local
        self._lists_fingerprints = lists_fingerprints

    def batch(self, source, target):
        return self._local.run(self._batch(source, target))

    async def _batch(self, source, target):
        app = web.Application()
        app.router.add_get("/v1/models", self._models)
        app.router.add_get("/version", self._version)
        app.router.add_post("/{path:.*}", self._answer)
        async with contextlib.AsyncExitStack() as stack:
            await (runner := web.AppRunner(app)).setup()
            stack.push_async_callback(runner.cleanup)
            await web.TCPSite(runner, "127.0.0.1", 0).start()
            url = f"http://127.0.0.1:{runner.addresses[0][1]}"
            return await run_batch(source, target, url_client(url, None), 1)

    async def _models(self, _):
        served = await self.client.fingerprints()
        listed = served if self._lists_fingerprints else dict.fromkeys(served)
        cards = [{"id": name, "system_fingerprint": each} for name, each in listed.items()]
        return web.json_response({"data": cards})

    async def _version(self, _):
        names = await self.client.fingerprints()
        models = [{"id": n, "parts": await self.client.fingerprint_parts(n)} for n in names]
        return web.json_response({"models": models})

    async def _answer(self, request):
        try:
            reply = await self.client.post(request.path, await request.json())
        except ApiError as error:
            return web.json_response(error_format(request.path)(error), status=error.status)
        self.after_answer()
        return web.json_response(reply)


@pytest.fixture(scope="module")
def other(tiny_model):
    return Local(model=str(tiny_model()), device="cpu")


@pytest.fixture(scope="module")
def quantised(thinker):
    return Local(**thinker, quantize="q8_0")


@pytest.mark.parametrize("named", [False, True])
def test_another_model_or_setting_is_refused_before_anything_is_written(
    thinker, local, other, quantised, tmp_path, named
):
    model = {"model": thinker["model"]} if named else {}
    job = begun(local, tmp_path, [short("a", **model), short("b", **model)])
    (recorded,) = local.run(local.client.fingerprints()).values()
    assert recorded in refusal(other.batch, *job)
    assert recorded in refusal(quantised.batch, *job)
    assert recorded in refusal(Remote(quantised).batch, *job)
    assert recorded in refusal(Remote(quantised, lists_fingerprints=False).batch, *job)
    assert Remote(local, lists_fingerprints=False).batch(*job)
    assert local.verify(*job)
    assert recorded in refusal(quantised.batch, *job)  # Although nothing is left to do.


def test_the_same_model_goes_on_from_another_folder(thinker, local, tmp_path):
    job = begun(local, tmp_path, [short("a"), short("b")])
    moved = Local(**thinker | {"model": str(shutil.copytree(thinker["model"], tmp_path / "moved"))})
    assert moved.succeeds(*job)
    local.batch(job[0], tmp_path / "whole")
    assert answers(job[1]) == answers(tmp_path / "whole")


def test_two_models_can_take_turns_at_their_own_lines(thinker, local, other, tiny_model, tmp_path):
    rows = [short("a", model=thinker["model"]), short("b", model=str(tiny_model()))]
    source = write(tmp_path / "in", rows)
    assert not local.succeeds(source, tmp_path / "out")
    assert other.succeeds(source, tmp_path / "out")


def test_an_adapter_that_is_replaced_stops_its_job(thinker, tmp_path):
    adapter = save_adapter(tmp_path / "adapters" / "tuned", thinker["model"], seed=1)
    spare = save_adapter(tmp_path / "spare", thinker["model"], seed=2)
    runner = Local(**thinker, lora_dir=str(adapter.parent))
    rows = [short("base"), short("a", model="tuned"), short("b", model="tuned")]
    source, target = write(tmp_path / "in", rows), tmp_path / "out"
    remote = Remote(runner)

    def replace_after_the_second():
        if read(target):
            shutil.copytree(spare, adapter, dirs_exist_ok=True)

    remote.after_answer = replace_after_the_second
    with pytest.raises(BatchError, match="The fingerprint of 'tuned' changed"):
        remote.batch(source, target)
    assert [result["custom_id"] for result in read(target)] == ["base", "a"]
    assert "answers of 'tuned'" in refusal(runner.batch, source, target)


def test_a_job_goes_on_and_is_checked_with_the_date_on_which_it_began(thinker, tmp_path):
    dated = thinker | {"chat_template": DATED}
    yesterday = Local(**dated, chat_template_date=YESTERDAY)
    job = begun(yesterday, tmp_path, [short("a"), short("b")])
    advice = f"--chat-template-date {YESTERDAY}"
    assert advice in refusal(Local(**dated, chat_template_date="2020-01-01").batch, *job)
    today = Local(**dated)
    assert advice in refusal(Remote(today).batch, *job)
    assert today.succeeds(*job)
    yesterday.batch(job[0], tmp_path / "whole")
    assert answers(job[1]) == answers(tmp_path / "whole")
    assert Local(**dated).verify(*job)


def test_a_server_whose_date_moves_on_in_mid_job_stops_it(thinker, tmp_path):
    dated = thinker | {"chat_template": DATED}
    runner = Local(**dated, chat_template_date=YESTERDAY)
    today = runner.load(**dated)
    remote = Remote(runner)
    remote.after_answer = lambda: setattr(remote, "client", today)
    with pytest.raises(BatchError, match=f"during the job.*--chat-template-date {YESTERDAY}"):
        remote.batch(write(tmp_path / "in", [short("a"), short("b")]), tmp_path / "out")
    assert [result["custom_id"] for result in read(tmp_path / "out")] == ["a"]


def test_a_model_that_failed_to_load_gets_errors_and_the_rest_go_on(tiny_model, tmp_path):
    (shutil.copytree(tiny_model(), tmp_path / "torn") / "model.safetensors").write_bytes(b"torn")
    folders = {"torn": tmp_path / "torn", "absent": tmp_path / "absent", "whole": tiny_model()}
    models = [{"model": str(folder), "served_model_name": n} for n, folder in folders.items()]
    runner = Local(models=models, device="cpu")
    urls = (CHAT, "/v1/messages")
    source = write(tmp_path / "in", [short(n + u, u, model=n) for n in folders for u in urls])
    for name, run in [("local", runner.succeeds), ("remote", Remote(runner).batch)]:
        assert not run(source, tmp_path / name)
        for result in (results := read(tmp_path / name)):
            failed = "This model failed to load" in str(result["error"])
            assert failed != result["custom_id"].startswith("whole")
        assert len(results) == 6
