import os
import shutil

import pytest

from service.core.calibration import Rows


@pytest.fixture(scope="session")
def familiar(predictor, digits):
    return predictor.predict(digits[0][:1000, ..., None])


@pytest.fixture(scope="session")
def foreign(predictor, digits):
    return predictor.predict(~digits[0][:1000, ..., None])


@pytest.fixture(scope="session")
def mixed_rows(predictor, digits):
    """Scored images, of which 30% are foreign."""
    images, labels = digits[0][:1000].copy(), digits[1][:1000]
    images[:300] = ~images[:300]
    return Rows.of(predictor.run(images[..., None]), labels)


needs_prometheus = pytest.mark.skipif(
    not (os.environ.get("CI") or (shutil.which("prometheus") and shutil.which("promtool"))),
    reason="prometheus and promtool are not installed",
)
