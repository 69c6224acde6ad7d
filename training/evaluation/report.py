"""The evaluation as one HTML page with inline SVG charts, and where its files go.

The same evaluation always gives the same bytes. No name of a class or a file enters a chart: those
stay in the HTML, which escapes them.
"""

import io
import math
import os
import re
from base64 import b64encode
from collections.abc import Callable, Sequence
from functools import wraps
from pathlib import Path
from typing import Any, Concatenate, ParamSpec

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup
from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FixedLocator, Locator, MaxNLocator, NullLocator

from demur.bundle.folder import GRAPH, MANIFEST, REPORT
from demur.errors import DemurError
from demur.promises import standing
from demur.promises.risk_control import as_flag
from demur.promises.standing import MIN_FOR_VERDICT
from demur.promises.terms import scope
from demur.training.evaluation import summary
from demur.training.evaluation.metrics import BINS, Metric
from demur.training.evaluation.results import (
    JPEG_QUALITY,
    MODELS,
    OURS,
    Bin,
    CorruptionGroup,
    Deferral,
    Evaluation,
    Histogram,
    InspectionEvaluation,
    Model,
)
from demur.training.options import EvaluateOptions

Arguments = ParamSpec("Arguments")

_INK, _FAINT, _FAMILIAR, _FOREIGN = "#566170", "#e6e9ee", "#8a94a3", "#b4367a"
_LINES: dict[Model, dict[str, Any]] = {
    "backbone": {"color": "#8a94a3", "linestyle": ":"},
    "scaled": {"color": "#d9822b", "linestyle": "--", "linewidth": 2.8},
    "demur": {"color": "#1f5fbf", "linestyle": "-"},
}
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "demur",  # Or ids are random, and so is the bundle's checksum.
    "text.parse_math": False,
    "font.size": 8.5,
    "axes.edgecolor": "#c3c9d2",
    "axes.labelcolor": _INK,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": _FAINT,
    "xtick.color": _INK,
    "ytick.color": _INK,
    "xtick.major.size": 0,
    "ytick.major.size": 0,
    "xtick.major.pad": 5,
    "lines.linewidth": 1.7,
}
_MARGINS = (0.62, 0.42, 0.22, 0.1)  # Left, bottom, right and top, in inches.


