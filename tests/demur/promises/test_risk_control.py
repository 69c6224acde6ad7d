import re
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from pydantic import ValidationError
from scipy.stats import binomtest

from demur.errors import PromiseError
from demur.promises.definitions import DecisionRule, Events
from demur.promises.evidence import Calibration, Rows, ThresholdGrid, history
from demur.promises.rates import Rates
from demur.promises.risk_control import (
    Certificate,
    refuse_out_of_reach,
)
from demur.promises.terms import Terms
from demur.promises.thresholds import (
    ErrorTest,
    ensure_coverage,
    rarely_exceeded,
    upper_bound,
)


def derive_promises(calibration, rates, classes=("0", "1")):
    method = "cross-fit" if calibration.grid.expected else "split"
    return Certificate(calibration, Terms(classes=classes, method=method), rates).promises


def limit_errors(confidence, wrong, eligible, grid, rate):
    return ErrorTest(confidence, Events(wrong, eligible), grid).at(rate)


def rows(confidence, wrong, ood_score=None):
    zeros = np.zeros(len(confidence))
    return Rows(
        predicted=zeros.astype(int),
        confidence=confidence,
        total=zeros,
        mean_entropy=zeros,
        mean_kl=zeros,
        ood_score=zeros if ood_score is None else ood_score,
        **vars(history(wrong.astype(int))),
        label_probability=np.where(wrong, 1 - confidence, confidence),
        probabilities=np.stack([confidence, 1 - confidence], axis=1),
    )


def calibrated_model(n, random):
    """Right as often as it is confident."""
    confidence = 1 - random.beta(0.3, 3, n) / 2
    return rows(confidence, random.random(n) > confidence, random.random(n))


def calibration(n):
    random = np.random.default_rng(1)
    return Calibration(
        calibrated_model(n, random), ThresholdGrid.of(calibrated_model(2000, random))
    )


def test_a_thousand_images_put_the_five_percent_threshold_at_the_39th_largest():
    assert rarely_exceeded(np.arange(1000.0), 0.05).value == 1000 - 39


@pytest.mark.parametrize(("rate", "needed"), [(0.05, 59), (0.01, 299)])
def test_the_ood_rate_needs_a_known_number_of_images(rate, needed):
    assert rarely_exceeded(np.arange(float(needed)), rate).certified
    short = rarely_exceeded(np.arange(needed - 1.0), rate)
    assert (short.certified, short.images_needed) == (False, needed)


def test_coverage_takes_the_conformal_rank():
    assert ensure_coverage(np.arange(1, 100) / 100, 0.9).value == 0.10
    assert ensure_coverage(np.arange(1, 100) / 100, 0.55).value == 0.45


def test_coverage_out_of_reach_gives_every_class():
    assert ensure_coverage(np.full(18, 0.9), 0.95) == (0, False, 19, 0.94)


def test_loosening_stops_at_the_first_failure():
    confidence = np.repeat([0.9, 0.8, 0.7], [200, 50, 5000])
    wrong = confidence == 0.8
    grid = ThresholdGrid(
        np.array([0.9, 0.8, 0.7]), np.array([200, 250, 5250]), np.zeros(3, int), 0.01
    )
    promise = limit_errors(confidence, wrong, np.ones(5250, bool), grid, 0.05)
    assert (promise.value, promise.certified) == (0.9, True)


def test_errors_on_foreign_images_do_not_count_against_the_accepted():
    confidence, wrong = np.full(1000, 0.9), np.arange(1000) < 100
    grid = ThresholdGrid(np.array([0.0]), np.array([1000]), np.array([0]), 0.01)
    assert not limit_errors(confidence, wrong, np.ones(1000, bool), grid, 0.05).certified
    assert limit_errors(confidence, wrong, ~wrong, grid, 0.05).certified


def test_promises_fail_about_as_rarely_as_delta_over_many_calibration_sets():
    random = np.random.default_rng(0)
    world, grid = (
        calibrated_model(100_000, random),
        ThresholdGrid.of(calibrated_model(1000, random)),
    )
    broken, accepted_shares = np.zeros(2), []
    for _ in range(200):
        drawn = Calibration(calibrated_model(1000, random), grid)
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


