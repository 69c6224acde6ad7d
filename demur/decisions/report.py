"""The shift report: one page that needs no other file and runs no script."""

import base64
import hashlib
import io
import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime, timedelta
from itertools import groupby, islice
from pathlib import Path
from xml.etree.ElementTree import Element, tostring

from demur.data.captures import find_capture
from demur.data.served import folder_of_model, served_bundles
from demur.decisions.record import Decision, Model
from demur.decisions.search import Query, RecordReader, Tally, Verdict
from demur.errors import InputError
from demur.images.decoding import DecodeRule, picture_of
from demur.images.files import printable, read_file
from demur.promises.live import Live, LiveRate
from demur.promises.rates import Promise
from demur.promises.standing import percent, stated, title

PICTURES = 12
_PICTURE_SIDE = 320
_CAPTURES_TRIED = 500  # From each file of the record. Most may have been deleted.
_CLASSES = 15
_BARS = 48
_STEPS = (1, 5, 15, 30, 60, 120, 360, 720, 1440)  # Minutes.

_VERDICTS: dict[Verdict, str] = {
    "passed": "Passed",
    "rejected": "Rejected",
    "deferred": "Sent to a person",
    "refused": "Refused",
}
_PICTURED: tuple[Verdict, ...] = ("rejected", "deferred")

_STYLE = Path(__file__).with_name("report.css").read_text()
_STYLE_HASH = base64.b64encode(hashlib.sha256(_STYLE.encode()).digest()).decode()
STYLE_SOURCE = f"'sha256-{_STYLE_HASH}'"
CONTENT_SECURITY_POLICY = (
    f"default-src 'none'; style-src {STYLE_SOURCE}; img-src data:; base-uri 'none'; "
    "form-action 'none'"
)


def render_report(
    record: RecordReader,
    query: Query,
    captures: Path | None = None,
) -> str:
    """The `captures` have the pictures and the live error. Times are in the local zone."""
    tallies = sorted(record.tallies(query), key=lambda tally: tally.first)
    body = [_tag("h1", "Shift report"), _tag("p", _scope(query, tallies))]
    if record.unreadable:
        missing = f"This report lacks {len(record.unreadable)} files that cannot be read."
        body.append(_tag("p", _tag("strong", missing)))
    if tallies:
        models = dict.fromkeys(tally.model for tally in tallies if tally.model)
        body += [
            *_totals(tallies, query),
            _section("Over time", _chart(tallies)),
            _section("By class", *_outcomes(tallies)),
            _section("Which model ran when", *_runs(tallies)),
            _section("Promises", *(_promises(each, _live(captures, each)) for each in models)),
            _section("Parts that did not pass", *_pictures(record, query, captures)),
        ]
    style = Element("style")
    style.text = _STYLE
    head = _tag(
        "head",
        _tag("meta", charset="utf-8"),
        _tag("meta", http_equiv="Content-Security-Policy", content=CONTENT_SECURITY_POLICY),
        _tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        _tag("title", "Shift report"),
        style,
    )
    page = _tag("html", head, _tag("body", *body), lang="en")
    return f"<!doctype html>\n{tostring(page, 'unicode', method='html')}\n"


def _scope(query: Query, tallies: Sequence[Tally]) -> str:
    filters = {"part": query.part, "model": query.model, "verdict": query.verdict}
    only = "".join(f" Only the {name} {value}." for name, value in filters.items() if value)
    if not tallies:
        return f"The record has no decision in this time.{only}"
    since, until = query.since or tallies[0].first, query.until or max(t.last for t in tallies)
    return f"From {_clock(since)} to {_clock(until)} ({until.astimezone():%Z}).{only}"


def _totals(tallies: Sequence[Tally], query: Query) -> Iterator[Element]:
    counts = _by_verdict(tallies)
    total = counts.total()
    figures = [("parts", "Parts", total, "one per image")] + [
        (verdict, name, counts[verdict], percent(counts[verdict] / total))
        for verdict, name in _VERDICTS.items()
    ]
    cards = (
        _tag("div", _tag("dt", name), _tag("dd", f"{n:,}", id=kind), _tag("dd", note), class_=kind)
        for kind, name, n, note in figures
    )
    yield _tag("dl", *cards)
    goods = {tally.model.good for tally in tallies if tally.model}
    if None in goods and query.good is None:
        yield _note("No class was named as good, so every answer that needed no person passed.")
    elif None in goods:
        yield _note(f"Of a classifier's answers, only the class {query.good} passes.")
        if all(tally.outcome != query.good for tally in tallies):
            yield _tag("p", _tag("strong", "No answer has that class. Check its spelling."))
    if goods - {None} and counts["rejected"]:
        yield _note("An inspection rejects a part whose defect it names, and defers that part too.")


