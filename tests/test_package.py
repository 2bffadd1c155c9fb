"""What importing the package does, and does not do."""

import ast
import doctest
import importlib
import re
from inspect import ismodule
from pathlib import Path

import skorch_keras_accel
from skorch_keras_accel import callbacks

import pytest
from helpers import run_python


@pytest.mark.parametrize("variables", [{}, {"KERAS_BACKEND": "jax"}])
def test_importing_selects_torch_and_starts_nothing(variables):
    code = """
        import sys
        from skorch_keras_accel import AccelerateMixin
        print("keras" in sys.modules)
        from skorch_keras_accel import KerasClassifier
        import accelerate.state, keras, torch
        print(keras.backend.backend(), torch.cuda.is_initialized(), "tensorflow" in sys.modules)
        print(accelerate.state.is_initialized(), accelerate.PartialState._shared_state)
    """
    assert run_python(code, **variables).split() == [
        "False",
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
            import skorch_keras_accel
        except ImportError as error:
            print(error)
    """
    message = run_python(code, KERAS_BACKEND="torch")
    assert "already loaded on 'jax'" in message
    assert "import skorch_keras_accel before keras" in message


@pytest.mark.parametrize(
    "name", ["mixin", "net", "classifier", "regressor", "transformer", "_vectorized.backend"]
)
def test_docstring_examples(name):
    result = doctest.testmod(importlib.import_module(f"skorch_keras_accel.{name}"))
    assert result.attempted
    assert not result.failed


def test_the_public_names():
    estimators = ["KerasClassifier", "KerasNet", "KerasRegressor", "KerasTransformer"]
    expected = {
        skorch_keras_accel: ["AccelerateMixin", *estimators, "vectorized"],
        callbacks: ["EMA", "LivePlot", "ResumeCheckpoint"],
    }
    for module, names in expected.items():
        found = {name: getattr(module, name) for name in dir(module) if name[0] != "_"}
        assert [each.__name__ for each in found.values() if not ismodule(each)] == names
        assert sorted(set(module.__all__) - {"__version__"}) == names


def test_imports_point_down_the_table_of_the_architecture():
    package = Path(skorch_keras_accel.__file__).parent
    table = (Path(__file__).parents[1] / "docs/architecture.md").read_text()
    cells = re.findall(r"^\| (`.*?) \|", table, re.MULTILINE)
    order = re.findall(r"`(\w+)(?:\.py|/)`", " ".join(cells))
    for path in package.rglob("*.py"):
        *folders, _ = parts = path.relative_to(package).with_suffix("").parts
        for node in ast.walk(ast.parse(path.read_text())) if parts != ("__init__",) else ():
            if isinstance(node, ast.ImportFrom) and node.level > len(folders):
                target = (node.module or node.names[0].name).partition(".")[0]
                assert order.index(target) > order.index(parts[0]), f"{path} imports {target}"
