"""skorch's own tests of its mixin, run from the installed package with ours in its place."""

from skorch_keras_accel import AccelerateMixin

import pytest
import skorch.hf
from skorch import NeuralNetClassifier
from skorch.tests import test_hf
from skorch.tests.conftest import classifier_data, classifier_module  # noqa: F401


class AcceleratedNet(AccelerateMixin, NeuralNetClassifier):
    pass


@pytest.fixture(autouse=True)
def _our_mixin(monkeypatch):
    monkeypatch.setattr(skorch.hf, "AccelerateMixin", AccelerateMixin)
    monkeypatch.setattr(test_hf, "AcceleratedNet", AcceleratedNet)


@pytest.mark.filterwarnings("ignore:Module-scoped fixtures defined as instance methods")
class TestAccelerate(test_hf.TestAccelerate):
    # They assert which objects went through `accelerator.prepare`, which would keep them alive.
    test_all_components_prepared = None
    test_not_unwrapping_modules = None  # Runs on a GPU only.
