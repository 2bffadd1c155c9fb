"""What the workers of `num_processes` find in their environment."""

from skorch_keras_accel._distributed.workers.launch import worker_environment

import pytest
import torch
from accelerate.utils import environment

NAMES = ("NCCL_P2P_DISABLE", "NCCL_IB_DISABLE")


@pytest.mark.parametrize(
    ("card", "device", "users_value", "expected"),
    [
        ("NVIDIA GeForce RTX 4090", "cuda", None, ["1", "1"]),
        ("NVIDIA GeForce RTX 4090", "cuda", "0", ["0", "1"]),
        ("NVIDIA GeForce RTX 4090", "cpu", None, [None, None]),
        ("NVIDIA H100", "cuda", None, [None, None]),
    ],
)
def test_rtx_40_cards_get_what_accelerate_demands(card, device, users_value, expected, monkeypatch):
    monkeypatch.setattr(environment, "get_gpu_info", lambda: ([card, card], 2))
    monkeypatch.setattr(environment, "get_driver_version", lambda: "535.54.03")
    for name in NAMES:
        monkeypatch.delenv(name, raising=False)
    if users_value is not None:
        monkeypatch.setenv(NAMES[0], users_value)
    variables = worker_environment(2, torch.device(device))
    assert [variables.get(name) for name in NAMES] == expected
