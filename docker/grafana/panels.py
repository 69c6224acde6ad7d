"""The few kinds of Grafana panel that the dashboard uses, and their layout."""

from collections.abc import Mapping, Sequence
from string import ascii_uppercase
from typing import Any

Json = dict[str, Any]
Queries = Mapping[str, str]  # Legend → PromQL.

DATA_SOURCE = {"type": "prometheus", "uid": "demur-prometheus"}
_GRID_WIDTH = 24
_HEIGHTS = {"stat": 4, "timeseries": 8}


def graph(title: str, meaning: str, unit: str, queries: Queries, *, stacked: bool = False) -> Json:
    """Series whose names say that they are no measurement are drawn dashed."""
    custom = {"fillOpacity": 60, "stacking": {"mode": "normal"}} if stacked else {"lineWidth": 2}
    dashed = {"id": "custom.lineStyle", "value": {"fill": "dash", "dash": [10, 10]}}
    return {
        **_panel("timeseries", title, meaning, _targets(queries, instant=False)),
        "options": {"tooltip": {"mode": "multi", "sort": "desc"}},
        "fieldConfig": {
            "defaults": {"unit": unit, "min": 0, "custom": custom},
            "overrides": [
                _override("/^limit/", _colour("red"), dashed),
                _override("/^(promised|expected)/", _colour("blue"), dashed),
                _override("/^unreliable/", _colour("gray"), dashed),
            ],
        },
    }


def stat(title: str, meaning: str, unit: str, queries: Queries, *, show: str = "auto") -> Json:
    """`show` is "name" for a series whose labels are the point."""
    return {
        **_panel("stat", title, meaning, _targets(queries, instant=True)),
        "options": {
            "textMode": show,
            "colorMode": "none",
            "graphMode": "none",
            "reduceOptions": {"calcs": ["lastNotNull"]},
        },
        "fieldConfig": {"defaults": {"unit": unit}, "overrides": []},
    }


def alarm(title: str, meaning: str, queries: Queries) -> Json:
    """A stat that turns red above zero."""
    panel = stat(title, meaning, "none", queries, show="name")
    panel["options"]["colorMode"] = "background"
    steps = [{"color": "green", "value": None}, {"color": "red", "value": 1}]
    panel["fieldConfig"]["defaults"]["thresholds"] = {"mode": "absolute", "steps": steps}
    return panel


def lay_out(sections: Mapping[str, Sequence[Sequence[Json]]]) -> list[Json]:
    """Each section is a heading and its lines; the panels of a line share its width."""
    placed: list[Json] = []
    top = 0
    for heading, lines in sections.items():
        position = {"x": 0, "y": top, "w": _GRID_WIDTH, "h": 1}
        placed.append({"type": "row", "title": heading, "collapsed": False, "gridPos": position})
        top += 1
        for line in lines:
            width, height = _GRID_WIDTH // len(line), _HEIGHTS[line[0]["type"]]
            for column, panel in enumerate(line):
                position = {"x": column * width, "y": top, "w": width, "h": height}
                placed.append({**panel, "gridPos": position})
            top += height
    return [{"id": number, **panel} for number, panel in enumerate(placed, 1)]


def _panel(kind: str, title: str, meaning: str, targets: list[Json]) -> Json:
    return {
        "type": kind,
        "title": title,
        "description": meaning,
        "datasource": DATA_SOURCE,
        "targets": targets,
    }


def _targets(queries: Queries, *, instant: bool) -> list[Json]:
    return [
        {
            "refId": ref,
            "expr": expr,
            "legendFormat": legend,
            "instant": instant,
            "range": not instant,
        }
        for ref, (legend, expr) in zip(ascii_uppercase, queries.items(), strict=False)
    ]


def _override(names: str, *properties: Json) -> Json:
    return {"matcher": {"id": "byRegexp", "options": names}, "properties": list(properties)}


def _colour(name: str) -> Json:
    return {"id": "color", "value": {"mode": "fixed", "fixedColor": name}}
