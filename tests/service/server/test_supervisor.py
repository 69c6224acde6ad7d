import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from demur.cli import main
from demur.options import parse_flags
from demur.service.settings import Settings
from tests.conftest import SHIPPED
from tests.harness.scraping import Scrape
from tests.harness.server import png, serve


def refusal(*flags):
    command = [sys.executable, "-m", "demur", "serve", "--port", "0", *map(str, flags)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode != 0
    assert "Traceback" not in result.stderr
    return result.stderr


def has_loaded(process, package):
    return any(f"/site-packages/{package}/" in each.path for each in process.memory_maps())


@pytest.mark.slow
def test_serving_never_imports_torch_and_the_supervisor_stays_light(seven):
    with serve(SHIPPED, "--workers", "1") as server:
        server.answers([seven])
        supervisor, *others = server.processes()
        assert not any(has_loaded(process, "torch") for process in [supervisor, *others])
        assert any(has_loaded(process, "scipy") for process in others)
        assert not has_loaded(supervisor, "scipy")


@pytest.mark.slow
def test_two_workers_answer_each_client_its_own_image_and_count_together(digits, predictor):
    images = digits[0][:60]
    offline = [prediction.index for prediction in predictor.predict(images[..., None])]
    with (
        serve(SHIPPED, "--workers", "2", "--device", "cpu") as server,
        ThreadPoolExecutor(12) as pool,
    ):
        answers = pool.map(lambda x: server.client.post("/predict", content=png(x)).json(), images)
        assert [answer["index"] for answer in answers] == offline
        assert Scrape(server.client)("demur_predictions_total") == 60
        assert "on cpu" in server.log.read_text()


def test_a_flag_beats_its_variable_which_beats_the_default(monkeypatch):
    monkeypatch.setenv("DEMUR_OOD_RATE", "0.2")
    monkeypatch.setenv("DEMUR_PORT", "1234")
    monkeypatch.setenv("DEMUR_COVERAGE", "")
    settings = parse_flags("serve", Settings, ["--port", "4321"])
    assert (settings.ood_rate, settings.port, settings.coverage) == (0.2, 4321, None)


def test_a_bad_value_names_its_flag_and_variable(capsys):
    with pytest.raises(SystemExit):
        main(["serve", "--ood-rate", "5"])
    assert "--ood-rate (or DEMUR_OOD_RATE) cannot be '5'" in capsys.readouterr().err


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.slow
def test_cuda_is_not_silently_replaced_by_the_cpu(workers, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert "CUDA is unavailable: " in refusal(
        "--model", SHIPPED, "--device", "cuda", "--workers", workers
    )


@pytest.mark.slow
def test_a_rate_that_cannot_be_certified_stops_the_start():
    assert "29,956 calibration images" in refusal("--model", SHIPPED, "--ood-rate", "0.0001")


def test_a_port_in_use_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"Cannot listen on 127.0.0.1:{port}" in refusal("--model", SHIPPED, "--port", port)
