import shutil

import numpy as np
import prometheus_client
import pytest

from demur.service.monitoring.instruments import Counter, Instruments, Series, SharedCounters
from demur.service.monitoring.sharing import SharedFiles

EDGES = (0.1, 0.5, 2.0)


def samples(families):
    return {
        (sample.name, *sorted(sample.labels.items())): sample.value
        for family in families
        for sample in family.samples
        if not sample.name.endswith("_created")
    }


def test_workers_add_up_to_what_prometheus_client_counts_in_one_process(tmp_path):
    registry = prometheus_client.CollectorRegistry()
    counter = prometheus_client.Counter("demur_seen", "", ["who"], registry=registry)
    histogram = prometheus_client.Histogram(
        "demur_size", "", ["who"], buckets=EDGES, registry=registry
    )
    workers = [Instruments(SharedCounters(SharedFiles(tmp_path))) for _ in range(2)]
    ours = [
        (w.counters("seen", "", "who"), w.histograms("size", "", EDGES, "who")) for w in workers
    ]
    random = np.random.default_rng(0)
    for value in [*EDGES, 0, *random.exponential(size=200).tolist()]:
        who = ["a", 'b"\n\u2028é'][random.integers(2)]
        counters, histograms = ours[random.integers(2)]
        counters(who).inc(value)
        histograms(who).observe(value)
        counter.labels(who).inc(value)
        histogram.labels(who).observe(value)
    for worker in workers:
        assert samples(worker.collect()) == pytest.approx(samples(registry.collect()))


@pytest.mark.parametrize("folder", [".", "missing", None])
def test_no_series_is_lost_when_a_page_fills_and_none_fails_without_its_folder(tmp_path, folder):
    counters = SharedCounters(folder and SharedFiles(tmp_path / folder))
    for number in range(20):
        counters.add((str(number),), Series(1000)).cells[-1] = number
    expected = {(str(number),): number for number in range(20)}
    assert {key: values.sum() for key, values in counters.totals().items()} == expected


def test_a_half_written_index_line_costs_only_its_own_series(tmp_path):
    counters = SharedCounters(SharedFiles(tmp_path))
    counters.add(("before",), Counter()).inc(1)
    [page] = tmp_path.iterdir()
    with page.open("a") as index:
        index.write('\n[["cut sh')
    counters.add(("after",), Counter()).inc(2)
    (tmp_path / "cut-short.page").write_bytes(bytes(100))
    assert SharedCounters(SharedFiles(tmp_path)).totals() == {("before",): 1, ("after",): 2}


def test_no_count_falls_when_the_folder_goes_and_all_are_shared_again_when_it_is_back(tmp_path):
    shared = SharedFiles(tmp_path)
    writer, reader = SharedCounters(shared), SharedCounters(shared)
    old = writer.add(("old",), Counter())
    old.inc(5)
    assert reader.totals() == {("old",): 5}

    shutil.rmtree(tmp_path)
    old.inc()
    writer.add(("new",), Counter()).inc()
    assert reader.totals() == {("old",): 5}
    assert writer.totals() == {("old",): 6, ("new",): 1}

    tmp_path.mkdir()
    writer.publish()
    old.inc()
    assert reader.totals() == SharedCounters(shared).totals() == {("old",): 7, ("new",): 1}