def test_a_rate_that_was_asked_for_is_refused_with_the_number_of_images():
    with pytest.raises(PromiseError, match=r"--ood-rate 0\.01 .* 299 .* there are 100"):
        derive_promises(calibration(100), Rates(ood_rate=0.01))


def test_an_error_rate_that_no_threshold_reaches_is_refused_as_such():
    coin = rows(np.full(1000, 0.9), np.arange(1000) % 2 == 0)
    with pytest.raises(PromiseError, match="no threshold reaches it"):
        derive_promises(Calibration(coin, ThresholdGrid.of(coin)), Rates(max_error=0.1))


CLASSES = ["ok", "defect"]


def inspection(n, random):
    """95:5, with the probabilities of the best possible model."""
    labels = (random.random(n) < 0.05).astype(int)
    defect = 1 / (1 + 19 * np.exp(2 - 2 * random.normal(2 * labels, 1)))
    zeros = np.zeros(n)
    outputs = SimpleNamespace(
        probabilities=np.stack([1 - defect, defect], axis=1),
        total=zeros, mean_entropy=zeros, mean_kl=zeros, ood_score=random.random(n),
    )  # fmt: skip
    return Rows.of(outputs, labels)


def inspection_promises(n, random, **rates):
    drawn = Calibration(inspection(n, random), ThresholdGrid.of(inspection(n, random)))
    return derive_promises(drawn, Rates(**rates), CLASSES)


def accepted(world, promises):
    kept = world.ood_score <= promises.ood_rate.threshold
    if limit := promises.max_miss.get("defect"):
        kept &= (world.predicted == 1) | (world.probabilities[:, 1] < limit.threshold)
    if limit := promises.max_escape.get("ok"):
        kept &= (world.predicted == 1) | (world.confidence > limit.threshold)
    return kept & (world.confidence >= promises.max_error.threshold)


@pytest.fixture(scope="module")
def world():
    return inspection(100_000, np.random.default_rng(7))


def test_a_miss_limit_holds_where_the_pooled_promise_lets_a_rare_class_through(world):
    def missed(promises):
        return (accepted(world, promises) & world.wrong)[world.label == 1].mean()

    random = np.random.default_rng(0)
    assert missed(inspection_promises(4000, random, max_error=0.05)) > 0.4
    draws = [inspection_promises(4000, random, max_miss={"defect": 0.1}) for _ in range(100)]
    assert sum(missed(promises) > 0.1 for promises in draws) <= 10
    assert np.mean([accepted(world, promises).mean() for promises in draws]) > 0.5


def test_a_miss_limit_is_refused_with_the_number_of_rare_images():
    with pytest.raises(PromiseError, match=r"--max-miss defect=0\.01 .* 299 .* of that class"):
        inspection_promises(1000, np.random.default_rng(0), max_miss={"defect": 0.01})


def test_a_miss_limit_must_name_a_class():
    with pytest.raises(PromiseError, match="no class 'Defect'"):
        inspection_promises(1000, np.random.default_rng(0), max_miss={"Defect": 0.1})


def test_class_coverage_covers_the_rare_class_on_average(world):
    random, rare = np.random.default_rng(0), world.label_probability[world.label == 1]
    draws = [inspection_promises(2000, random, class_coverage=0.9) for _ in range(100)]
    assert np.mean(rare >= draws[0].coverage.threshold) < 0.5
    covered = [np.mean(rare >= p.class_coverage["defect"].threshold) for p in draws]
    assert 0.895 < np.mean(covered) < 0.92


@pytest.mark.parametrize("limits", [{}, {"max_miss": {"defect": 0.5}}])
def test_a_review_capacity_is_kept_and_used_and_its_error_reported(world, limits):
    random = np.random.default_rng(0)
    draws = [inspection_promises(3000, random, max_defer=0.15, **limits) for _ in range(100)]
    kept = [accepted(world, promises) for promises in draws]
    deferred = 1 - np.mean(kept, axis=1)
    assert (deferred > 0.15).sum() <= 10
    assert deferred.mean() > 0.13
    assert (
        sum(world.wrong[k].mean() > p.max_error.rate for k, p in zip(kept, draws, strict=True))
        <= 10
    )


