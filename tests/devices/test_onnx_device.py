"""`to_onnx` for a net on a device."""

from skorch_keras_accel import to_onnx

import numpy as np
import pytest
import torch
from device_helpers import DEVICE, X, places, y
from exporting import run
from helpers import TorchMLP, classifier, torch_net
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from skorch import NeuralNetClassifier


class CoarseOnDevice(TorchMLP):
    """Is a little off on a device, as with TF32, which the pretend device lacks."""

    def forward(self, x):
        return super().forward(x if x.device.type == "cpu" else 1.01 * x)


def plain_skorch_net(**params):
    criterion = torch.nn.CrossEntropyLoss
    return NeuralNetClassifier(TorchMLP, criterion=criterion, max_epochs=1, verbose=0, **params)


@pytest.mark.parametrize("make", [classifier, plain_skorch_net])
def test_a_net_is_exported_and_stays_on_its_device(make):
    pipe = make_pipeline(StandardScaler(), make(device=DEVICE)).fit(X, y)
    found = run(to_onnx(pipe, X), {"X": X})["probabilities"]
    assert places(pipe[-1]) == {DEVICE}
    np.testing.assert_allclose(found, pipe.predict_proba(X), atol=1e-4)


def test_the_rounding_of_a_device_is_no_reason_to_refuse():
    net = torch_net(module=CoarseOnDevice, device=DEVICE)
    pipe = make_pipeline(StandardScaler(), net).fit(X, y)
    found = run(to_onnx(pipe, X), {"X": X})["probabilities"]
    assert abs(found - pipe.predict_proba(X)).max() > 1e-3

    net.set_params(device="cpu")
    np.testing.assert_allclose(found, pipe.predict_proba(X), atol=1e-5)
