"""Where torch runs, and repeatably."""

import os

import torch

from service.core.quotas import available_cores


def torch_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def make_repeatable(seed: int) -> None:
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.backends.cudnn.deterministic = True
    torch.set_num_threads(min(torch.get_num_threads(), available_cores()))
    torch.manual_seed(seed)