def _by_verdict(tallies: Iterable[Tally]) -> Counter[Verdict]:
    counts: Counter[Verdict] = Counter()
    for tally in tallies:
        counts[tally.verdict] += tally.number
    return counts


def _chart(tallies: Sequence[Tally]) -> Element:
    """Stacked bars. What passed is on top, so that the rest can be compared along the axis."""
    first, last = _local(tallies[0].first), _local(tallies[-1].first)
    least = max((last - first) / timedelta(minutes=_BARS), tallies[0].minutes)
    minutes = next((n for n in _STEPS if n >= least), 1440 * int(least / 1440 + 1))
    step, midnight = timedelta(minutes=minutes), datetime(first.year, first.month, first.day)
    start = first - (first - midnight) % step
    bars: defaultdict[int, Counter[Verdict]] = defaultdict(Counter)
    for tally in tallies:
        bars[(_local(tally.first) - start) // step][tally.verdict] += tally.number
    places, tallest = max(max(bars) + 1, 12), max(bar.total() for bar in bars.values())
    width, marks = 640 / places, [_tag("path", d="M60 10H700M60 150H700")]
    for place, bar in bars.items():
        top = 150.0
        for verdict in filter(bar.get, reversed(_VERDICTS)):
            top -= (height := 140 * bar[verdict] / tallest)
            hint = f"{start + place * step:%Y-%m-%d %H:%M}, {_VERDICTS[verdict]}: {bar[verdict]:,}"
            box = {"x": 60 + place * width, "y": top, "width": 0.85 * width, "height": height}
            marks.append(_tag("rect", _tag("title", hint), class_=verdict, **box))
    clock = "%H:%M" if first.date() == last.date() else "%d %b %H:%M"
    for place in range(0, places, -(-places // 6)):
        marks.append(_tag("text", f"{start + place * step:{clock}}", x=60 + place * width, y=167))
    for number, y in ((tallest, 14), (0, 154)):
        marks.append(_tag("text", f"{number:,}", x=54, y=y, text_anchor="end"))
    unit, size = next(u for u in (("day", 1440), ("hour", 60), ("minute", 1)) if minutes >= u[1])
    caption = f"Parts in each {unit if minutes == size else f'{minutes // size} {unit}s'}"
    svg = _tag("svg", *marks, viewBox="0 0 720 175", role="img", aria_label=caption)
    return _tag("figure", svg, _tag("figcaption", f"{caption}, in the colours above."))


def _outcomes(tallies: Sequence[Tally]) -> Iterator[Element]:
    classes: defaultdict[str, Counter[Verdict]] = defaultdict(Counter)
    refusals: Counter[str] = Counter()
    has_several = len({tally.model.name for tally in tallies if tally.model}) > 1
    for tally in tallies:
        if tally.verdict == "refused":
            refusals[tally.outcome] += tally.number
        else:
            prefix = f"{tally.model.name}: " if has_several and tally.model else ""
            classes[prefix + tally.outcome][tally.verdict] += tally.number
    rows = sorted(classes.items(), key=lambda r: (-r[1]["rejected"], -r[1].total(), r[0]))
    if len(rest := rows[_CLASSES:]) > 1:
        rows[_CLASSES:] = [(f"{len(rest)} other classes", sum((r[1] for r in rest), Counter()))]
    shown = list(_VERDICTS)[:-1]
    if rows:
        yield _table(
            ["Class", *(_VERDICTS[verdict] for verdict in shown)],
            ([name, *(f"{counts[verdict]:,}" for verdict in shown)] for name, counts in rows),
        )
    if refusals:
        causes = ", ".join(f"{number:,} {code}" for code, number in refusals.most_common())
        yield _tag("p", f"Refused, with no answer: {causes}.")


def _runs(tallies: Sequence[Tally]) -> Iterator[Element]:
    """A model's run ends with a minute in which only others answered under its name."""
    runs: list[tuple[Model, list[Tally]]] = []
    running: dict[Model, list[Tally]] = {}
    for _, minute in groupby(tallies, lambda tally: tally.first.timestamp() // 60):
        answered = [(tally.model, tally) for tally in minute if tally.model]
        for model, tally in answered:
            if model not in running:
                runs.append((model, running.setdefault(model, [])))
            running[model].append(tally)
        active = {model for model, _ in answered}
        names = {model.name for model in active}
        running = {m: run for m, run in running.items() if m in active or m.name not in names}
    rows = [
        [
            _model_name(model),
            _clock(run[0].first),
            _clock(max(tally.last for tally in run)),
            f"{_by_verdict(run).total():,}",
        ]
        for model, run in runs
    ]
    yield _table(["Model", "From", "To", "Parts"], rows) if rows else _note("None was reached.")


def _live(captures: Path | None, model: Model) -> Live | None:
    """As the service last worked it out."""
    served = served_bundles(folder_of_model(captures, model.name, model.id)) if captures else []
    live = {each.model: each.live for each in served if each.live}.get(model.id)
    return Live.model_validate(live) if live else None


def _promises(model: Model, live: Live | None) -> Element:
    limits = json.loads(model.limits)
    rows: list[list[str | Element]] = []
    for each in limits["promises"]:
        name, label = each["name"], each["label"]
        promise = Promise(rate=each["rate"], threshold=0, certified=each["certified"])
        rows.append([title(name, label, model.good), stated(name, promise)])
        if live:
            rate = getattr(live, name, None)
            rows[-1].append(_live_error(rate.get(label) if isinstance(rate, dict) else rate))
    notes = list(limits["caveats"])
    if accepted := limits["accept_only"]:
        notes.append(f"Every class but {', '.join(accepted)} goes to a person.")
    if live:
        notes.append(
            f"The live error rests on the model's whole audit, and not on this time alone: "
            f"{live.audit.labelled:,} of {live.audit.captured:,} images are labelled."
        )
    if live and live.audit.stopped:
        notes.append("The audit has stopped, so the live error may be out of date.")
    table = _table(["Promise", "Limit", *["Live error"] * bool(live)], rows)
    return _tag("div", _tag("h3", _model_name(model)), table, *map(_note, notes))


def _live_error(rate: LiveRate | None) -> str | Element:
    if not (rate and rate.labelled):
        return "no labels yet"
    found = (
        f"{rate.wrong:,} of {rate.labelled:,} failed "
        f"({percent(rate.lower)} to {percent(rate.upper)})"
    )
    return _tag("strong", f"Broken: {found}") if rate.violated else found


def _pictures(record: RecordReader, query: Query, captures: Path | None) -> Iterator[Element]:
    if captures is None:
        yield _note("There are no pictures, since no capture folder was given.")
        return
    wanted = [verdict for verdict in _PICTURED if query.verdict in (None, verdict)]
    figures = (
        _tag(
            "figure",
            _tag("img", src=picture, alt=f"Part {decision.part or decision.capture_id}"),
            _tag(
                "figcaption",
                _tag("b", decision.part or "No part id"),
                _tag("span", f"{_VERDICTS[verdict]}: {decision.label}"),
                _tag("span", _clock(time)),
            ),
        )
        for each in wanted
        for time, verdict, decision in record.captured(
            replace(query, verdict=each), _CAPTURES_TRIED
        )
        if (picture := _picture(captures, decision))
    )
    if shown := list(islice(figures, PICTURES)):
        yield _note("The latest that were captured, with the rejected ones first.")
        yield _tag("div", *shown, class_="pictures")
    else:
        yield _note("The capture folder has no picture of one.")


def _picture(captures: Path, decision: Decision) -> str | None:
    """As a data URL, if the image is still there."""
    model = decision.model
    folder = folder_of_model(captures, model.name, model.id) if model else captures
    if image := find_capture(folder, str(decision.capture_id)):
        rule = DecodeRule(width=_PICTURE_SIDE, height=_PICTURE_SIDE, channels=3)
        with suppress(InputError):
            picture = picture_of(read_file(image), rule, _PICTURE_SIDE)
            picture.save(jpeg := io.BytesIO(), "JPEG", quality=80)
            return f"data:image/jpeg;base64,{base64.b64encode(jpeg.getvalue()).decode()}"
    return None


def _model_name(model: Model) -> str:
    return model.id if model.id.startswith(f"{model.name}@") else f"{model.name} ({model.id})"


def _local(time: datetime) -> datetime:
    return time.astimezone().replace(tzinfo=None)


def _clock(time: datetime) -> str:
    return f"{_local(time):%Y-%m-%d %H:%M}"


def _section(heading: str, *content: Element) -> Element:
    return _tag("section", _tag("h2", heading), *content)


def _note(text: str) -> Element:
    return _tag("p", text, class_="note")


def _table(columns: Sequence[str], rows: Iterable[Sequence[str | Element]]) -> Element:
    head = _tag("thead", _tag("tr", *(_tag("th", column) for column in columns)))
    lines = (_tag("tr", *(_tag("td", cell) for cell in row)) for row in rows)
    return _tag("table", head, _tag("tbody", *lines))


def _tag(tag: str, /, *content: str | Element, **attributes: str | float) -> Element:
    """Text stays text, since the page is built as a tree and never as a string."""
    element = Element(tag)
    for name, value in attributes.items():
        text = printable(value) if isinstance(value, str) else f"{value:.2f}"
        element.set(name.rstrip("_").replace("_", "-"), text)
    element.text = printable("".join(each for each in content if isinstance(each, str)))
    element.extend([each for each in content if not isinstance(each, str)])
    return element
