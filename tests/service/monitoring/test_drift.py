from dataclasses import replace
from random import Random

import numpy as np
import pytest
from scipy.stats import kstest, uniform

from demur.inference.predictor import Predictor
from demur.promises.definitions import DecisionRule
from demur.promises.evidence import Rows
from demur.promises.rates import Rates
from demur.service.monitoring import drift
from demur.service.monitoring.drift import DriftBaseline
from demur.service.monitoring.exposition import MAX_NAMED, OTHER, ClassLabels


@pytest.fixture
def baseline(predictor):
    """Makes a baseline whose three scores are all `scores`."""

    def make(predicted, scores):
        rows = predictor.familiar[: len(scores)]
        scores = np.array(scores, float)
        rows = replace(
            rows,
            predicted=np.array(predicted),
            probabilities=np.eye(3)[predicted],
            total=scores,
            mean_kl=scores,
            ood_score=scores,
        )
        return DriftBaseline(rows, predictor.promises, ["a", "b", "c"], Random(0))

    return make


def percentiles(baseline, predicted, score, times=2000):
    return np.array([baseline.compare(predicted, [score] * 3).percentiles[0] for _ in range(times)])


def assert_uniform(values, low, high):
    assert low <= values.min() <= values.max() <= high
    assert kstest(values, uniform(low, high - low).cdf).pvalue > 0.001


def test_a_score_is_ranked_within_its_predicted_class(baseline):
    two_classes = baseline([0] * 9 + [1] * 9, [*range(9), *range(100, 109)])
    assert_uniform(percentiles(two_classes, 0, 50), 0.9, 1)
    assert_uniform(percentiles(two_classes, 1, 50), 0, 0.1)
    assert_uniform(percentiles(two_classes, 0, 2.5), 0.3, 0.4)


def test_ties_are_broken_at_random(baseline):
    assert_uniform(percentiles(baseline([0] * 9, [0] * 7 + [1, 2]), 0, 0), 0, 0.8)


def test_rare_classes_share_their_images(baseline):
    rare = baseline([0] * 9 + [1, 1, 2, 2], [0] * 9 + [1, 2, 3, 4])
    assert_uniform(percentiles(rare, 1, 3.5), 0.6, 0.8)


def test_a_class_that_calibration_never_saw_is_no_evidence_of_drift(baseline):
    unseen = baseline([0] * 9, range(9))
    assert_uniform(percentiles(unseen, 2, 1e9), 0, 1)
    assert unseen.compare(2, [0, 0, 0]).variance == 1


def test_expected_flags_are_those_of_the_class(baseline, predictor):
    foreign = predictor.promises.ood_rate.threshold + 1
    two_classes = baseline([0] * 10 + [1] * 10, [0] * 17 + [foreign] * 3)
    assert two_classes.compare(0, [0, 0, 0]).ood_chance == 0
    assert two_classes.compare(1, [0, 0, 0]).ood_chance == 0.3
    assert two_classes.compare(1, [0, 0, 0]).deferral_chance == 0.3


@pytest.mark.parametrize(("share", "images"), [(0.1, 1000), (0.5, 360), (1, 100)])
def test_the_noise_rests_on_the_calibration_images_that_the_mix_uses(baseline, share, images):
    uneven = baseline([0] * 900 + [1] * 100, range(1000))
    traffic = (np.random.default_rng(0).random(5000) < share).astype(int)
    variance = np.mean([uneven.compare(index, [0, 0, 0]).variance for index in traffic])
    assert 0.85 * images < 1 / variance < 1.02 * images  # It errs towards more noise.


def test_flags_are_the_policys_own(bundle, digits):
    predictor = Predictor(bundle, Rates(max_miss={"9": 0.007}), "cpu")
    pixels = np.rot90(digits[0][:500], 2, (1, 2))[..., None].copy()
    answers = predictor.predict(pixels)
    rows = Rows.of(predictor.run(pixels), digits[1][:500])
    ood, deferred = DecisionRule.of(predictor.promises, bundle.manifest.classes).flags(rows)
    assert ["possible_miss"] in [answer.reasons for answer in answers]
    assert ood.tolist() == [answer.ood for answer in answers]
    assert deferred.tolist() == [answer.defer for answer in answers]


def test_distance_is_kolmogorovs_to_within_a_bucket():
    skewed = np.random.default_rng(0).beta(2, 1, 5000)
    ours = drift.distance(drift.cumulative_counts(skewed) / len(skewed))
    assert 0 <= kstest(skewed, "uniform").statistic - ours < 0.01


def test_the_noise_floor_and_a_limit_by_hand():
    assert drift.noise_floor(1 / 200, 200) == pytest.approx(0.163)
    assert drift.rate_limit(0.25, np.pi / 12) == pytest.approx(0.5)
    assert drift.rate_limit(0.9, 1) == 1


def test_a_thousand_classes_get_a_few_labels_that_favour_the_common_ones():
    labels = ClassLabels([f"c{n}" for n in range(1000)], np.array([*range(1000)] + [999] * 1000))
    assert len(set(labels.by_index)) == MAX_NAMED + 1
    assert (labels.by_index[999], labels.by_index[998]) == ("c999", OTHER)
    assert labels.calibration_shares["c999"] == 1001 / 2000
    assert sum(labels.calibration_shares.values()) == pytest.approx(1)
