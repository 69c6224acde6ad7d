import pytest

from service.runtime.pace import Pace


def test_one_stall_barely_moves_the_pace_but_a_lasting_slowdown_does():
    pace = Pace(0.001)
    pace.record(2.0)
    assert pace.seconds < 0.005
    for _ in range(50):
        pace.record(2.0)
    assert pace.seconds == pytest.approx(2.0, rel=0.1)
