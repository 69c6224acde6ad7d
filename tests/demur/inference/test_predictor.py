from dataclasses import replace

import numpy as np
import pytest

from demur.errors import DeviceError, InferenceError
from demur.inference.predictor import DecisionPolicy, Predictor
from demur.promises.definitions import DecisionRule
from demur.promises.rates import Promise, Promises, Rates


def test_an_answer_does_not_depend_on_its_batch(predictor, digits):
    pixels = digits[0][:70, :, :, None]
    for row, together in enumerate(predictor.predict(pixels)):
        [alone] = predictor.predict(pixels[row : row + 1])
        np.testing.assert_allclose(alone.probabilities, together.probabilities, atol=1e-5)
        assert alone.ood_score == pytest.approx(together.ood_score, abs=1e-3)


def test_one_thread_answers_as_all_cores_do(bundle, digits):
    predictor, pixels = (
        Predictor(bundle, device="cpu", parallel_batches=2),
        digits[0][:8, :, :, None],
    )
    for wide, single in zip(
        predictor.predict(pixels), predictor.predict_single_threaded(pixels), strict=True
    ):
        np.testing.assert_allclose(single.probabilities, wide.probabilities, atol=1e-5)
        assert single.reasons == wide.reasons


def test_every_blank_and_noise_image_is_foreign(predictor):
    blanks = np.arange(256, dtype=np.uint8).repeat(784).reshape(256, 28, 28, 1)
    noise = np.random.default_rng(0).integers(0, 256, (200, 28, 28, 1), np.uint8)
    assert all(
        answer.ood and answer.defer for answer in predictor.predict(np.vstack([blanks, noise]))
    )


def test_rates_change_the_thresholds_and_the_id_with_no_refit(bundle, predictor):
    looser = Predictor(bundle, Rates(ood_rate=0.2))
    assert predictor.promises.ood_rate.rate == 0.01
    assert looser.promises.ood_rate.threshold < predictor.promises.ood_rate.threshold
    assert looser.id != predictor.id == Predictor(bundle).id


def test_flags_and_p_value_follow_the_thresholds(predictor, digits):
    def at(threshold):
        return Promise(rate=0.1, threshold=threshold, certified=True)

    promises = Promises(ood_rate=at(3), max_error=at(0.5), coverage=at(0.25))
    policy = DecisionPolicy(DecisionRule.of(promises, "abc"), np.array([1.0, 2.0, 3.0, 4.0]))
    outputs = replace(
        predictor.run(digits[0][:3, :, :, None]),
        probabilities=np.array([[0.25, 0.5, 0.2], [0.2, 0.2, 0.21], [0.1, 0.1, 0.8]]),
        ood_score=np.array([3.0, 5.0, 0.5]),
    )
    decided = policy.decide(outputs)
    assert [answer.reasons for answer in decided] == [[], ["ood", "low_confidence"], []]
    assert [answer.ood_p_value for answer in decided] == [3 / 5, 1 / 5, 5 / 5]
    assert [answer.prediction_set for answer in decided] == [[1, 0], [2], [2]]

    by_class = {"max_miss": {"c": at(0.2)}, "class_coverage": {"a": at(0.1), "b": at(0.9)}}
    policy = DecisionPolicy(
        DecisionRule.of(promises.model_copy(update=by_class), "abc"), np.ones(1)
    )
    decided = policy.decide(outputs)
    assert [answer.reasons for answer in decided[::2]] == [["possible_miss"], []]
    assert [answer.prediction_set for answer in decided] == [[1, 0], [2, 0], [2, 0]]


def test_a_device_that_moves_the_outputs_is_refused(bundle):
    probes = bundle.probes
    moved = replace(probes, ood_score=probes.ood_score * 1.01)
    with pytest.raises(DeviceError, match="away from those that its thresholds were set on"):
        Predictor(replace(bundle, probes=moved))


def test_a_non_finite_output_is_an_error(predictor, monkeypatch):
    pixels = np.zeros((1, 28, 28, 1), np.uint8)
    values = vars(predictor.run(pixels)) | {"mean_kl": np.array([np.nan])}
    monkeypatch.setattr(predictor._engine, "run", lambda _: values)
    with pytest.raises(InferenceError, match="not a finite number"):
        predictor.predict(pixels)
