"""These tests run on the machine's accelerator: CUDA, MPS, or the pretend one of `test-device`."""

import pytest
import torch


@pytest.fixture(autouse=True)
def _needs_a_device():
    if not torch.accelerator.is_available():
        pytest.skip("needs a GPU, or `make test-device`")
    torch.backends.cudnn.allow_tf32 = False  # The tests compare with the CPU.


def pytest_collection_modifyitems(items):
    # Keras gives cuDNN the weights of a recurrent layer one by one.
    ignored = pytest.mark.filterwarnings("ignore:RNN module weights are not part of single")
    for item in items:
        if "devices" in item.path.parts:
            item.add_marker(ignored)
