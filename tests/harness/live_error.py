"""The live error's test on many streams at once. A test holds it to the service's own."""

import numpy as np

from demur.promises.live import STAKES, starting_wealth
from demur.promises.rates import DELTA
from demur.tensors import Mask


def alarms(failed: Mask, rate: float, delta: float = DELTA / 2) -> Mask:
    """(streams, n) → the same: whether the test alarms at each label, by Shiryaev's recursion."""
    wealth, found = np.zeros((len(STAKES), len(failed))), []
    starts = starting_wealth(np.arange(failed.shape[1]) + 1)
    for outcomes, start in zip(failed.T, starts, strict=True):
        wealth = (wealth + start) * np.where(outcomes, 1 + STAKES * (1 / rate - 1), 1 - STAKES)
        wealth = wealth.clip(max=1e100)
        found.append(wealth.mean(axis=0) > 1 / delta)
    return np.transpose(found)
