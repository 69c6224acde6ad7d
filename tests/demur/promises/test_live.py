from types import SimpleNamespace

import numpy as np
import pytest
from scipy.stats import beta

from demur.data.labels import Audit, Verdict
from demur.inference.answers import Answer
from demur.inference.predictor import Predictor
from demur.promises.live import LiveRate, LiveTest, live_tests, refutes, starting_wealth
from demur.promises.rates import DELTA, Rates
from demur.service.review.live import LiveGauges, live_error
from tests.harness.live_error import alarms


def live(failed, limit):
    failed, test = np.asarray(failed, bool), LiveTest("max_error", None, limit, DELTA / 2)
    return LiveRate.of(failed, np.zeros(len(failed), bool), np.arange(len(failed)) + 1, test)


def audited(predictor, cases):
    """Each case is the verdict, the answer, its confidence and its OOD score."""

    def capture(truth, said, confidence, ood_score):
        state = {"": "foreign", "?": "skipped"}.get(truth, "labelled")
        answer = {
            "probabilities": [{"index": int(said), "probability": confidence}],
            "uncertainty": dict.fromkeys(["total", "mean_entropy", "mean_kl"], 0),
            "ood_score": ood_score,
            "prediction_set": [said],
            "reasons": [],
        }
        return SimpleNamespace(verdict=Verdict(state, truth), answer=answer)

    n = len(cases)
    judged = [capture(*case) for case in cases]
    return live_error(predictor, Audit(judged, np.arange(n) + 1, np.ones(n, bool), n))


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
    cases = [
        ("1", "1", 1, 0),
        ("1", "2", 1, 0),
        ("1", "2", 0.2, 0),
        ("2", "2", 1, 99),
        ("3", "3", 1, 0),
        ("", "2", 1, 0),
        ("new", "2", 1, 99),
    ]
    found = audited(Predictor(bundle, rates, "cpu"), cases)
    each = [found.max_error, found.ood_rate, found.coverage]
    each += [found.max_miss["1"], found.max_escape["2"], found.class_coverage["1"]]
    assert [(r.wrong, r.labelled) for r in each] == [(2, 4), (1, 5), (2, 5), (1, 3), (2, 5), (2, 3)]
    assert 0.05 < found.coverage.limit < 0.065
    names = {sample.labels["promise"] for sample in next(LiveGauges(found).collect()).samples}
    assert names == {
        "max_error",
        "ood_rate",
        "coverage",
        "max_miss:1",
        "max_escape:2",
        "class_coverage",
    }


def test_skipped_images_raise_the_upper_bound_and_never_the_alarm(predictor):
    right = [("1", "1", 1, 0)] * 4
    clean, skipping = (
        audited(predictor, (right + each) * 100) for each in ([], [("?", "1", 1, 0)])
    )
    assert clean.max_error.upper < 0.03 < 0.2 < skipping.max_error.upper
    assert skipping.coverage.upper > 0.2
    assert (skipping.max_error.labelled, skipping.max_error.lower) == (400, 0)
    assert audited(predictor, [*right, ("?", "1", 0.2, 0)] * 100).max_error == clean.max_error


def test_all_the_coverage_tests_together_spend_no_more_than_their_share(bundle):
    certificate = Predictor(bundle, Rates(class_coverage=0.9), "cpu").certificate
    spent = 0
    for name, label, limit, delta in live_tests(certificate):
        spent += delta
        if name.endswith("coverage"):  # A bundle's own share of misses follows a beta law.
            size = certificate.calibration.images_of(certificate.terms.index(label)) + 1
            rate = certificate.promises.get(name, label).rate
            spent += beta.sf(limit, size * (1 - rate), size * rate)
    assert spent == pytest.approx(DELTA)


def test_a_capture_is_decided_again_as_it_was_served(bundle, digits):
    predictor = Predictor(bundle, Rates(max_miss={"8": 0.01}, coverage=0.9995), "cpu")
    images = np.roll(digits[0][:300], 3, axis=1)[..., None]
    answers = [Answer.of(each, predictor, 5, False) for each in predictor.predict(images)]
    cases = list(zip(answers, map(str, digits[1]), strict=False))
    judged = [
        SimpleNamespace(verdict=Verdict("labelled", y), answer=a.model_dump()) for a, y in cases
    ]
    found = live_error(predictor, Audit(judged, np.arange(300) + 1, np.ones(300, bool), 300))
    assert found.max_error.labelled == sum(not a.defer for a in answers)
    assert found.coverage.wrong == sum(y not in a.prediction_set for a, y in cases)
