import numpy as np
import pytest

from service.core.calibration import Calibration, Grid, Rows
from service.core.errors import PromiseError
from service.core.promises import derive_promises, ensure_coverage, limit_errors, limit_false_flags
from service.core.rates import Rates


def rows(confidence, wrong, ood_score=None):
    zeros = np.zeros(len(confidence))
    return Rows(
        predicted=zeros.astype(int),
        confidence=confidence,
        total=zeros,
        mean_entropy=zeros,
        mean_kl=zeros,
        ood_score=zeros if ood_score is None else ood_score,
        label=wrong.astype(int),
        label_probability=np.where(wrong, 1 - confidence, confidence),
    )


def calibrated_model(n, random):
    """Right as often as it is confident."""
    confidence = 1 - random.beta(0.3, 3, n) / 2
    return rows(confidence, random.random(n) > confidence, random.random(n))


def calibration(n):
    random = np.random.default_rng(1)
    return Calibration(calibrated_model(n, random), Grid.of(calibrated_model(2000, random)), None)


def test_a_thousand_images_put_the_five_percent_threshold_at_the_39th_largest():
    assert limit_false_flags(np.arange(1000.0), 0.05).threshold == 1000 - 39


@pytest.mark.parametrize(("rate", "needed"), [(0.05, 59), (0.01, 299)])
def test_the_ood_rate_needs_a_known_number_of_images(rate, needed):
    assert limit_false_flags(np.arange(float(needed)), rate).certified
    short = limit_false_flags(np.arange(needed - 1.0), rate)
    assert (short.certified, short.images_needed) == (False, needed)


def test_coverage_takes_the_conformal_rank():
    assert ensure_coverage(np.arange(1, 100) / 100, 0.9).threshold == 0.10
    assert ensure_coverage(np.arange(1, 100) / 100, 0.55).threshold == 0.45


def test_coverage_out_of_reach_gives_every_class():
    promise = ensure_coverage(np.full(18, 0.9), 0.95)
    assert (promise.threshold, promise.certified, promise.images_needed) == (0, False, 19)


def test_loosening_stops_at_the_first_failure():
    confidence = np.repeat([0.9, 0.8, 0.7], [200, 50, 5000])
    wrong = confidence == 0.8
    grid = Grid(np.array([0.9, 0.8, 0.7]), np.array([200, 250, 5250]), np.zeros(3, int))
    promise = limit_errors(rows(confidence, wrong), np.ones(5250, bool), grid, 0.05)
    assert (promise.threshold, promise.certified) == (0.9, True)


def test_errors_on_foreign_images_do_not_count_against_the_accepted():
    confidence, wrong = np.full(1000, 0.9), np.arange(1000) < 100
    grid = Grid(np.array([0.0]), np.array([1000]), np.array([0]))
    assert not limit_errors(rows(confidence, wrong), np.ones(1000, bool), grid, 0.05).certified
    assert limit_errors(rows(confidence, wrong), ~wrong, grid, 0.05).certified


def test_promises_fail_about_as_rarely_as_delta_over_many_calibration_sets():
    random = np.random.default_rng(0)
    world, grid = calibrated_model(100_000, random), Grid.of(calibrated_model(1000, random))
    broken, accepted_shares = np.zeros(2), []
    for _ in range(200):
        drawn = Calibration(calibrated_model(1000, random), grid, None)
        promises = derive_promises(drawn, Rates(max_error=0.03))
        foreign = world.ood_score > promises.ood_rate.threshold
        accepted = ~foreign & (world.confidence >= promises.max_error.threshold)
        broken += foreign.mean() > 0.05, world.wrong[accepted].mean() > 0.03
        accepted_shares.append(accepted.mean())
    assert (broken <= 18).all()
    assert np.mean(accepted_shares) > 0.7


def test_a_default_that_cannot_be_certified_is_marked():
    promises = derive_promises(calibration(40), Rates())
    assert (promises.ood_rate.certified, promises.ood_rate.images_needed) == (False, 59)
    assert not promises.max_error.certified
    assert promises.max_error.images_needed > 40


def test_a_rate_that_was_asked_for_is_refused_with_the_number_of_images():
    with pytest.raises(PromiseError, match=r"--ood-rate 0\.01 .* 299 .* there are 100"):
        derive_promises(calibration(100), Rates(ood_rate=0.01))


def test_an_error_rate_that_no_threshold_reaches_is_refused_as_such():
    coin = rows(np.full(1000, 0.9), np.arange(1000) % 2 == 0)
    with pytest.raises(PromiseError, match="no threshold reaches it"):
        derive_promises(Calibration(coin, Grid.of(coin), None), Rates(max_error=0.1))
