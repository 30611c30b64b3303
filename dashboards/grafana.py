"""Panels as Grafana's JSON."""

from dataclasses import dataclass
from typing import Any

_SOURCE = {"type": "prometheus", "uid": "$datasource"}
_COLUMNS = 3
_WIDTH = 8
_HEIGHT = 8


@dataclass(frozen=True)
class Panel:
    title: str
    unit: str  # Grafana's id for it.
    description: str
    queries: dict[str, str]  # By legend.
    right_axis: str | None = None  # The legend of a series that has its own scale.


def _panel(index: int, panel: Panel) -> dict[str, Any]:
    row, column = divmod(index, _COLUMNS)
    overrides = []
    if panel.right_axis:
        overrides.append(
            {
                "matcher": {"id": "byName", "options": panel.right_axis},
                "properties": [{"id": "custom.axisPlacement", "value": "right"}],
            }
        )
    return {
        "id": index + 1,
        "type": "timeseries",
        "title": panel.title,
        "description": panel.description,
        "datasource": _SOURCE,
        "gridPos": {"x": column * _WIDTH, "y": row * _HEIGHT, "w": _WIDTH, "h": _HEIGHT},
        "fieldConfig": {"defaults": {"unit": panel.unit, "min": 0}, "overrides": overrides},
        "targets": [
            {"refId": chr(ord("A") + number), "legendFormat": legend, "expr": query}
            for number, (legend, query) in enumerate(panel.queries.items())
        ],
    }


def _variable(name: str, query: str, **options: Any) -> dict[str, Any]:
    return {
        "name": name,
        "label": name.capitalize(),
        "type": "query",
        "datasource": _SOURCE,
        "query": query,
        "refresh": 2,  # Whenever the time range changes.
        "sort": 1,
        **options,
    }


def dashboard(name: str, panels: list[Panel]) -> dict[str, Any]:
    variables = [
        {"name": "datasource", "label": "Data source", "type": "datasource", "query": "prometheus"},
        _variable("model", "label_values(dovetail_replicas, model_name)"),
        _variable(
            "replica",
            'label_values(dovetail_num_requests_running{model_name="$model"}, replica)',
            multi=True,
            includeAll=True,
            allValue=".*",
            current={"text": "All", "value": "$__all"},
        ),
    ]
    return {
        "uid": f"dovetail-{name}",
        "title": f"Dovetail: {name}",
        "tags": ["dovetail"],
        "schemaVersion": 39,
        "time": {"from": "now-1h", "to": "now"},
        "refresh": "30s",
        "graphTooltip": 1,  # One crosshair for all panels.
        "templating": {"list": variables},
        "panels": [_panel(index, panel) for index, panel in enumerate(panels)],
    }
