"""Two replicas on a local Ray instance, deployed from the config in docs/deployment.md.

`test_ray.py` runs these in a network namespace of their own.
"""

import re
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import httpx2
import numpy as np
import psutil
import pytest
import yaml

from demur.images.decoding import decode
from tests.conftest import ROOT
from tests.harness.local_ray import local_ray
from tests.harness.scraping import Scrape
from tests.harness.server import png

TOTALS = ("demur_predictions_total", "demur_recent_answers", "demur_batch_size_sum")


@pytest.fixture(scope="module")
def cluster():
    config = re.search(
        r"```yaml\n(.*?)```", (ROOT / "docs" / "deployment.md").read_text(), re.DOTALL
    )
    [application] = yaml.safe_load(config[1])["applications"]
    application["runtime_env"] = {"env_vars": {"DEMUR_API_KEY": "s3cret"}}
    with local_ray({"applications": [application | {"route_prefix": "/vision"}]}) as started:
        yield started


@pytest.fixture(scope="module")
def client(cluster):
    options = {"headers": {"authorization": "Bearer s3cret"}, "timeout": 600, "trust_env": False}
    with httpx2.Client(base_url=f"{cluster[1]}/vision", **options) as client:
        eventually(lambda: client.get("/readyz").status_code == 200)
        yield client


def eventually(condition):
    deadline = time.monotonic() + 600
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.5)


def replicas(cluster, deployment="Demur"):
    found = []
    for process in cluster[0].children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if re.match(rf"ray::ServeReplica:\w+:{deployment}", "".join(process.cmdline())):
                found.append(process)
    return found


def answerers(cluster):
    """The processes that have logged an answer."""
    logs = Path(cluster[0].environ()["RAY_TMPDIR"]).glob("ray/session_latest/logs/worker-*.err")
    line = r'"pid": (\d+),.*"route": "/predict", "status": 200'
    return {int(pid) for log in logs for pid in re.findall(line, log.read_text())}


def counted(client, answers, *names):
    """Whether these metrics have reached the number of answers. They may never pass it."""
    response = client.get("/metrics")
    if response.status_code != 200:
        return False
    metric = Scrape(SimpleNamespace(get=lambda _: response))
    figures = [metric(name) for name in names]
    assert max(figures) <= answers
    return min(figures) == answers


def test_answers_are_the_same_and_counts_add_up_across_a_kill(cluster, client, predictor, seven):
    upright = decode(seven, predictor.manifest.decode)[..., 0]
    images = np.stack([np.roll(upright, shift) for shift in range(24)])
    expected = predictor.predict(images[..., None])
    sent = 0

    def send_all():
        nonlocal sent
        with ThreadPoolExecutor(8) as pool:
            replies = list(pool.map(lambda x: client.post("/predict", content=png(x)), images))
        for reply, prediction in zip(replies, expected, strict=True):
            answer = reply.raise_for_status().json()
            assert (answer["model"], answer["index"]) == (predictor.id, prediction.index)
            assert answer["ood_score"] == pytest.approx(prediction.ood_score, rel=1e-3)
        sent += len(images)

    eventually(lambda: send_all() or len(answerers(cluster)) == 2)
    eventually(lambda: counted(client, sent, *TOTALS))

    victim, _ = replicas(cluster)
    victim.kill()
    eventually(lambda: len(set(replicas(cluster)) - {victim}) == 2)
    assert Scrape(client)("demur_predictions_total") == sent
    eventually(lambda: send_all() or len(answerers(cluster)) == 3)
    eventually(lambda: counted(client, sent, *TOTALS))


def test_the_other_routes_and_the_key_work_under_rays_prefix(client, seven):
    without_key = {"authorization": "none"}
    for path, status in {"/": 200, "/readyz": 200, "/model": 401, "/v2": 401}.items():
        assert client.get(path, headers=without_key).status_code == status
    assert client.get("/v2/models/demur/ready").json()["ready"]
    assert client.post("/page/inspect", content=seven).json()["answer"]["label"] == "7"
    refusal = client.post("/predict", content=b"junk", headers={"x-request-id": "mine"})
    assert refusal.json()["code"] == "unsupported_image"
    assert set(refusal.headers.get_list("x-request-id")) == {"mine"}


def test_answers_go_on_without_the_ledger_and_its_successor_counts_them(cluster, client, seven):
    [ledger] = replicas(cluster, "Ledger")
    ledger.kill()
    for _ in range(3):
        assert client.post("/predict", content=seven).json()["label"] == "7"
    eventually(lambda: counted(client, 3, "demur_predictions_total"))
