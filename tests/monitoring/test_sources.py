import numpy as np
from fastapi.testclient import TestClient

from benchmarks.serving import png
from service.api.app import create_app
from service.monitoring.sources import SourceNames
from service.settings import Settings
from tests.scraping import Scrape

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
    for source, counts in {"good": [1, 0, 0], ODD: [2, 1, 1], "(other)": [2, 1, 1]}.items():
        names = ("predictions", "ood", "deferrals")
        assert [metric(f"demur_source_{name}_total", source=source) for name in names] == counts
    assert metric("demur_source_predictions_total") == 5


def test_workers_agree_on_which_sources_have_names(tmp_path):
    one, two = SourceNames(2, tmp_path), SourceNames(2, tmp_path)
    assert [one.label("a"), two.label(ODD), one.label("c"), two.label("c")] == [
        "a",
        ODD,
        "(other)",
        "(other)",
    ]
    assert [one.label(ODD), two.label("a")] == [ODD, "a"]
