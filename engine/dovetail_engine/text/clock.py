"""Fixes the date that a chat template prints."""

import datetime
import json

_DIRECTIVES = [f"%{flag}{code}" for flag in ("", "-") for code in "aAbBcCdDeFGHIjmMpSTuUVwWxXyYzZ"]


def fixed_clock(date: str) -> str:
    """Returns a line of Jinja that makes `strftime_now` format the start of that day.

    It is a macro, because transformers gives a template only plain data, and no functions.
    """
    day = datetime.date.fromisoformat(date)
    filters = "".join(
        f'|replace("{code}", {json.dumps(day.strftime(code))})' for code in _DIRECTIVES
    )
    return (
        "{% macro strftime_now(format) %}{% for part in format.split('%%') %}"
        "{{ '' if loop.first else '%' }}{{ part" + filters + " }}{% endfor %}{% endmacro %}\n"
    )
