"""A short version of `benchmarks.loop`."""

import numpy as np
import pytest
from scipy.stats import binom

from demur.promises.change import last_change
from demur.promises.evidence import Origin, history
from demur.promises.renewal import choose_rows
from demur.promises.terms import Terms
from tests.harness import loop
from tests.harness.loop import CLASSES, SCENARIOS, Model, Traffic, draw, run


@pytest.fixture(autouse=True)
def _small_world(monkeypatch):
    monkeypatch.setattr(loop, "TRUE_IMAGES", 30_000)


def results(name, updates, **flags):
    runs = range(updates // len(SCENARIOS[name]))
    return [each for seed in runs for each in run(SCENARIOS[name], seed, **flags)]


@pytest.mark.parametrize("name", SCENARIOS)
def test_a_certified_promise_is_seldom_false_for_what_follows(name):
    found = results(name, 40, max_error="auto", ood_rate="auto")
    assert sum(each.written for each in found) >= 32
    assert sum(each.false_error for each in found) <= binom.isf(0.01, 40, 0.05)
    assert sum(each.false_flags for each in found) <= binom.isf(0.01, 40, 0.05)
    assert np.nanmean([each.coverage for each in found]) > 0.94


@pytest.mark.parametrize("name", list(SCENARIOS)[1:4])
def test_the_simulation_catches_a_certificate_on_every_image(name):
    assert sum(each.false_error for each in results(name, 10, certify_on="all")) >= 6


def test_by_default_every_update_keeps_the_first_limit():
    limits = [
        r.limit for r in results("Ten updates, another camera at the fourth", 10) if r.written
    ]
    assert len(limits) > 3
    assert len(set(limits)) == 1


def audit(traffic, seed=0):
    return Model(0, 3).score(draw(traffic, 1, np.random.default_rng(seed)))


def test_a_sudden_change_is_dated_no_earlier_than_it_was():
    traffic = [Traffic()] * 1000 + [Traffic(camera=1)] * 200
    found = np.array([last_change(audit(traffic, seed)) for seed in range(20)])
    assert found.min() >= 999
    assert np.median(found) <= 1005


def test_classes_that_come_in_batches_are_no_change():
    def in_batches(rows):
        rows.ood_score[rows.label == 2] *= 3
        rows.time[:] = np.argsort(np.argsort(rows.label, kind="stable")) + 1
        return rows

    assert sum(last_change(in_batches(audit([Traffic()] * 900, s))) > 0 for s in range(20)) <= 4


def test_a_changed_folder_that_lacks_a_class_certifies_nothing():
    changed = audit([Traffic(camera=1)] * 300)
    earlier, folder = audit([Traffic()] * 600), changed[changed.label == 0]
    for rows, time in ((earlier, 0), (folder, 1)):
        vars(rows).update(vars(history(rows.label, Origin.HELD_OUT, time)))
    _, terms = choose_rows(earlier + folder, earlier + folder, Terms(classes=CLASSES[:3]))
    assert [caveat.kind for caveat in terms.caveats] == ["stale"]
    assert terms.obstacle
