import pytest

from service.api.shedding import RetryBrake


def test_refusals_at_a_modest_rate_hold_nobody():
    brake = RetryBrake()
    for tick in range(3000):
        now = 100 + tick / 300
        assert brake.hold("pooled", now) == 0
        brake.refused("pooled", now)


def test_a_flood_holds_only_the_connections_that_come_back_too_soon():
    brake = RetryBrake()
    for connection in range(2000):
        brake.refused(connection, now=100)
    assert brake.hold(1999, now=100.25) == pytest.approx(0.75)
    assert brake.hold(1998, now=101) == 0
    assert brake.hold("never refused", now=100) == 0


def test_connections_that_never_come_back_are_forgotten():
    brake = RetryBrake()
    for connection in range(10_000):
        brake.refused(connection, now=100 + connection / 1000)
    assert len(brake._held_until) <= 1001
