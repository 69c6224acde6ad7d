import subprocess
import sys
from importlib.util import find_spec

import pytest

from service.core.errors import SettingError
from tests.conftest import ROOT

pytestmark = pytest.mark.skipif(not find_spec("ray"), reason="ray is not installed")


def on_loopback_alone(*command):
    """Runs it in a new network namespace: Ray has no setting that keeps replicas on loopback."""
    script = 'unshare --map-root-user --net sh -c \'ip link set lo up && exec "$@"\' sh "$@"'
    return subprocess.run(
        ["sh", "-c", script, "sh", *command], cwd=ROOT, capture_output=True, text=True
    )


def test_two_replicas_on_a_local_ray():
    if (trial := on_loopback_alone("true")).returncode:
        pytest.skip(f"no network namespace can be made: {trial.stderr.strip()}")
    result = on_loopback_alone(
        sys.executable, "-m", "pytest", "-x", "tests/cluster/two_replicas.py"
    )
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # Ray's own use of pydantic.
@pytest.mark.parametrize("settings", [{"workers": 2}, {"modle": "mnist"}, {"ood_rate": "2"}])
def test_a_wrong_setting_is_refused_before_anything_is_deployed(settings):
    from demur.ray import app

    with pytest.raises(SettingError, match=next(iter(settings))):
        app(settings)
