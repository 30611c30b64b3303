"""Every name in README.md and docs/ exists, and the Python examples run."""

import ast
import dataclasses
import functools
import inspect
import pkgutil
import re
import typing
from pathlib import Path

import pytest
import typer

import dovetail_engine
import dovetail_kernels
from dovetail_engine.from_vllm.table import FLAGS as VLLM_FLAGS
from dovetail_engine.telemetry.metrics import EngineMetrics
from dovetail_serve.cli import cli
from dovetail_serve.ingress.http.openapi import describe
from dovetail_serve.ingress.http.paths import OPEN_PATHS
from dovetail_serve.ingress.metrics import IngressMetrics, replica_counts
from dovetail_serve.ingress.routes import OPERATIONS, error_format
from dovetail_serve.settings import Settings

ROOT = Path(__file__).parents[1]
PAGES = ["README.md", *sorted(f"docs/{page.name}" for page in ROOT.glob("docs/*.md"))]
CODE_FOLDERS = ("serve_app", "engine", "kernels", "benchmarks", "dashboards", "examples", "k8s")
FILES = [file for folder in (*CODE_FOLDERS, "tests", "docs") for file in (ROOT / folder).rglob("*")]
COMMANDS = typer.main.get_command(cli)
API = describe(OPERATIONS, error_format, version="", keyed=False)

NOT_IN_THE_CODE = {
    *("ANTHROPIC_API_KEY", "ANTHROPIC_BASE_URL", "CLAUDE_CODE_MAX_CONTEXT_TOKENS", "cache_control"),
    *("image_generation", "model_auto_compact_token_limit", "model_context_window", "web_search"),
    *("wire_api", "tasks/", "--kv-cache-memory", "--from-literal", "DEPLOY_FAILED"),
    *("RAY_SERVE_HAPROXY_MAXCONN", "NUMBA_CACHE_DIR", "GGML_NATIVE", "TorchDispatchMode"),
    *("MtpLayer", "gemma4_unified", "task_type", "query_length", "HalfAttention"),
}
"""Names of a client, a model's files or another program, and those that an example makes up."""


@functools.cache
def words_in_code():
    """The words of the code and its strings. Comments and docstrings do not count."""
    texts = [(ROOT / name).read_text() for name in ("Makefile", "pyproject.toml", ".ci/run")]
    for file in FILES:
        if file.suffix == ".py" and file.is_relative_to(ROOT / "tests"):
            texts += re.findall(r"DOVETAIL_TEST_\w+", file.read_text())
        elif file.suffix == ".py":
            code = ast.unparse(ast.parse(file.read_text()))
            texts += [file.stem, re.sub(r'(?ms)^ *""".*?"""$', "", code)]
        elif file.suffix in (".yaml", ".yml", ".js"):
            texts.append(file.read_text())
    return set(re.findall(r"\w+", " ".join(texts)))


@functools.cache
def metric_names():
    families = [*replica_counts(Settings(model="m"), running=1)]
    for metrics in (EngineMetrics(), IngressMetrics("m", "r")):
        families += metrics.registry.collect()
    return {family.name + "_total" * (family.type == "counter") for family in families}


def request_fields():
    described = (schema.get("properties", ()) for schema in API["components"]["schemas"].values())
    refused = (operation.body.unsupported for operation in OPERATIONS if operation.body)
    return set().union(*described, *refused)


def first_column(text, heading):
    """The names in the first column of each table that has this heading over it."""
    tables = re.findall(rf"(?m)^\| {heading} \|.*\n((?:\|.*\n)+)", text)
    cells = re.findall(r"(?m)^\|([^|]*)", "".join(tables))
    return [
        name
        for span in re.findall("`(.+?)`", " ".join(cells))
        for name in re.findall(r"^\w+", span)
    ]


def flags_of(command):
    flags = {flag for each in command.params for flag in (*each.opts, *each.secondary_opts)}
    if "--max-model-len" in flags:  # It takes the settings, and so vLLM's flags too.
        names = [name.replace("_", "-") for name in (*Settings.model_fields, *VLLM_FLAGS)]
        flags |= {prefix + name for name in names for prefix in ("--", "--no-")}
    return flags


def flags_in(code):
    return [flag.replace("_", "-") for flag in re.findall(r"(?<!\S)--\w[\w-]*\w(?![-*\w])", code)]


def script_flags(pattern):
    """Those that the scripts declare for argparse."""
    text = "".join(file.read_text() for file in ROOT.glob(pattern))
    return set(re.findall(r'"(--[\w-]+)"', text))


