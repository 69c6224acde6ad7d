import asyncio
import pickle
import subprocess
import sys
import warnings
from types import SimpleNamespace

import pytest
from fastapi import HTTPException

from demur.errors import SettingError
from demur.service.monitoring.metrics import Metrics
from tests.conftest import ROOT
from tests.harness.scraping import Scrape

with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # Ray's, of pydantic.
    pytest.importorskip("ray.serve")
    from demur.service.server.ray import MetricsAggregator, MetricsReporter


def on_loopback_alone(*command):
    """Runs it in a new network namespace: Ray has no setting that keeps replicas on loopback."""
    script = 'unshare --map-root-user --net sh -c \'ip link set lo up && exec "$@"\' sh "$@"'
    return subprocess.run(
        ["sh", "-c", script, "sh", *command], cwd=ROOT, capture_output=True, text=True
    )


@pytest.mark.slow
def test_two_replicas_on_a_local_ray():
    if (trial := on_loopback_alone("true")).returncode:
        pytest.skip(f"no network namespace can be made: {trial.stderr.strip()}")
    result = on_loopback_alone(
        sys.executable, "-m", "pytest", "-x", "tests/service/server/two_replicas.py"
    )
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # Ray's own use of pydantic.
@pytest.mark.parametrize("settings", [{"workers": 2}, {"modle": "mnist"}, {"ood_rate": "2"}])
def test_a_wrong_setting_is_refused_before_anything_is_deployed(settings):
    from demur.ray import app

    with pytest.raises(SettingError, match=next(iter(settings))):
        app(settings)


class Link:
    """Stands for Ray between the replicas and their aggregator, which may be lost or replaced."""

    def __init__(self, predictor):
        self.aggregator = MetricsAggregator(max_sources=2)
        self._predictor = predictor

    def replica(self):
        metrics = Metrics(max_sources=2)
        metrics.answers().serving(self._predictor)
        return metrics, MetricsReporter(metrics, self._add, lambda: self.aggregator.total())

    async def _add(self, increment):
        await self.aggregator.add(pickle.loads(pickle.dumps(increment)))


async def scrape(metrics):
    page = SimpleNamespace(text=(await asyncio.to_thread(metrics.render)).decode())
    return Scrape(SimpleNamespace(get=lambda _: page))


@pytest.fixture(autouse=True)
def _no_timeout(monkeypatch):
    monkeypatch.setattr("demur.service.server.ray.TIMEOUT", 300)


@pytest.fixture(scope="module")
def answers(predictor):
    return predictor.predict(predictor.probes.pixels[:1]) * 12


def test_two_replicas_read_as_one_worker_that_gave_all_the_answers(predictor, answers):
    async def run():
        link, alone = Link(predictor), Metrics(max_sources=2)
        alone.answers().serving(predictor)
        (first, leaving), (second, _) = link.replica(), link.replica()
        for number, answer in enumerate(answers):
            for metrics in (alone, second if number % 3 else first):
                metrics.answers().answered(answer, f"camera {number % 4}")
            await scrape(second if number % 3 else first)
        for metrics in (alone, first):
            metrics.traffic.shed("wait")
        await leaving.close()
        return await scrape(second), await scrape(alone)

    pooled, alone = asyncio.run(run())
    assert {s.labels["source"] for s in pooled.samples if "source" in s.labels} == {
        "camera 0",
        "camera 1",
        "(other)",
    }
    assert pooled("demur_source_predictions_total") == len(answers)
    drawn_or_by_replica = ("demur_percentile", "demur_drift", "demur_calibration_var", "demur_sou")
    for sample in alone.samples:
        if not sample.name.startswith(drawn_or_by_replica):
            assert pooled(sample.name, **sample.labels) == pytest.approx(sample.value), sample


def test_a_lost_aggregator_fails_the_scrape_and_its_successor_starts_from_zero(predictor, answers):
    async def run():
        link = Link(predictor)
        metrics, _ = link.replica()
        for answer in answers[:5]:
            metrics.answers().answered(answer)
        assert (await scrape(metrics))("demur_predictions_total") == 5
        link.aggregator = None
        metrics.answers().answered(answers[5])
        with pytest.raises(HTTPException, match="503"):
            await scrape(metrics)
        link.aggregator = MetricsAggregator(max_sources=2)
        after = await scrape(metrics)
        assert (after("demur_predictions_total"), after("demur_shed_total")) == (1, 0)

    asyncio.run(run())
