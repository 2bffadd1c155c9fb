import os

from skorch_keras_accel._tracing import cache, tracer

import keras
import pytest
import torch
from accelerate.state import AcceleratorState, GradientState
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=25,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
torch.set_num_threads(1)
keras.utils.set_random_seed(0)  # For models that a test module builds as it is imported.


@pytest.fixture(autouse=True)
def _seeded():
    keras.utils.set_random_seed(0)


@pytest.fixture
def recordings(monkeypatch):
    """Count the steps that are recorded, with none left over from other tests."""
    cache._programs.cache_clear()
    counted, record = [], tracer.record
    monkeypatch.setattr(tracer, "record", lambda *a, **k: counted.append(1) or record(*a, **k))
    return counted


@pytest.fixture(autouse=True)
def _no_accelerate_state():
    """accelerate's state is process-wide, and each test wants its own Accelerator."""
    yield
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
