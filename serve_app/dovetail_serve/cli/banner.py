"""What `dovetail serve` prints once it is up."""

import json
import shlex
from collections.abc import Sequence

from dovetail_engine.protocol.errors import ModelError
from dovetail_engine.protocol.pooling import Task
from dovetail_serve.cluster.messages import ModelState
from dovetail_serve.settings import Settings

_EXAMPLES: dict[Task, tuple[str, dict[str, object]]] = {
    "generate": (
        "chat/completions",
        {"messages": [{"role": "user", "content": "Hello!"}], "max_tokens": 64},
    ),
    "embed": ("embeddings", {"input": "Hello!"}),
    "score": ("rerank", {"query": "A greeting", "documents": ["Hello!", "Rain."]}),
}


def banner(settings: Settings, url: str, states: Sequence[ModelState]) -> str:
    """Give an example for each model that is served, and the cause for each that is not."""
    tasks = {state.name: state.task for state in states if state.task}
    failures = [
        f"{state.name} failed to load: {state.failure}" for state in states if state.failure
    ]
    if not tasks:
        raise ModelError(" ".join(failures))
    lines = [f"Dovetail is serving {', '.join(tasks)} at {url}"]
    key = ' -H "Authorization: Bearer $DOVETAIL_API_KEY"' if settings.api_key else ""
    for name, task in tasks.items():
        route, example = _EXAMPLES[task]
        body = json.dumps(({"model": name} if settings.models else {}) | example)
        lines.append(f"  curl {url}/v1/{route}{key} -d {shlex.quote(body)}")
    lines += [f"Not served: {failure}" for failure in failures]
    return "\n".join(lines)
