"""`serve run` with Serve's own defaults, on a model that is split over two stages."""

import pytest

from dovetail_engine import LLM, SamplingParams
from tests.adapters import save_adapter
from tests.serve import staged
from tests.serve.running import serve_run
from tests.serve.waiting import wait_until

pytestmark = pytest.mark.ray


@pytest.fixture(scope="module")
def lora_dir(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    save_adapter(folder / "tuned", tiny_model())
    return str(folder)


@pytest.fixture(scope="module")
def two_stages(tiny_model, lora_dir, tmp_path_factory):
    with serve_run(
        tmp_path_factory.mktemp("serve_run"),
        model=tiny_model(),
        served_model_name="m",
        device="cpu",
        max_model_len=399,
        stages=2,
        lora_dir=lora_dir,
        logits_processors="examples.plugins:no_repeats",
        sampler_workers=1,
    ) as server:
        yield server


def test_serve_run_stays_on_loopback_and_takes_arguments_and_variables(two_stages):
    assert two_stages.exposed_sockets() == []
    card, _ = two_stages.client.models.list()
    assert (card.id, card.max_model_len) == ("m", 399)
    wait_until(lambda: "with a window of 399 tokens and" in two_stages.log.read_text())
    _, usage = two_stages.stream(prompt=[5] * 390, max_tokens=999, ignore_eos=True)
    assert usage["completion_tokens"] == 9


def test_two_stages_answer_as_one_and_a_repeat_is_replayed(two_stages, tiny_model):
    expected = staged.tokens_of_one_stage(tiny_model())
    staged.assert_as_one_stage(two_stages, expected, stages=2)
    steps = two_stages.metric("forward_seconds_count")
    assert [staged.tokens(two_stages, ask) for ask in staged.ASKS] == expected
    assert two_stages.metric("forward_seconds_count") == steps


def test_the_last_stage_runs_the_sampler_pool(two_stages):
    no_repeats = {"logits_processor_args": {"no_repeats": {"size": 1}}, "ignore_eos": True}
    tokens = staged.tokens(two_stages, staged.ASKS[0] | no_repeats)
    assert len(set(tokens)) == len(tokens) == two_stages.metric("sampled_rows_total", path="pool")


def test_every_stage_loads_an_adapter(two_stages, tiny_model, lora_dir):
    llm = LLM(tiny_model(), device="cpu", lora_dir=lora_dir)
    params = SamplingParams(max_tokens=32, temperature=0)
    tuned, base = (
        llm.generate("Once", params, lora=name)[0].outputs[0] for name in ("tuned", None)
    )
    served = staged.tokens(two_stages, {"model": "tuned", "prompt": "Once", "temperature": 0})
    assert served == tuned.token_ids != base.token_ids
