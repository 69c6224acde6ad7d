from unittest.mock import Mock

import pytest
import torch

from demur.training.backbones import backbone
from demur.training.backbones.backbone import torch_device


@pytest.mark.parametrize(
    ("choice", "failure", "device"),
    [
        ("auto", None, "cuda"),
        ("cpu", None, "cpu"),
        ("auto", RuntimeError("CUDA error: no kernel image is available\nFor debugging"), "cpu"),
    ],
)
def test_torch_takes_a_gpu_only_if_a_kernel_runs(monkeypatch, capsys, choice, failure, device):
    monkeypatch.setattr(backbone, "_torch_runs_on_cuda", backbone._torch_runs_on_cuda.__wrapped__)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch, "ones", Mock(side_effect=failure))
    assert torch_device(choice).type == device
    assert ("no kernel image" in capsys.readouterr().err) == bool(failure)