def wrong_commands(code):
    if found := re.match(r"(?:\$ |\w+=\S+ |\S+/)*dovetail ([a-z]+)(.*)", code):
        if found[1] not in COMMANDS.commands:
            return [found[1]]
        return set(flags_in(found[2])) - flags_of(COMMANDS.commands[found[1]])
    if found := re.search(r"python -m ((?:benchmarks|tests|dashboards)[\w.]*)(.*)", code):
        script = found[1].replace(".", "/") + ".py"
        if not (ROOT / script).exists():
            return [found[1]]
        return (
            set(flags_in(found[2])) - script_flags(script) - script_flags("benchmarks/options.py")
        )
    if code.startswith(("--", "dovetail --", "make ")):
        known = script_flags("benchmarks/*.py").union(
            *map(flags_of, [COMMANDS, *COMMANDS.commands.values()])
        )
        targets = set(re.findall(r"^make ([\w-]+)", code))
        made = set(re.findall(r"(?m)^([\w-]+):", (ROOT / "Makefile").read_text()))
        return (set(flags_in(code)) - known) | (targets - made)
    return []


def wrong_variables(code):
    settings = {f"DOVETAIL_{name.upper()}" for name in Settings.model_fields}
    return set(re.findall(r"\bDOVETAIL_\w+", code)) - settings - words_in_code()


def wrong_routes(code):
    served = {(path, "get") for path in OPEN_PATHS} | {(op.path, op.method) for op in OPERATIONS}
    for method, path in re.findall(r"(?:^(?:(GET|POST) )?|:8000)(/[\w/.]*)", code):
        methods = [method.lower()] if method else ["get", "post"]
        is_route = path != "/v1" and not path.startswith(("/tmp/", "/dev/"))
        if is_route and not any((path.replace("NAME", "{name}"), m) in served for m in methods):
            yield f"{method} {path}".strip()


def wrong_paths(code):
    """A path may leave out its first folders. Other projects' files are not Python."""
    for path in re.findall(r"(?<![^\s=])[\w.-]+(?:/[\w.-]*)*(?!\S)", code):
        is_ours = path.endswith((".py", "/")) or (
            "/" in path and path.partition("/")[0] in (*CODE_FOLDERS, "tests", "docs")
        )
        ending = "/" + path.rstrip("/")
        exists = (ROOT / path).exists() or any(str(file).endswith(ending) for file in FILES)
        if is_ours and not exists:
            yield path


def public_object(name):
    """The object of a name such as `LLM.chat`, or None if that is not of the public API."""
    head = name.partition(".")[0]
    for package in (dovetail_engine, dovetail_kernels):
        if head in package.__all__:
            return pkgutil.resolve_name(f"{package.__name__}:{name}")
    if re.fullmatch(r"dovetail_(engine|kernels|serve)", head):
        return pkgutil.resolve_name(name if ":" in name else name.replace(".", ":", 1))
    return None


def keywords_of(function):
    parameters = inspect.signature(function).parameters
    unpacked = [p.annotation for p in parameters.values() if p.kind is p.VAR_KEYWORD]
    declared = [typing.get_type_hints(kind) for each in unpacked for kind in typing.get_args(each)]
    takes_settings = function in (dovetail_engine.LLM, dovetail_engine.AsyncLLM)
    return set(parameters).union(*declared, Settings.model_fields if takes_settings else ())


def wrong_python_names(code):
    found = re.fullmatch(r"([A-Za-z_][\w.:]*)(?:\((.*)\))?", code)
    if not found or code.endswith(".py"):
        return []
    try:
        target = public_object(found[1])
    except (AttributeError, ImportError):
        return [found[1]]
    if target is None or found[2] is None:
        return []
    return set(re.findall(r"(?:^|, )\**([a-z_]+)(?=[=,]|$)", found[2])) - keywords_of(target)


def wrong_attributes(text):
    """A row of the table of public names lists what a result class has."""
    for name, meaning in re.findall(r"(?m)^\| `dovetail_engine\.(\w+)` \| (Has `.*?)\. ", text):
        attributes = {field.name for field in dataclasses.fields(getattr(dovetail_engine, name))}
        yield from set(re.findall(r"`(\w+)", meaning)) - attributes


