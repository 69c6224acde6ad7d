import numpy as np
import prometheus_client
import pytest

from demur.service.monitoring.instruments import Instruments, SharedCounters, SharedFiles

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
    cells = SharedCounters(folder and SharedFiles(tmp_path / folder))
    for number in range(20):
        cells.allocate((str(number),), 1000)[-1] = number
    expected = {} if folder == "missing" else {(str(number),): number for number in range(20)}
    assert {key: values.sum() for key, values in cells.totals().items()} == expected


def test_a_half_written_index_line_costs_only_its_own_series(tmp_path):
    cells = SharedCounters(SharedFiles(tmp_path))
    cells.allocate(("before",), 1)[0] = 1
    [index] = tmp_path.glob("*.index")
    index.write_text(index.read_text() + '\n[["cut sh')
    cells.allocate(("after",), 1)[0] = 2
    assert SharedCounters(SharedFiles(tmp_path)).totals() == {("before",): 1, ("after",): 2}
