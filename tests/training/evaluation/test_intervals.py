import numpy as np
import pytest
from scipy.stats import binomtest

from demur.promises.standing import share_of, standing
from demur.training.evaluation.intervals import difference, estimate, resample
from demur.training.evaluation.metrics import ImageMetrics, measure


def means(*columns, seed=0):
    def statistics(weights):
        return {i: weights @ column / len(column) for i, column in enumerate(columns)}

    return list(resample(statistics, [len(columns[0])], seed).values())


def events(count, of):
    return np.arange(of) < count


def test_the_interval_of_a_mean_is_the_textbook_one_and_follows_the_seed():
    values = np.random.default_rng(0).normal(10, 2, 900)
    found, margin = estimate(*means(values)), 1.96 * values.std() / 30
    assert found.value == pytest.approx(values.mean())
    assert found.high - found.low == pytest.approx(2 * margin, rel=0.1)
    assert estimate(*means(values)) == found != estimate(*means(values, seed=1))


def test_pairing_finds_a_gap_far_smaller_than_either_interval():
    random = np.random.default_rng(0)
    theirs = random.normal(10, 2, 400)
    noise = random.normal(0, 0.02, 400)
    lower, level, base = means(theirs - 0.01 + noise, theirs + noise - noise.mean(), theirs)
    assert estimate(lower).high > estimate(base).value
    assert difference(lower, base, higher_is_better=False, images=400).verdict == "better"
    assert difference(lower, base, higher_is_better=True, images=400).verdict == "worse"
    assert difference(level, base, True, 400).verdict == "no clear difference"
    assert difference(lower, base, True, images=29).verdict == "no clear difference"
    assert difference(base + 1e-8, base, True, 400).verdict == "no clear difference"


def test_the_interval_of_ece_is_centred_although_resampling_inflates_it():
    random = np.random.default_rng(0)
    probabilities = random.dirichlet(np.ones(3), 300)
    per_image = ImageMetrics.of(probabilities, random.multinomial(1, probabilities).argmax(axis=1))
    draws = resample(lambda weights: measure(per_image, weights), [300], 0)["ece"]
    found = estimate(draws)
    assert np.median(draws) > 1.15 * found.value
    assert (found.low + found.high) / 2 == pytest.approx(found.value, rel=0.1)


@pytest.mark.parametrize("count", [0, 7, 40])
def test_a_share_has_the_exact_interval(count):
    found = share_of(events(count, 40))
    assert (found.low, found.high) == pytest.approx(binomtest(count, 40).proportion_ci())


def test_a_promise_is_broken_only_beyond_sampling_error():
    # P(X ≥ 64) is 0.028 and P(X ≥ 65) is 0.021, for 1,000 draws at 5%.
    found = [standing(events(count, 1000), 0.05) for count in (50, 51, 64, 65)]
    assert found == ["kept", "within sampling error", "within sampling error", "broken"]
    assert standing(events(0, 0), 0.05) == "untested"


def test_many_classes_and_a_small_calibration_set_widen_the_error():
    assert standing(events(70, 1000), 0.05) == "broken"
    assert standing(events(70, 1000), 0.05, tests=100) == "within sampling error"
    assert standing(events(70, 1000), 0.05, averaged_over=200) == "within sampling error"
    assert standing(events(120, 1000), 0.05, averaged_over=200) == "broken"