def wrong_words(code):
    """Any other name of several words, such as a class, a setting or an error's code."""
    found = re.fullmatch(r"([\w.]+)(?:\(.*\)|(?:: | ?=).*)?", code)
    if not found or re.search(r"\.(py|jsonl?|ya?ml|md|png|bin|gz|gguf|safetensors)$", found[1]):
        return []
    names = {word for word in found[1].split(".") if re.search(r"\w_\w|[a-z][A-Z]", word)}
    metrics = {name.removeprefix("dovetail_") for name in metric_names()}
    return {name for name in names - words_in_code() - metrics if not name.startswith("DOVETAIL_")}


def wrong_links(text, folder):
    for link in re.findall(r"\]\((?!http)(\S+?)\)", text):
        name, _, anchor = link.partition("#")
        if name and not (folder / name).exists():
            yield link
        elif anchor:
            headings = re.findall(r"(?m)^#+ (.*)", (folder / name).read_text() if name else text)
            if anchor not in [
                re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings
            ]:
                yield link


def wrong_names(text, folder):
    fence = re.compile(r"(?ms)^ *```(\w*)\n(.*?)^ *```")
    prose = fence.sub("", text)
    spans = [" ".join(span.split()) for span in re.findall(r"`([^`]+)`", prose)]
    blocks = [block for kind, block in fence.findall(text) if kind in ("", "sh", "console")]
    lines = [line.partition(" # ")[0] for line in "".join(blocks).replace("\\\n", " ").splitlines()]
    wrong = {*wrong_links(prose, folder), *wrong_attributes(prose)}
    for code in [*spans, *lines]:
        wrong.update(
            wrong_commands(code), wrong_variables(code), wrong_routes(code), wrong_paths(code)
        )
    for code in spans:
        wrong.update(wrong_python_names(code), wrong_words(code))
    wrong |= set(first_column(prose, "setting")) - Settings.model_fields.keys()
    wrong |= set(first_column(prose, "field")) - request_fields()
    wrong |= {f"dovetail_{name}" for name in first_column(prose, "metric")} - metric_names()
    return wrong - NOT_IN_THE_CODE


@pytest.mark.parametrize("page", PAGES)
def test_every_name_in_a_page_exists(page):
    assert sorted(wrong_names((ROOT / page).read_text(), (ROOT / page).parent)) == []


@pytest.mark.parametrize(
    ("text", "wrong"),
    [
        ("`dovetail_engine.LLM` and `dovetail_engine.Llm`", "dovetail_engine.Llm"),
        ("`LLM.embed(prompts, dimensions=, instruction=)`", "instruction"),
        ("| `dovetail_engine.Logprob` | Has `rank` and `text`. |", "text"),
        ("```sh\ndovetail doctor --threads 1 \\\n  --port 1\n```", "--port"),
        ("`python -m benchmarks.tail --port 1`", "--port"),
        ("`--max-num-seqs` and `--most-seqs`", "--most-seqs"),
        ("`make lint` and `make tidy`", "tidy"),
        ("`DOVETAIL_PORT` and `DOVETAIL_PROT=1`", "DOVETAIL_PROT"),
        ("`POST /ping` and `POST /health`", "POST /health"),
        ("`cli/serve.py` and `core/serve.py`", "core/serve.py"),
        ("`max_loras: 1` and `most_loras: 1`", "most_loras"),
        ("[A](api.md#errors) and [B](api.md#faults)", "api.md#faults"),
        ("| setting | a |\n|---|---|\n| `port`, `seed` | |\n", "seed"),
        ("| field | a |\n|---|---|\n| `seed`, `port` | |\n", "port"),
        ("| metric | a |\n|---|---|\n| `replicas`, `stages` | |\n", "dovetail_stages"),
    ],
)
def test_a_wrong_name_of_each_kind_is_found(text, wrong):
    assert wrong_names(text, ROOT / "docs") == {wrong}


def test_every_setting_and_metric_is_documented():
    settings = first_column((ROOT / "docs/settings.md").read_text(), "setting")
    metrics = first_column((ROOT / "docs/metrics.md").read_text(), "metric")
    assert set(settings) == Settings.model_fields.keys()
    assert {f"dovetail_{name}" for name in metrics} == metric_names()


@pytest.mark.parametrize("page", ["README.md", "docs/parallelism.md"])
def test_the_docs_say_that_nccl_has_not_run(page):
    assert "NCCL has not run." in (ROOT / page).read_text()


@pytest.mark.parametrize("page", ["python.md", "kernels.md"])
def test_a_pages_example_runs(page, capsys):
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
    exec(example, {})
    assert capsys.readouterr().out.strip()
