import pytest

from demur.errors import DataError
from demur.training.inspection.frames import plan_tiles


@pytest.mark.parametrize(
    ("frame", "size", "expected"),
    [
        ((900, 900), None, "280 × 280 pixels"),
        ((500, 1260), None, "182 × 448 pixels"),
        ((4096, 256), None, "2030 × 126 pixels, in 5 tiles"),
        ((8000, 40), None, "7812 × 42 pixels, in 18 tiles"),
        ((56, 56), None, "112 × 112 pixels"),
        ((4000, 3000), [800], "924 × 672 pixels, in 6 tiles"),
        ((4000, 3000), [140, 280], "280 × 140 pixels"),
    ],
)
def test_a_frame_keeps_its_shape_within_the_budget(frame, size, expected):
    assert str(plan_tiles(frame, size, stride=14)) == expected


def test_a_size_past_the_limit_is_refused():
    with pytest.raises(DataError, match="--region"):
        plan_tiles((4000, 3000), [3000], stride=14)
