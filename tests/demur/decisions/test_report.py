import time
from contextlib import closing
from datetime import UTC, datetime, timedelta

import pytest

from demur.data.served import ServedBundle
from demur.decisions.record import Decision, Model, RecordWriter
from demur.decisions.report import render_report
from demur.decisions.search import Query, RecordReader
from demur.promises.live import AuditState, Live, LiveRate
from tests.harness.browser import PHONE, browsing, needs_chromium, watched_page

START = datetime(2027, 2, 1, 6, tzinfo=UTC)
MARKUP = '<img src=x onerror="alert(1)">'
KEPT, DELETED = (f"20270201T060000Z-{digit * 12}" for digit in "01")


@pytest.fixture
def _two_hours_east():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", "EET-2")
        time.tzset()
        yield
    time.tzset()


@pytest.mark.slow
@needs_chromium
@pytest.mark.usefixtures("_two_hours_east")
def test_the_page_shows_the_records_figures_and_users_text_as_text(tmp_path, model, seven):
    trial = model._replace(id="line-1@trial")
    with closing(RecordWriter(tmp_path)) as writer:
        for hour, each in enumerate([model, trial, model, model]):
            decisions = [
                *[Decision(each, label="ok", defer=False)] * 6,
                Decision(
                    each, MARKUP, label=MARKUP, defer=False, capture_id=[DELETED, KEPT][hour == 1]
                ),
                *[Decision(each, label="ok", defer=True, capture_id="../../x")] * 2,
                Decision(error="overloaded"),
            ]
            writer.write(decisions, START + timedelta(hours=hour))
    (tmp_path / "audit").mkdir()
    (tmp_path / "audit" / f"{KEPT}.audit.png").write_bytes(seven)
    broken = LiveRate(
        labelled=50, wrong=9, lower=0.05, upper=0.4, limit=0.01, violated=True, since=None
    )
    audit = AuditState(captured=80, labelled=50, skipped=0, cause="quota")
    query = Query(until=START + timedelta(hours=3), good="ok")
    live = Live(audit=audit, ood_rate=broken).model_dump(mode="json")
    ServedBundle(key="", model=trial.id, bundle="", classes=[], time=START, live=live).save(
        tmp_path
    )
    html = render_report(RecordReader(tmp_path), query, tmp_path)
    assert "The audit has stopped" in html
    (tmp_path / "report.html").write_text(html)

    with browsing(None) as context, watched_page(context) as page:
        page.set_viewport_size(PHONE)
        page.goto((tmp_path / "report.html").as_uri())

        def rows(heading):
            found = page.locator(f"section:has(h2:text-is('{heading}')) tbody tr").all_inner_texts()
            return [row.split("\t") for row in found]

        assert page.locator("dd[id]").all_inner_texts() == ["30", "18", "3", "6", "3"]
        assert rows("By class") == [[MARKUP, "0", "3", "0"], ["ok", "18", "0", "6"]]
        assert [(row[1], row[3]) for row in rows("Which model ran when")] == [
            (f"2027-02-01 {hour}:00", "9") for hour in ("08", "09", "10")
        ]
        bars = page.locator("rect.deferred title").all_text_contents()
        assert bars == [f"2027-02-01 {hour}:00, Sent to a person: 2" for hour in ("08", "09", "10")]
        failed = "Broken: 9 of 50 failed (5.00% to 40.00%)"
        assert ["Flagged as foreign", "≤ 1.00%", failed] in rows("Promises")
        assert page.locator("img").evaluate_all("all => all.map(img => img.naturalWidth)") == [28]
        assert page.locator("figcaption b").inner_text() == MARKUP
        assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]


def test_an_empty_time_and_a_time_of_refusals_have_a_report(tmp_path):
    assert "no decision in this time" in render_report(RecordReader(tmp_path), Query())
    with closing(RecordWriter(tmp_path)) as writer:
        for days in (0, 400):
            writer.write([Decision(error="overloaded")], START + timedelta(days))
    html = render_report(RecordReader(tmp_path), Query())
    assert "2 overloaded" in html
    assert "Parts in each 9 days" in html


def test_a_short_run_in_a_long_record_has_no_bar_finer_than_its_tallies(tmp_path):
    bolts, nuts = (
        Model(name, name, None, '{"promises": [], "caveats": [], "accept_only": []}')
        for name in ("bolts", "nuts")
    )
    with closing(RecordWriter(tmp_path)) as writer:
        for minute in range(45):
            writer.write(
                [Decision(bolts, label="ok", defer=False)], START + timedelta(minutes=minute)
            )
        for days in (1, 2):
            writer.write([Decision(nuts, label="ok", defer=False)], START + timedelta(days))
    html = render_report(RecordReader(tmp_path), Query(model="bolts", good="OK"))
    assert "Parts in each 15 minutes" in html
    assert "Check its spelling" in html
    assert "nuts: ok" in render_report(RecordReader(tmp_path), Query())
