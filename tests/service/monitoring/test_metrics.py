import subprocess
import sys
import time
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from fastapi.testclient import TestClient

from demur.images.files import printable
from demur.inference.predictor import Predictor
from demur.promises.rates import Rates
from demur.service.monitoring import drift
from demur.service.monitoring.drift import SCORES
from demur.service.monitoring.metrics import Metrics, SourceNames
from demur.service.monitoring.sharing import SharedFiles
from demur.service.settings import Settings
from tests.conftest import ROOT, SHIPPED
from tests.harness.apps import create_app
from tests.harness.scraping import Scrape
from tests.harness.server import png


def parse(text):
    return Scrape(SimpleNamespace(get=lambda _: SimpleNamespace(text=text)))


def answer(metrics, predictions):
    for prediction in predictions:
        metrics.answers().answered(prediction)
    return parse(metrics.render().decode())


def labels(scrape, label):
    return {sample.labels[label] for sample in scrape.samples if label in sample.labels}


@pytest.fixture
def metrics(predictor):
    metrics = Metrics()
    metrics.answers().serving(predictor)
    return metrics


def test_before_any_answer_there_are_promises_and_no_drift(metrics):
    metric = answer(metrics, [])
    assert metric("demur_promised_rate", promise="ood_rate") == 0.01
    assert metric("demur_calibration_images") == 5000
    assert metric("demur_recent_answers") == 0
    assert "demur_drift" not in {sample.name for sample in metric.samples}


def test_foreign_images_move_the_gauges_and_familiar_ones_bring_them_back(
    metrics, familiar, foreign
):
    metric = answer(metrics, familiar[:700] + foreign[:300])
    assert metric("demur_drift", score="ood_score") == pytest.approx(0.3, abs=0.04)
    assert metric("demur_estimated_accuracy_reliable") == 0

    metric = answer(metrics, familiar)
    floor = metric("demur_drift_noise_floor")
    assert floor == pytest.approx(1.63 * (1 / 5000 + 1 / 1000) ** 0.5, rel=0.05)
    # The model was trained on most of these digits, which is a slight drift of its own.
    assert all(metric("demur_drift", score=score) < 0.08 for score in SCORES)
    assert metric("demur_estimated_accuracy_reliable") == 1
    confidence = np.mean([prediction.confidence for prediction in familiar])
    assert metric("demur_estimated_accuracy") == pytest.approx(confidence)
    assert metric("demur_percentile_count", score="total") == 2000


def test_one_class_alone_is_a_new_mix_and_no_drift(metrics, familiar):
    ones = [prediction for prediction in familiar if prediction.index == 1]
    metric = answer(metrics, ones)
    assert metric("demur_predicted_class_total", **{"class": "1"}) == len(ones)
    assert metric("demur_drift", score="ood_score") < metric("demur_drift_noise_floor")


def test_old_answers_are_forgotten(metrics, foreign, monkeypatch):
    assert answer(metrics, foreign[:5])("demur_recent_answers") == 5
    later = time.time() + drift.MAX_AGE_SECONDS + 1
    monkeypatch.setattr(drift, "time", SimpleNamespace(time=lambda: later))
    assert answer(metrics, [])("demur_recent_answers") == 0


def test_a_reload_starts_drift_afresh_and_keeps_the_counters(metrics, bundle, foreign):
    answer(metrics, foreign[:10])
    reloaded = Predictor(bundle, Rates(ood_rate=0.2), "cpu")
    metrics.answers().serving(reloaded)
    metric = answer(metrics, foreign[:1])
    assert labels(metric, "model") == {reloaded.id}
    assert metric("demur_promised_rate", promise="ood_rate") == 0.2
    assert metric("demur_recent_answers") == metric("demur_percentile_count", score="total") == 1
    assert metric("demur_predictions_total") == 11


def test_a_late_answer_of_a_model_with_other_classes_is_only_counted(metrics, familiar):
    metric = answer(metrics, [replace(familiar[0], index=99, probabilities=np.ones(100) / 100)])
    assert (metric("demur_predictions_total"), metric("demur_recent_answers")) == (1, 0)


