"""What importing the package does, and does not do."""

import doctest
import importlib
from inspect import ismodule

import skorch_keras_accel
from skorch_keras_accel import callbacks

import pytest
from helpers import run_python


@pytest.mark.parametrize("variables", [{}, {"KERAS_BACKEND": "jax"}])
def test_importing_selects_torch_and_starts_nothing(variables):
    code = """
        import os, sys
        from skorch_keras_accel import AccelerateMixin
        print("keras" in sys.modules, os.environ["KERAS_BACKEND"])
        from skorch_keras_accel import KerasClassifier
        import accelerate.state, keras, torch
        print(keras.backend.backend(), torch.cuda.is_initialized(), "tensorflow" in sys.modules)
        print(accelerate.state.is_initialized(), accelerate.PartialState._shared_state)
    """
    assert run_python(code, **variables).split() == [
        "False",
        variables.get("KERAS_BACKEND", "torch"),
        "torch",
        "False",
        "False",
        "False",
        "{}",
    ]


def test_another_backend_is_refused_with_the_fix():
    # Keras's other backends need TensorFlow or JAX, so only the name is changed here.
    code = """
        import keras.src.backend.config, keras
        keras.src.backend.config._BACKEND = "jax"
        try:
            from skorch_keras_accel import AccelerateMixin
            print("The mixin needs no Keras.")
            from skorch_keras_accel import KerasClassifier
        except ImportError as error:
            print(error)
    """
    message = run_python(code, KERAS_BACKEND="torch")
    assert message.startswith("The mixin needs no Keras.")
    assert "already loaded on 'jax'" in message
    assert "import skorch_keras_accel before keras" in message


@pytest.mark.parametrize(
    "name",
    [
        "mixin",
        "net",
        "classifier",
        "regressor",
        "transformer",
        "tabular.estimators",
        "_tracing.stacking.backend",
    ],
)
def test_docstring_examples(name):
    result = doctest.testmod(importlib.import_module(f"skorch_keras_accel.{name}"))
    assert result.attempted
    assert not result.failed


def test_the_public_names():
    estimators = ["KerasClassifier", "KerasNet", "KerasRegressor", "KerasTransformer"]
    estimators += ["TabularClassifier", "TabularRegressor"]
    expected = {
        skorch_keras_accel: ["AccelerateMixin", *estimators, "to_onnx", "vectorized"],
        callbacks: ["EMA", "LivePlot", "ResumeCheckpoint"],
    }
    for module, names in expected.items():
        found = {name: getattr(module, name) for name in dir(module) if name[0] != "_"}
        assert [each.__name__ for each in found.values() if not ismodule(each)] == names
        assert sorted(set(module.__all__) - {"__version__"}) == names
