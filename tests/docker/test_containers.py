import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.conftest import ROOT, SHIPPED

GPU = ("--file", "docker-compose.yml", "--file", "docker-compose.gpu.yml")


@pytest.fixture(scope="module")
def compose():
    """The services as Compose resolves them. It needs no Docker engine for that."""
    for command in (["docker", "compose"], ["docker-compose"]):
        if shutil.which(command[0]):
            version = subprocess.run([*command, "version", "--short"], capture_output=True)
            if version.returncode == 0 and not version.stdout.startswith(b"1."):
                break
    else:
        pytest.skip("Docker Compose 2 or later is not installed")

    def resolve(*flags, **variables):
        arguments = [*command, "--env-file", os.devnull, *flags, "config", "--format", "json"]
        output = subprocess.check_output(arguments, cwd=ROOT, env=os.environ | variables)
        return json.loads(output)["services"]

    return resolve


def mounts(service):
    return {v["target"]: Path(v["source"]) for v in service["volumes"] if v["type"] == "bind"}


@pytest.mark.parametrize("flags", [(), GPU])
@pytest.mark.parametrize("webhook", ["", "http://127.0.0.1:9/hook"])
def test_every_variant_is_confined_and_mounts_files_that_exist(compose, flags, webhook):
    services = compose(*flags, DEMUR_ALERT_WEBHOOK=webhook)
    assert services.keys() == {"demur", "prometheus", "grafana", "webhook-relay"}
    for service in services.values():
        assert service["read_only"]
        assert all(port["host_ip"] == "127.0.0.1" for port in service.get("ports", []))
        assert "build" in service or re.search(r":v?\d+\.\d+\.\d+\b", service["image"])
        assert all(path.exists() for path in mounts(service).values())
    notify = mounts(services["grafana"])["/etc/grafana/provisioning/alerting/notify.yml"]
    assert ("contactPoints" in notify.read_text()) == bool(webhook)
    relay = services["webhook-relay"]
    assert relay["environment"]["DEMUR_ALERT_WEBHOOK"] == webhook
    assert (relay["scale"], "ports" in relay) == (bool(webhook), False)
    assert "/hook" not in json.dumps(services["grafana"])


def test_only_the_gpu_variant_reserves_a_gpu_and_it_insists_on_it(compose):
    assert "deploy" not in compose()["demur"]
    service = compose(*GPU)["demur"]
    assert service["deploy"]["resources"]["reservations"]["devices"][0]["capabilities"] == ["gpu"]
    assert service["build"]["target"] == service["environment"]["DEMUR_DEVICE"] == "cuda"


def test_one_variable_mounts_another_bundle(compose, tmp_path):
    assert mounts(compose()["demur"])["/model"] == SHIPPED
    assert mounts(compose(DEMUR_BUNDLE=str(tmp_path))["demur"])["/model"] == tmp_path


def test_the_key_reaches_the_service_and_prometheus(compose):
    services = compose(DEMUR_API_KEY="secret")
    for name in ("demur", "prometheus"):
        assert services[name]["environment"]["DEMUR_API_KEY"] == "secret"


@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_no_image_installs_torch_and_only_one_installs_cuda(target):
    command = [sys.executable, "docker/requirements.py", target]
    requirements = subprocess.check_output(command, cwd=ROOT, text=True)
    assert "onnxruntime" in requirements
    assert "torch" not in requirements
    assert ("gpu" in requirements) == ("cudnn" in requirements) == (target == "cuda")


def test_the_cuda_image_looks_for_the_driver_where_gke_mounts_it():
    stages = (ROOT / "Dockerfile").read_text().split("\nFROM ")
    [cuda] = [stage for stage in stages if stage.startswith("runtime AS cuda\n")]
    assert "/usr/local/nvidia/lib64" in re.findall(r"LD_LIBRARY_PATH=(\S+)", cuda)[0].split(":")


def test_a_review_key_turns_capture_on_and_a_profile_moves_its_labels_to_postgresql(compose):
    plain = compose()["demur"]["environment"]
    assert (plain["DEMUR_CAPTURE"], plain["DEMUR_REVIEW_DATABASE"]) == ("", "")
    services = compose("--profile", "postgres", DEMUR_REVIEW_KEY="k", DEMUR_POSTGRES_PASSWORD="p@/")
    demur, postgres = services["demur"], services["postgres"]
    assert demur["environment"]["DEMUR_CAPTURE"] in {each["target"] for each in demur["volumes"]}
    assert demur["environment"]["DEMUR_REVIEW_DATABASE"] == "postgresql://demur@postgres/demur"
    assert demur["environment"]["PGPASSWORD"] == postgres["environment"]["POSTGRES_PASSWORD"]
    assert [port["host_ip"] for port in postgres["ports"]] == ["127.0.0.1"]


@pytest.mark.parametrize("machine", ["x86_64", "aarch64"])
def test_the_cuda_extra_brings_one_onnxruntime_on_any_machine(machine):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    wanted = map(Requirement, project["dependencies"] + project["optional-dependencies"]["cuda"])
    platform = {"platform_machine": machine, "sys_platform": "linux"}
    names = {each.name for each in wanted if not each.marker or each.marker.evaluate(platform)}
    assert len(names & {"onnxruntime", "onnxruntime-gpu"}) == 1


def test_a_capture_folder_and_a_database_in_the_env_file_reach_the_service(compose, tmp_path):
    given = {"DEMUR_CAPTURE": "/captures/line", "DEMUR_REVIEW_DATABASE": "postgresql://db/labels"}
    (tmp_path / ".env").write_text("".join(f"{name}={value}\n" for name, value in given.items()))
    environment = compose("--env-file", tmp_path / ".env")["demur"]["environment"]
    assert given.items() <= environment.items()


def test_variables_mount_a_folder_of_bundles_and_a_record(compose, tmp_path):
    service = compose(DEMUR_BUNDLES=str(ROOT / "models"), DEMUR_RECORDS=str(tmp_path))["demur"]
    found = [mounts(service)[service["environment"][f"DEMUR_{n}"]] for n in ("MODELS", "RECORD")]
    assert found == [ROOT / "models", tmp_path]
