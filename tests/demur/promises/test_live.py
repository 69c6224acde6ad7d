import numpy as np
import pytest
from scipy.stats import beta

from demur.data.verdicts import Journal, JournalEntry
from demur.inference.answers import Answer
from demur.inference.predictor import Predictor
from demur.promises.live import (
    Bets,
    LiveRate,
    LiveTest,
    labels_to_certify,
    live_tests,
    starting_wealth,
)
from demur.promises.rates import DELTA, Rates
from demur.service.review.live import AuditLabels, LiveGauges
from tests.harness.live_error import alarms


def live(failed, limit):
    failed, test = np.asarray(failed, bool), LiveTest("max_error", None, limit, DELTA / 2)
    places = np.arange(len(failed)) + 1
    return LiveRate.of(failed, np.zeros(len(failed), bool), places, places, test)


def entry(predictor, number, truth, answer, time=1):
    return JournalEntry(
        id=f"20270101T{number // 3600:02}{number // 60 % 60:02}{number % 60:02}Z-{number:012}",
        state={"": "foreign", "?": "skipped", None: "waiting"}.get(truth, "labelled"),
        label=(truth or "").strip("?"),
        time=time,
        queue="audit",
        file="",
        model=predictor.bundle_id,
        position=number + 1,
        audited=(number + 1, 0),
        answer=answer | {"defer": False},
    )


def answered(said, confidence, ood_score):
    return {
        "probabilities": [{"index": int(said), "probability": confidence}],
        "uncertainty": dict.fromkeys(["total", "mean_entropy", "mean_kl"], 0),
        "ood_score": ood_score,
        "prediction_set": [said],
        "reasons": [],
    }


@pytest.fixture
def journal(tmp_path):
    return Journal(tmp_path)


@pytest.fixture
def labelled(journal):
    def labelled(predictor, cases):
        """Each case is the verdict and the answer."""
        journal.create(entry(predictor, number, *case) for number, case in enumerate(cases))
        (labels := AuditLabels(journal, predictor)).follow()
        return labels

    return labelled


@pytest.fixture
def audited(labelled):
    """Each case is the verdict, the answer, its confidence and its OOD score."""
    return lambda model, cases: labelled(model, [(y, answered(*a)) for y, *a in cases]).live()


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
    assert 4990 <= now.since.timestamp() <= 5020
    assert not live([*failed[0], *[False] * 3000], 0.02).violated


def test_the_interval_holds_the_rate_and_narrows():
    failed = np.random.default_rng(0).random((40, 1000)) < 0.1
    early, late = ([live(each[:n], 0.1) for each in failed] for n in (50, 1000))
    assert sum(not each.lower < 0.1 < each.upper for each in early + late) <= 2
    assert max(each.upper - each.lower for each in late) < 0.1
    assert live([False] * 500 + [True], 0.1).upper < 0.03  # One failure is no change.
    assert (live([], 0.1).lower, live([], 0.1).upper) == (0, 1)


def test_labels_count_by_when_their_images_came_however_few_are_labelled():
    assert starting_wealth(np.array([3, 500, 10**9])).sum() == pytest.approx(1, abs=1e-5)
    sparse = starting_wealth(np.arange(1, 101) * 50)
    assert Bets.from_each(np.arange(100) >= 95, sparse).refute(0.02, DELTA / 2)


def test_each_promise_counts_its_own_images(bundle, audited):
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


def test_skipped_images_raise_the_upper_bound_and_never_the_alarm(predictor, audited):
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


def test_a_capture_is_decided_again_as_it_was_served(bundle, digits, labelled):
    predictor = Predictor(bundle, Rates(max_miss={"8": 0.01}, coverage=0.9995), "cpu")
    images = np.roll(digits[0][:300], 3, axis=1)[..., None]
    answers = [Answer.of(each, predictor, 5, False) for each in predictor.predict(images)]
    cases = list(zip(answers, map(str, digits[1]), strict=False))
    found = labelled(predictor, [(y, a.model_dump()) for a, y in cases]).live()
    assert found.max_error.labelled == sum(not a.defer for a in answers)
    assert found.coverage.wrong == sum(y not in a.prediction_set for a, y in cases)


def test_labels_that_come_in_any_order_and_change_give_the_figures_of_their_last_state(
    predictor, journal, labelled
):
    random, one = np.random.default_rng(0), answered("1", 1, 0)
    truths = random.choice(["1", "2", "", "?"], 200, p=[0.7, 0.1, 0.1, 0.1]).tolist()
    expected = labelled(predictor, [(truth, one) for truth in truths]).live()
    journal.create([])
    labels = AuditLabels(journal, predictor)
    for time, given in enumerate((["3"] * 200, [None] * 200, truths), 1):
        for numbers in np.array_split(random.permutation(200), 5):
            journal.append(entry(predictor, n, given[n], one, time) for n in numbers.tolist())
            assert labels.follow()
    assert (labels.live(), labels.follow()) == (expected, False)


def test_after_a_change_only_the_labels_since_count_towards_a_new_certificate(bundle, labelled):
    predictor, one = (
        Predictor(bundle, Rates(max_error=0.02, ood_rate=0.05), "cpu"),
        answered("1", 1, 0),
    )

    def needed(truths):
        labels = labelled(predictor, [(truth, one) for truth in truths])
        return labels_to_certify(predictor.certificate, labels.judged(), labels.live())

    assert needed(["1"] * 500) == 0
    assert needed(["1"] * 500 + ["2"] * 20) in range(149 - 20, 160 - 20)  # 0.98 ** 149 < 0.05
    assert needed(["1"] * 500 + ["2"] * 200) == 0
