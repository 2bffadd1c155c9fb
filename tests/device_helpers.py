"""What the tests in devices/ share."""

import pytest
import torch
from helpers import classification

#: The type of the accelerator, or None if the tests skip.
DEVICE = getattr(torch.accelerator.current_accelerator(check_available=True), "type", None)
N_DEVICES = torch.accelerator.device_count()
X, y = classification()

on_cuda = pytest.mark.skipif(DEVICE != "cuda", reason="needs a CUDA device")
on_pretend = pytest.mark.skipif(DEVICE != "pretend", reason="needs the pretend device")
on_two_devices = pytest.mark.skipif(N_DEVICES < 2, reason="needs two devices")
on_two_gpus = pytest.mark.skipif(N_DEVICES < 2 or DEVICE == "pretend", reason="needs two GPUs")


def places(net):
    return {param.device.type for _, param in net.get_all_learnable_params()}


def traffic():
    import pretend_device

    return pretend_device.traffic()
