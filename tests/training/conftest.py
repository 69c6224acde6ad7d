import pytest

from demur.training.evaluation import assessment, intervals


@pytest.fixture(scope="module")
def _quick():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(intervals, "RESAMPLES", 40)
        patch.setattr(assessment, "side_experiment_size", lambda rule: 30)
        yield
