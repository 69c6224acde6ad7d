"""Each tutorial's commands, read from its page, on the images that its script draws.

Tiny untrained networks stand in for the pretrained ones, which need a download, and the heads
train briefly. Every `demur` command but `serve` runs in this process, which has torch imported
already. So the figures differ from the page's, and only the outcomes are checked.
"""

import re
import shlex

import pytest
import timm
import torch

from demur import cli
from demur.training.evaluation import assessment, intervals
from demur.training.module import multi_output
from tests.harness.tutorial import shell, steps

pytestmark = pytest.mark.slow


@pytest.fixture
def follow(tmp_path, tmp_path_factory, monkeypatch, capsys):
    create_model = timm.create_model

    def tiny(name, pretrained, **keywords):
        torch.manual_seed(1)
        if "vit" in name:
            return create_model("test_vit", depth=3, **keywords)
        return create_model("test_resnet", **keywords)

    monkeypatch.setattr(timm, "create_model", tiny)
    monkeypatch.setattr(multi_output, "STEPS", (40, 40))
    monkeypatch.setattr(intervals, "RESAMPLES", 40)
    monkeypatch.setattr(assessment, "side_experiment_size", lambda rule: 30)
    # Only these tests may find a tiny network under a real one's name.
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "tutorials"))
    monkeypatch.chdir(tmp_path)

    def follow(tutorial):
        output = ""
        with shell(tmp_path, seconds=300) as reader:
            for command, _ in steps(tutorial):
                if re.match(r"demur (?!serve)", command):
                    cli.main(shlex.split(command)[1:])
                    output += "".join(capsys.readouterr())
                else:
                    output += reader.run(command)
        return output

    return follow


def verdicts(output):
    rows = re.findall(r"^(accept|defer) +(\w+) .*/(\w+)\.png", output, re.MULTILINE)
    return [(image, verdict, label) for verdict, label, image in rows]


def test_photographs_are_sorted_and_the_unknown_object_is_set_aside(follow, tmp_path):
    bolt, nut, spring, washer = verdicts(follow("sort-photographs"))
    assert all(label == image for image, _, label in (bolt, nut, washer))
    assert spring[:2] == ("spring", "defer")
    assert (tmp_path / "sort/to-check/spring.deferred.png").is_file()
    assert (tmp_path / "sort/model/report.html").is_file()


def test_an_inspection_defers_defects_and_then_certifies_the_escapes(follow, tmp_path):
    output = follow("inspect-parts")
    expected = [("good", "accept"), ("scratch", "defer"), ("stain", "defer")]
    assert [row[:2] for row in verdicts(output)] == 2 * expected
    assert len(list((tmp_path / "plates/to-check").iterdir())) == 2
    assert "Of 100 defects, at most 10 pass, and that is certified." in output


def test_a_broken_promise_is_noticed_and_the_updated_model_takes_over(follow, tmp_path):
    output = follow("keep-a-promise")
    assert re.search(r"passed +nut .* A-1047", output)
    assert 'demur_promise_violated{promise="ood_rate"} 1.0' in output
    assert re.search(r"v2@\w+ shows nothing against replacing v1@", output)
    assert '"model":"v2@' in output
    assert (tmp_path / "line/shift.html").is_file()