def test_a_small_capacity_lowers_the_default_ood_rate_but_not_one_asked_for():
    random = np.random.default_rng(0)
    assert inspection_promises(3000, random, max_defer=0.02).ood_rate.rate == 0.01
    with pytest.raises(PromiseError, match="alone defer"):
        inspection_promises(3000, random, max_defer=0.02, ood_rate=0.05)


def test_the_error_bound_agrees_with_scipy():
    expected = binomtest(7, 300, alternative="less").proportion_ci(0.95).high
    assert upper_bound(7, 300) == pytest.approx(expected)


def test_rows_that_fixed_the_grid_do_not_test_it():
    flawless = rows(np.full(100, 0.9), np.zeros(100, bool))
    grid = replace(ThresholdGrid.of(flawless), default_error=0.03)
    assert derive_promises(Calibration(flawless, grid), Rates()).max_error.rate == 0.03
    spent = replace(grid, rows_used=20)
    assert derive_promises(Calibration(flawless, spent), Rates()).max_error.rate == 0.037


@pytest.mark.parametrize(
    "given", [["a=b=0.1", "c, d=0.2"], "a=b=0.1, c, d=0.2", {"a=b": 0.1, "c, d": 0.2}]
)
def test_miss_limits_read_from_flags_a_variable_or_a_manifest(given):
    assert Rates(max_miss=given).max_miss == {"a=b": 0.1, "c, d": 0.2}


def test_a_capacity_replaces_a_stored_error_rate_and_miss_limits_add_up():
    merged = Rates(max_defer=0.1, max_miss={"a": 0.1}).over(
        Rates(max_error=0.01, max_miss={"b": 0.2})
    )
    assert merged == Rates(max_defer=0.1, max_miss={"a": 0.1, "b": 0.2})
    with pytest.raises(ValidationError, match="give one of them"):
        Rates(max_defer=0.1, max_error=0.01)


def cross_fitted(rows):
    return Calibration(rows, ThresholdGrid.expected_of(rows))


@pytest.mark.parametrize("unexpected_errors", [0, 0.05])
def test_the_default_error_rate_is_certified_and_holds_however_few_the_labels(unexpected_errors):
    def draw(n):
        honest = calibrated_model(n, random)
        wrong = honest.wrong | (random.random(n) < unexpected_errors)
        return rows(honest.confidence, wrong, honest.ood_score)

    random = np.random.default_rng(0)
    world, broken = draw(50_000), 0
    for _ in range(100):
        promises = derive_promises(cross_fitted(draw(150)), Rates(), CLASSES)
        assert promises.max_error.certified
        assert promises.max_error.threshold >= 0.5
        broken += world.wrong[accepted(world, promises)].mean() > promises.max_error.rate
    assert broken <= 10


def test_a_grid_of_expected_errors_reads_no_label():
    honest = calibrated_model(300, np.random.default_rng(0))
    grids = [
        ThresholdGrid.expected_of(each) for each in (honest, rows(honest.confidence, ~honest.wrong))
    ]
    np.testing.assert_equal(*map(vars, grids))


def test_a_flawless_model_still_defers_what_is_less_sure_than_anything_seen():
    flawless = rows(np.linspace(0.9, 1, 500), np.zeros(500, bool))
    assert derive_promises(cross_fitted(flawless), Rates(max_error=0.1)).max_error.threshold == 0.9


@pytest.mark.parametrize("images", [59, 72, 123, 500])
def test_one_odd_image_does_not_set_the_default_ood_threshold(images):
    drawn = calibrated_model(images, np.random.default_rng(0))
    drawn.ood_score[:2] = 1000
    promise = derive_promises(cross_fitted(drawn), Rates()).ood_rate
    assert promise.certified
    assert promise.threshold < 1
    assert (promise.rate == 0.05) == (images == 500)


