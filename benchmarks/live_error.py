"""Simulated audits, looked at after every label: false alarms, and the labels until a true one."""

import numpy as np

from demur.promises.rates import DELTA
from tests.harness.live_error import alarms

STREAMS, LABELS = 1000, 5000
OTHER_LIMIT = 0.05  # Of `ood_rate` and of `coverage`, which share half of δ.


def main() -> None:
    random = np.random.default_rng(0)

    def failures(rate: float, labels: int = LABELS) -> np.ndarray:
        return random.random((STREAMS, labels)) < rate

    for limit in (0.02, 0.09):
        ever = alarms(failures(limit), limit).any(axis=1)
        for _ in range(2):
            ever |= alarms(failures(OTHER_LIMIT), OTHER_LIMIT, DELTA / 4).any(axis=1)
        print(f"max_error {limit}, every promise at its limit: {ever.sum()} of {STREAMS} alarm")
    for limit, rate in ((0.02, 0.15), (0.09, 0.38)):
        for before in (0, LABELS):
            stream = np.hstack([failures(limit / 2, before), failures(rate, 500)])
            needed = np.median(alarms(stream, limit)[:, before:].argmax(axis=1) + 1)
            print(f"max_error {limit}, {rate} wrong after {before} good labels: median {needed}")


if __name__ == "__main__":
    main()
