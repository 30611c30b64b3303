"""The public names, flags, routes and metrics, read as a user could read them."""

import importlib
import inspect
import os
import re
import subprocess
import sys
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

PACKAGES = ("dovetail_engine", "dovetail_kernels", "dovetail_serve")
COMMANDS = ("serve", "bench", "study", "doctor")
PAGES = ("/", "/docs", "/openapi.json")
"""The routes that the OpenAPI description leaves out."""


def _arguments(function):
    found = {}
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        facts = {}
        if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD):
            facts["position"] = position
        if parameter.kind in (parameter.KEYWORD_ONLY, parameter.POSITIONAL_OR_KEYWORD):
            facts["keyword"] = True
        if parameter.default is not parameter.empty:
            facts["default"] = repr(parameter.default)
        stars = {parameter.VAR_POSITIONAL: "*", parameter.VAR_KEYWORD: "**"}
        found[stars.get(parameter.kind, parameter.name)] = facts
    return found


def python_names():
    """The arguments of each public function, class and method."""
    found = {}
    for package in map(importlib.import_module, PACKAGES):
        for name in package.__all__:
            value, path = getattr(package, name), f"{package.__name__}.{name}"
            is_class = inspect.isclass(value)
            # A class that only inherits from a built-in exception has no signature.
            built_in = is_class and not inspect.isfunction(value.__init__)
            found[path] = {} if built_in and issubclass(value, Exception) else _arguments(value)
            for method, function in inspect.getmembers(value, inspect.isfunction) * is_class:
                if not method.startswith("_"):
                    found[f"{path}.{method}"] = _arguments(function)
    return found


def dovetail(*arguments, **variables):
    """What the command prints, on lines that are never wrapped."""
    command = [Path(sys.executable).with_name("dovetail"), *map(str, arguments)]
    env = os.environ | {"COLUMNS": "500", "TERMINAL_WIDTH": "500"} | variables
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=240)
    return re.sub(r"\x1b\[[\d;]*m", "", done.stdout + done.stderr)


def flags(command):
    """Each flag of `--help`, with its default where that is a value and not a description."""
    found = {}
    for line in dovetail(command, "--help").splitlines():
        if spellings := re.match(r"[│|][\s*]*((?:--[\w-]+\s+)+)", line):
            default = re.search(r"(?:Default: ([\w.]+)\.|\[default: (\S+)\])(?=\s)", line)
            first, *others = spellings[1].split()
            found[first] = default and (default[1] or default[2])
            found |= dict.fromkeys(others)
    return found


def _fields(schema, components, prefix="", inside=()):
    if (reference := schema.get("$ref")) and reference not in inside:
        target = components[reference.rpartition("/")[2]]
        yield from _fields(target, components, prefix, (*inside, reference))
    parts = [part for key in ("anyOf", "oneOf", "allOf") for part in schema.get(key, ())]
    for part in filter(None, [*parts, schema.get("items")]):
        yield from _fields(part, components, prefix, inside)
    for name, field in schema.get("properties", {}).items():
        yield prefix + name
        if isinstance(field.get("default"), str | int | float):
            yield f"{prefix}{name}={field['default']}"
        yield from _fields(field, components, f"{prefix}{name}.", inside)


def routes(http):
    """Each route's request fields, with dots for nesting, and `name=value` for a default."""
    description = http.get("/openapi.json").json()
    found = {f"GET {page}": [] for page in PAGES if http.get(page).status_code == 200}
    for path, methods in description["paths"].items():
        for method, operation in methods.items():
            content = operation.get("requestBody", {}).get("content", {})
            body = content.get("application/json", {}).get("schema", {})
            fields = _fields(body, description["components"]["schemas"])
            found[f"{method.upper()} {path}"] = sorted(set(fields))
    return found


def metrics(http):
    """Each metric's type and labels, with the values that do not depend on the deployment."""
    http.post("/v1/completions", json={"prompt": "a", "max_tokens": 2}).raise_for_status()
    found = {}
    for family in text_string_to_metric_families(http.get("/metrics").text):
        labels = {
            name if name in ("model_name", "replica", "le") else f"{name}={value}"
            for sample in family.samples
            for name, value in sample.labels.items()
        }
        name = family.name + "_total" * (family.type == "counter")
        found[name] = {"type": family.type, "labels": sorted(labels)}
    return found