def test_an_escape_limit_holds_and_defers_no_more_than_it_must(world):
    random, defects = np.random.default_rng(0), world.label == 1
    draws = [inspection_promises(4000, random, max_escape={"ok": 0.1}) for _ in range(100)]
    escaped = np.array(
        [(accepted(world, p) & (world.predicted == 0))[defects].mean() for p in draws]
    )
    assert (escaped > 0.1).sum() <= 10
    assert escaped.mean() > 0.05
    rule = DecisionRule.of(draws[0], CLASSES)
    assert (~rule.outcomes(world).deferred == accepted(world, draws[0])).all()


@pytest.mark.parametrize("limit", [{"max_miss": {"defect": 0.5}}, {"max_escape": {"ok": 0.5}}])
def test_a_stated_limit_brings_no_default_error_rate(world, limit):
    def unsure(**rates):
        promises = inspection_promises(4000, np.random.default_rng(0), **rates)
        return np.mean(world.confidence < promises.max_error.threshold)

    assert unsure(**limit) < 0.002 < 0.03 < unsure()


def test_only_the_named_class_is_accepted_and_its_errors_alone_count(world):
    promises = inspection_promises(4000, np.random.default_rng(0), accept_only="ok", max_error=0.02)
    reasons = DecisionRule.of(promises, CLASSES).reasons(world.probabilities, world.ood_score)
    assert (reasons["class_needs_review"] == (world.predicted == 1)).all()
    assert world.wrong[accepted(world, promises) & (world.predicted == 0)].mean() <= 0.02


def test_limits_out_of_reach_are_refused_together_with_the_labels_and_the_rate():
    rates = Rates(ood_rate=0.01, max_error=0.2, max_miss={"defect": 0.02}, max_escape={"ok": 0.05})
    with pytest.raises(PromiseError) as refusal:
        refuse_out_of_reach(rates, ["ok"] * 160 + ["defect"] * 40, CLASSES, 200)
    assert [re.findall(r"--\S+|\d+\.?\d*\b", line) for line in str(refusal.value).splitlines()] == [
        ["--ood-rate", "0.01", "299", "200", "0.015"],
        ["--max-miss", "0.02", "149", "40", "0.073"],
        ["--max-escape", "0.05", "59", "40", "0.073"],
    ]


@pytest.mark.parametrize("seed", range(5))
def test_the_rate_that_a_refusal_offers_is_then_certified(seed):
    drawn = cross_fitted(calibrated_model(200, np.random.default_rng(seed)))
    with pytest.raises(PromiseError) as refusal:
        derive_promises(drawn, Rates(max_error=0.01))
    offered = float(re.search(r"those allow ([\d.]+)\.", str(refusal.value))[1])
    assert derive_promises(drawn, Rates(max_error=offered)).max_error.certified


@pytest.mark.parametrize("digit", "1679")
def test_one_accepted_class_is_certified_on_a_counted_grid(bundle, digit):
    rates = Rates(accept_only=digit, max_error=0.1)
    assert derive_promises(bundle.calibration, rates, bundle.manifest.classes).max_error.certified


@pytest.mark.parametrize("images", [100, 200, 800])
def test_the_error_rate_that_an_early_refusal_offers_is_open_to_a_perfect_model(images):
    with pytest.raises(PromiseError) as refusal:
        refuse_out_of_reach(Rates(max_error=0.001), ["ok"] * images, CLASSES, images)
    offered = float(re.search(r"those allow ([\d.]+)\.", str(refusal.value))[1])
    perfect = rows(np.full(images, 1 - 1e-6), np.zeros(images, bool), np.arange(float(images)))
    assert derive_promises(cross_fitted(perfect), Rates(max_error=offered)).max_error.certified


def test_a_rule_that_accepts_nothing_certifies_no_error_rate():
    drawn = cross_fitted(calibrated_model(500, np.random.default_rng(0)))
    rates = Rates(accept_only="defect", max_escape={"defect": 0.1})
    assert not derive_promises(drawn, rates, CLASSES).max_error.certified


def test_out_of_fold_rows_leave_a_fifth_of_a_review_capacity_spare():
    drawn = calibrated_model(5000, np.random.default_rng(0))
    promises = derive_promises(cross_fitted(drawn), Rates(max_defer=0.3))
    assert (promises.max_defer.rate, promises.max_defer.certified) == (0.3, True)
    assert 0.22 < 1 - accepted(drawn, promises).mean() < 0.24
