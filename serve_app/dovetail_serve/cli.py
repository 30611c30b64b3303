"""The `dovetail` command."""

import asyncio
import importlib.util
import inspect
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from dovetail_engine.protocol.errors import ModelError, RequestError
from dovetail_serve.bench.load import BenchError, Workload
from dovetail_serve.settings import Settings, SettingsError, load_settings, unknown_name

cli = typer.Typer(
    help="An LLM inference server on Ray Serve.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"token_normalize_func": lambda name: name.replace("_", "-")},
)


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def serve(
    context: typer.Context,
    model: Annotated[str | None, typer.Argument(help="A hub id or a folder.")] = None,
    config: Annotated[Path | None, typer.Option(help="A YAML file of settings.")] = None,
    address: Annotated[
        str | None, typer.Option(help="A Ray cluster to join. Default: start one here.")
    ] = None,
    **flags: Any,
) -> None:
    """Serve a model behind the OpenAI API."""
    from dovetail_serve.launch import serve_until_stopped

    for word in [model or "", *context.args]:
        if word.startswith("-"):
            known = map(_flag, [*Settings.model_fields, "config", "address"])
            raise unknown_name(word.partition("=")[0], known)
    if context.args:
        raise SettingsError(f"Unexpected argument {context.args[0]}. Settings are --name value.")
    given = {name.removesuffix("_flag"): value for name, value in flags.items() if value != []}
    serve_until_stopped(load_settings(given | ({"model": model} if model else {}), config), address)


def _add_setting_flags(command: Any) -> Any:
    """Give a command one flag for each setting. Values stay text: the settings model reads them."""
    signature = inspect.signature(command)
    parameters = list(signature.parameters.values())[:-1]
    for name, field in Settings.model_fields.items():
        kind: Any = list[str] if field.default == () else str
        spelling, text = _flag(name), field.description or ""
        if field.annotation is bool:
            kind, spelling = bool, f"{spelling}/--no-{spelling[2:]}"
        if not field.is_required() and field.default not in (None, ()):
            text += f" Default: {field.default}."
        option = typer.Option(None, spelling, help=text, metavar="", rich_help_panel="Settings")
        keyword = inspect.Parameter.KEYWORD_ONLY
        parameters.append(
            inspect.Parameter(f"{name}_flag", keyword, default=option, annotation=kind)
        )
        command.__annotations__[f"{name}_flag"] = kind
    command.__signature__ = signature.replace(parameters=parameters)
    return command


cli.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})(
    _add_setting_flags(serve)
)


@cli.command()
def bench(
    urls: Annotated[list[str], typer.Argument(help="Servers. Ratios are the first's to each.")],
    concurrency: Annotated[str, typer.Option(help="Levels, with commas between.")] = "1,4,16",
    input_tokens: Annotated[int, typer.Option(min=1, help="Tokens in each prompt.")] = 128,
    output_tokens: Annotated[int, typer.Option(min=2, help="Tokens in each answer.")] = 64,
    runs: Annotated[int, typer.Option(min=1, help="Runs for each server and level.")] = 3,
    requests: Annotated[
        int | None, typer.Option(min=1, help="In a run. Default: 2 × concurrency, at least 4.")
    ] = None,
    top_k: Annotated[int, typer.Option(min=0, help="0 turns top-k off.")] = 40,
    api_key: Annotated[str | None, typer.Option(envvar="OPENAI_API_KEY")] = None,
    json: Annotated[Path | None, typer.Option(help="Also write the figures to this file.")] = None,
) -> None:
    """Measure OpenAI-compatible servers, taking them in turn."""
    from dovetail_serve.bench import load, report

    levels = [int(word) if word.strip().isdecimal() else 0 for word in concurrency.split(",")]
    if min(levels) < 1:
        raise BenchError(f"--concurrency must be positive integers with commas, not {concurrency}.")
    workload = Workload(input_tokens, output_tokens, top_k, requests, api_key)
    rows = report.summarise(asyncio.run(load.measure(urls, levels, runs, workload)))
    report.show(rows)
    if json:
        report.save(rows, json)


@cli.command()
def study(
    model: Annotated[str, typer.Argument(help="A thinking model: a hub id or a folder.")],
    questions: Annotated[Path, typer.Argument(help="JSON lines of question and numeric answer.")],
    count: Annotated[int, typer.Option(min=1, help="How many of the questions.")] = 50,
    stop: Annotated[
        list[str] | None, typer.Option(help="MIN_TOKENS,THRESHOLD,RUN. May be repeated.")
    ] = None,
    max_thinking: Annotated[int, typer.Option(min=1, help="A bound for every arm.")] = 4096,
    system: Annotated[str | None, typer.Option(help="A system message.")] = None,
    seed: Annotated[int, typer.Option(min=0, help="The first question's seed.")] = 0,
    plot: Annotated[Path | None, typer.Option(help="An image to draw. Needs matplotlib.")] = None,
) -> None:
    """Compare the confidence stop with no stop, and with a budget of the same mean length."""
    from dovetail_serve.bench import early_stop

    if plot and not importlib.util.find_spec("matplotlib"):
        raise BenchError("--plot needs matplotlib: pip install matplotlib")
    stops = [*map(early_stop.parse_stop, stop or ["400,0.95,30", "200,0.95,20", "100,0.9,15"])]
    asked = early_stop.read_questions(questions, count)
    arms = early_stop.run(model, asked, stops, system, max_thinking, seed)
    early_stop.show(arms)
    if plot:
        early_stop.plot(arms, plot)


@cli.command()
def doctor(
    device: Annotated[str | None, typer.Option(help="auto, cpu or cuda.")] = None,
    dtype: Annotated[str | None, typer.Option(help="Of the weights. Default: bfloat16.")] = None,
    threads: Annotated[str | None, typer.Option(help="Default: the cores.")] = None,
    config: Annotated[Path | None, typer.Option(help="A YAML file of settings.")] = None,
) -> None:
    """Describe this machine, and check each kernel against its reference on it."""
    from dovetail_serve.doctor import examine

    flags = {"device": device, "dtype": dtype, "threads": threads}
    given = {name: value for name, value in flags.items() if value is not None}
    settings = load_settings(given | {"model": "unused"}, config)
    if failed := examine(settings):
        sys.exit(f"dovetail: These kernels fail on this machine: {', '.join(failed)}.")


def main() -> None:
    try:
        cli(prog_name="dovetail")
    except (SettingsError, ModelError, RequestError, BenchError) as error:
        sys.exit(f"dovetail: {error}")