def test_class_names_stay_text(bundle):
    names = ['a"} 1\ndemur_ood_total 9', "back\\slash", "<b>猫</b>", *"3456789"]
    renamed = replace(bundle, manifest=bundle.manifest.model_copy(update={"classes": names}))
    metrics = Metrics()
    metrics.answers().serving(Predictor(renamed, device="cpu"))
    metric = answer(metrics, [])
    assert labels(metric, "class") == set(names)
    assert metric("demur_ood_total") == 0


WORKER = """
import os, sys, pathlib, numpy as np
from demur.bundle.folder import read_bundle
from demur.inference.predictor import Predictor
from demur.promises.rates import Rates
from demur.service.monitoring.sharing import SharedFiles
from demur.service.monitoring.metrics import Metrics

predictor = Predictor(read_bundle(pathlib.Path(sys.argv[1])), Rates(ood_rate=sys.argv[2]), "cpu")
metrics = Metrics(shared=SharedFiles(pathlib.Path(sys.argv[3]).parent))
metrics.answers().serving(predictor)
for prediction in predictor.predict(np.load(sys.argv[3])[..., None]):
    metrics.answers().answered(prediction)
print(metrics.render().decode(), flush=True)
os._exit(9)  # With no chance to tidy up.
"""


def test_workers_add_up_after_they_die_and_a_new_model_leaves_them_out(digits, tmp_path):
    def worker(ood_rate, images):
        np.save(tmp_path / "images.npy", images)
        command = [sys.executable, "-c", WORKER, SHIPPED, ood_rate, tmp_path / "images.npy"]
        result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
        assert result.returncode == 9, result.stderr
        return parse(result.stdout)

    first = worker("0.01", ~digits[0][:600])
    second = worker("0.01", digits[0][:700])
    third = worker("0.2", digits[0][:5])
    assert second("demur_percentile_count", score="ood_score") == 1300
    assert second("demur_recent_answers") == 1000
    assert second("demur_drift", score="ood_score") == pytest.approx(0.3, abs=0.04)
    assert second("demur_model_info") == third("demur_model_info") == 1
    assert labels(third, "model").isdisjoint(labels(first, "model"))
    assert (third("demur_recent_answers"), third("demur_predictions_total")) == (5, 1305)


ODD = 'gate "7"\n\\é'


def test_sources_split_the_flags_and_are_bounded_in_number(predictor, seven):
    blank = png(np.zeros((28, 28), np.uint8))
    sent = [
        ("good", seven),
        (ODD, blank),
        (ODD, seven),
        ("third", blank),
        ("fourth", seven),
        ("", seven),
    ]
    with TestClient(create_app(predictor, Settings(max_sources=2))) as client:
        for source, image in sent:
            client.post("/predict", params={"source": source}, content=image).raise_for_status()
        assert (
            client.post("/predict", params={"source": "x" * 65}, content=seven).status_code == 422
        )
        metric = Scrape(client)
    for source, counts in {
        "good": [1, 0, 0],
        printable(ODD): [2, 1, 1],
        "(other)": [2, 1, 1],
    }.items():
        names = ("predictions", "ood", "deferrals")
        assert [metric(f"demur_source_{name}_total", source=source) for name in names] == counts
    assert metric("demur_source_predictions_total") == 5


def test_workers_agree_on_which_sources_have_names(tmp_path):
    one, two = SourceNames(2, SharedFiles(tmp_path)), SourceNames(2, SharedFiles(tmp_path))
    assert [one.label("a"), two.label(ODD), one.label("c"), two.label("c")] == [
        "a",
        ODD,
        "(other)",
        "(other)",
    ]
    assert [one.label(ODD), two.label("a")] == [ODD, "a"]


def test_the_names_of_sources_survive_a_line_cut_short_and_a_deleted_file(tmp_path):
    shared = SharedFiles(tmp_path)
    shared.named("sources.jsonl").write_text('"a"\n"cut sh')
    names = SourceNames(3, shared)
    assert names.label("b") == "b"
    shared.named("sources.jsonl").unlink()
    assert names.label("c") == "c"
    assert [*map(SourceNames(3, shared).label, "dabc")] == ["(other)", *"abc"]