def render(evaluation: Evaluation | InspectionEvaluation) -> str:
    templates = Environment(
        loader=PackageLoader("demur.training.evaluation"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters.update(
        percent=standing.percent,
        counted=standing.counted,
        figure=summary.figure,
        interval=summary.interval,
        change=summary.change,
        detector_name=summary.detector_name,
        number="{:,}".format,
        base64=lambda content: b64encode(content).decode(),
    )
    templates.globals.update(
        charts={
            chart.__name__: chart for chart in (reliability, risk_coverage, histogram, by_severity)
        },
        findings=summary,
        as_flag=as_flag,
        stated=standing.stated,
        promise_title=standing.title,
        MODELS=summary.MODEL_NAMES,
        METRICS=summary.METRICS,
        good=None,
        OURS=OURS,
        SCOPE=scope(evaluation.method, isinstance(evaluation, InspectionEvaluation)),
        BINS=BINS,
        MIN_FOR_VERDICT=MIN_FOR_VERDICT,
        JPEG_QUALITY=JPEG_QUALITY,
    )
    return templates.get_template("page.html").render(evaluation=evaluation, **dict(evaluation))


def destinations(options: EvaluateOptions) -> tuple[Path, Path]:
    """Of the JSON and of the page, checked before any long work. Never inside a bundle."""
    name = f"{options.model.resolve().name}-{Path(options.data).resolve().stem}"
    json_file = options.json_file or Path("reports", re.sub(r"[^\w.-]+", "-", name), "report.json")
    _check(json_file, "--json")
    html_file = options.html or json_file.with_name(REPORT)
    _check(html_file, "--html")
    if json_file.resolve() == html_file.resolve():
        raise DemurError(f"The JSON and the page would both be {json_file}. Choose another --json.")
    return json_file, html_file


def _check(path: Path, flag: str) -> None:
    target = path.resolve()
    for folder in target.parents:
        if (folder / MANIFEST).exists() and (folder / GRAPH).exists():
            raise DemurError(
                f"{path} would lie in the bundle {folder}, and a bundle is never changed. "
                f"Choose another {flag}."
            )
    if target.is_dir():
        raise DemurError(f"{path} is a folder, and {flag} names a file.")
    nearest = next(each for each in (target, *target.parents) if each.exists())
    if not (os.access(nearest, os.W_OK) and (nearest == target or nearest.is_dir())):
        raise DemurError(f"Cannot write {path}: you may not write to {nearest}. See {flag}.")


def _chart(
    width: float, height: float
) -> Callable[[Callable[Concatenate[Axes, Arguments], None]], Callable[Arguments, Markup]]:
    """Turns a function that draws on axes into one that returns SVG. Sizes are in inches."""
    left, bottom, right, top = np.divide(_MARGINS, (width, height, width, height))

    def decorate(draw: Callable[Concatenate[Axes, Arguments], None]) -> Callable[Arguments, Markup]:
        @wraps(draw)
        def chart(*arguments: Arguments.args, **named: Arguments.kwargs) -> Markup:
            with style.context(["default", _STYLE]):
                figure = Figure((width, height))
                axes = figure.add_axes((left, bottom, 1 - left - right, 1 - bottom - top))
                draw(axes, *arguments, **named)
                return _inline(figure)

        return chart

    return decorate


@_chart(3.1, 2.7)
def reliability(axes: Axes, bins: Sequence[Bin], model: Model) -> None:
    colour, confidence = _LINES[model]["color"], [each.confidence for each in bins]
    shares = [each.accuracy for each in bins]
    counts = np.array([share.of for share in shares])
    axes.plot([0, 1], [0, 1], color=_INK, linewidth=0.7)
    axes.vlines(confidence, [s.low for s in shares], [s.high for s in shares], colour, alpha=0.35)
    sizes = 8 + 60 * np.sqrt(counts / counts.sum())
    axes.scatter(confidence, [s.value for s in shares], sizes, colour, zorder=3, clip_on=False)
    axes.set(xlim=(0, 1), ylim=(0, 1), xlabel="Confidence", ylabel="Accuracy")
    axes.xaxis.set_major_formatter(_percent)
    _grid(axes, in_percent=True)


@_chart(4.7, 3)
def risk_coverage(axes: Axes, deferral: Deferral, limit: float) -> None:
    for model in MODELS:
        axes.plot(deferral.coverages, deferral.risks[model], **_LINES[model])
    axes.axhline(limit, color=_INK, linewidth=0.7)
    start = _where_errors_begin(deferral)
    axes.annotate("limit", (start, limit), (4, 3), textcoords="offset points", color=_INK)
    if error := deferral.error["demur"]:
        point, colour = (1 - deferral.deferred.value, error.value), _LINES["demur"]["color"]
        axes.axvline(point[0], color=colour, linewidth=0.7)
        axes.scatter(*point, 45, "white", edgecolors=colour, linewidths=2, zorder=3, clip_on=False)
        on_right = point[0] > (start + 1) / 2
        axes.annotate(
            "defer threshold",
            (point[0], 1),
            (-6 if on_right else 6, -9),
            xycoords=("data", "axes fraction"),
            textcoords="offset points",
            horizontalalignment="right" if on_right else "left",
            color=colour,
        )
    axes.set(xlabel="Images answered, most confident first", ylabel="Wrong among them")
    axes.set_xlim(start, 1)
    axes.set_ylim(0, 1.15 * max(limit, *map(max, deferral.risks.values())))
    axes.xaxis.set_major_formatter(_percent)
    _grid(axes, in_percent=True, lines=7)


@_chart(3.1, 1.6)
def histogram(axes: Axes, counts: Histogram, threshold: float | None = None) -> None:
    for shares, colour in ((counts.familiar, _FAMILIAR), (counts.foreign, _FOREIGN)):
        axes.stairs(shares, counts.edges, fill=True, color=colour, alpha=0.55, linewidth=0)
    if threshold is not None:
        axes.axvline(threshold, color=_LINES["demur"]["color"], linewidth=1.2)
    axes.set_xscale(counts.scale)
    axes.xaxis.set_major_locator(_ticks(counts))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.xaxis.set_major_formatter(_number)
    _grid(axes, in_percent=True, lines=3)


@_chart(3.1, 2.3)
def by_severity(axes: Axes, group: CorruptionGroup, metric: Metric) -> None:
    severities = list(group.by_severity)
    for model in MODELS:
        values = [level.figures[model][metric] for level in group.by_severity.values()]
        axes.plot(severities, values, marker="o", markersize=3.5, **_LINES[model])
    axes.set(xticks=severities, xlabel="Severity")
    if metric != "accuracy":
        axes.set_ylim(bottom=0)
    _grid(axes, in_percent=metric == "accuracy")


def _where_errors_begin(deferral: Deferral) -> float:
    """A good model's curve is flat at zero for most of its length, which is not worth showing."""
    erring = np.max(list(deferral.risks.values()), axis=0) > 0
    first = min(deferral.coverages[erring.argmax()], 1 - deferral.deferred.value)
    return max(0, math.floor(10 * first - 0.2) / 10)


def _ticks(counts: Histogram) -> Locator:
    """At most four powers of ten, where the scores span enough of them."""
    low, high = counts.edges[0], counts.edges[-1]
    first = max(low, 1) if counts.scale == "asinh" else low
    if counts.scale == "linear" or high < 10 * first or first <= 0:
        return MaxNLocator(4)
    powers = range(math.floor(math.log10(high)), math.ceil(math.log10(first)) - 1, -1)
    ticks = [10.0**power for power in powers[:: math.ceil(len(powers) / 4)]]
    return FixedLocator(ticks + [0] * (counts.scale == "asinh"))


def _grid(axes: Axes, in_percent: bool, lines: int = 5) -> None:
    axes.yaxis.set_major_locator(MaxNLocator(lines, steps=[1, 2, 5, 10]))
    axes.yaxis.set_major_formatter(_percent if in_percent else _number)
    axes.grid(axis="y")


def _percent(value: float, position: float) -> str:
    return f"{_number(100 * value, position)}%"


def _number(value: float, _: float) -> str:
    return f"{value:z.4g}".replace("e-0", "e-").replace("-", "−")


def _inline(figure: Figure) -> Markup:
    """Without the file's preamble, a global style sheet, or ids that other charts have too."""
    file = io.StringIO()
    no_metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
    figure.savefig(file, format="svg", metadata=no_metadata)
    svg = file.getvalue()
    svg = re.sub(r'<style.*?</style>|(?<=<g) id="[^"]*"| xmlns[:\w]*="[^"]*"', "", svg)
    svg = re.sub(r'font-family: [^;"]*;?', "", svg)
    return Markup(re.sub(r"\s+", " ", svg[svg.index("<svg") :]))
