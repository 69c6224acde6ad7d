from types import SimpleNamespace

import numpy as np
import pytest

from demur.data.labels import AuditImage, Verdict
from demur.inference.predictor import Predictor
from demur.promises.rates import DELTA, Rates
from demur.service.review.live import Live, LiveRate, refutes, starting_wealth
from tests.harness.live_error import alarms


def live(failed, limit):
    return LiveRate.of(np.asarray(failed, bool), np.arange(len(failed)) + 1, limit, DELTA / 2)


def test_the_recursion_is_the_served_test():
    failed = np.random.default_rng(0).random((1, 150)) < 0.15
    expected = alarms(failed, 0.05)[0].tolist()
    assert set(expected) == {False, True}
    assert [live(failed[0, :n], 0.05).violated for n in range(1, 151)] == expected


@pytest.mark.parametrize("rate", [0.005, 0.02, 0.09, 0.3])
def test_of_1000_streams_at_the_very_limit_few_ever_alarm(rate):
    failed = np.random.default_rng(0).random((1000, 2000)) < rate
    assert alarms(failed, rate).any(axis=1).mean() <= 0.035  # δ / 2, and sampling error.


def test_a_long_good_record_hides_no_new_fault():
    random = np.random.default_rng(0)
    failed = np.hstack([np.zeros((200, 5000), bool), random.random((200, 200)) < 0.3])
    assert np.median(alarms(failed, 0.02).argmax(axis=1)) - 5000 <= 30
    now = live(failed[0], 0.02)
    assert now.wrong / now.labelled < 0.02 < now.lower < 0.3 < now.upper
    assert not live([*failed[0], *[False] * 3000], 0.02).violated


def test_the_interval_holds_the_rate_and_narrows():
    failed = np.random.default_rng(0).random((40, 1000)) < 0.1
    early, late = ([live(each[:n], 0.1) for each in failed] for n in (50, 1000))
    assert sum(not each.lower < 0.1 < each.upper for each in early + late) <= 2
    assert max(each.upper - each.lower for each in late) < 0.1
    assert (live([], 0.1).lower, live([], 0.1).upper) == (0, 1)


def test_labels_count_by_when_their_images_came_however_few_are_labelled():
    assert starting_wealth(np.array([3, 500, 10**9])).sum() == pytest.approx(1, abs=1e-5)
    sparse = starting_wealth(np.arange(1, 101) * 50)
    assert refutes(np.arange(100) >= 95, sparse, 0.02, DELTA / 2)


def test_each_promise_counts_its_own_images(bundle):
    rates = Rates(max_miss={"1": 0.05}, max_escape={"2": 0.05}, class_coverage=0.9)
    cases = [  # The truth, the answer, and the reason for deferring.
        ("1", "1", None),
        ("1", "2", None),
        ("1", "2", "low_confidence"),
        ("2", "2", "ood"),
        ("3", "3", None),
        ("", "2", None),
        ("new", "2", "ood"),
    ]
    images = [
        AuditImage(
            SimpleNamespace(
                verdict=Verdict("labelled" if truth else "foreign", truth),
                answer={
                    "label": said,
                    "defer": bool(why),
                    "ood": why == "ood",
                    "prediction_set": [said],
                },
            ),
            position,
            in_proportion=True,
        )
        for position, (truth, said, why) in enumerate(cases, start=1)
    ]
    found = Live.of(Predictor(bundle, rates, "cpu"), images, 7)
    each = [found.max_error, found.ood_rate, found.coverage]
    each += [found.max_miss["1"], found.max_escape["2"], found.class_coverage["1"]]
    assert [(r.wrong, r.labelled) for r in each] == [(2, 4), (1, 5), (2, 5), (1, 3), (1, 4), (2, 3)]
    assert 0.05 < found.coverage.limit < 0.06
    names = {sample.labels["promise"] for sample in next(found.collect()).samples}
    assert names == {
        "max_error",
        "ood_rate",
        "coverage",
        "max_miss:1",
        "max_escape:2",
        "class_coverage",
    }
