"""Settings and fixtures for all tests.

The libraries are imported inside functions, because pytest-xdist's controller loads this file too.
The controller runs no test, and its workers start only once it has finished importing.
"""

import os
import runpy
from pathlib import Path

import skorch_keras_accel  # noqa: F401  It selects Keras's backend, and imports no library.

import pytest

TESTS = Path(__file__).parent


def pytest_configure():
    os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
    # Each core has a worker of its own, so further threads would only spin.
    os.environ["OMP_NUM_THREADS"] = "1"

    # Child processes find `sitecustomize.py` on their path. This process has started without it.
    paths = [str(TESTS), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    runpy.run_path(str(TESTS / "sitecustomize.py"))


def pytest_collection():
    """Set up the libraries before any test module is imported. The controller skips this hook."""
    import keras
    import torch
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
    torch.set_num_threads(1)
    keras.utils.set_random_seed(0)  # For models that a test module builds as it is imported.


def pytest_pyfunc_call():
    """Let tests share the server that forks the workers of `num_processes`.

    A change of the environment starts a new server, and pytest puts each test's name there.
    """
    os.environ.pop("PYTEST_CURRENT_TEST", None)


@pytest.fixture(autouse=True)
def _seeded():
    import keras

    keras.utils.set_random_seed(0)


@pytest.fixture
def recordings(monkeypatch):
    """Count the steps that are recorded, with none left over from other tests."""
    from skorch_keras_accel._tracing import cache, tracer

    cache.clear()
    counted, record = [], tracer.record
    monkeypatch.setattr(tracer, "record", lambda *a, **k: counted.append(1) or record(*a, **k))
    return counted


@pytest.fixture(autouse=True)
def _no_accelerate_state():
    """accelerate's state is process-wide, and each test wants its own Accelerator."""
    from accelerate.state import AcceleratorState, GradientState

    yield
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
