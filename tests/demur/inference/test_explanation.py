import numpy as np
import pytest

import demur
from tests.conftest import ROOT, SHIPPED

TORN = ROOT / "examples" / "four-or-nine.png"


@pytest.mark.parametrize(
    ("rates", "words", "classes"),
    [
        ({}, "The model is torn between “4” (75%) and “9” (25%).", ["4", "9"]),
        (
            {"max_miss": {"9": 0.01}},
            "It may be “9” (25%). That class must not be missed",
            ["4", "9"],
        ),
        ({"max_escape": {"4": 0.001}}, "to pass (--max-escape)", ["4", "9"]),
        (
            {"max_miss": {"1": 0.5}, "accept_only": ["1"]},
            "Every answer of “4” goes to a person",
            ["4"],
        ),
    ],
)
def test_a_deferral_is_explained_by_its_own_reason(rates, words, classes):
    why = demur.load(SHIPPED, **rates).predict(TORN, explain=True).explanation
    assert words in why.summary
    assert [each.label for each in why.candidates] == classes
    for each in why.candidates:
        assert [neighbour.label for neighbour in each.neighbours] == [each.label] * 3
        assert np.all(np.diff([neighbour.similarity for neighbour in each.neighbours]) <= 0)


def test_an_accepted_answer_has_no_class_in_question(seven):
    why = demur.load(SHIPPED).predict(seven, explain=True).explanation
    assert (why.summary, why.candidates) == ("It does not look foreign.", [])
