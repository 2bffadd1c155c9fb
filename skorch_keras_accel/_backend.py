"""Selection of Keras's backend, which is fixed when Keras is first imported."""

import os
import sys


def prefer_torch_backend() -> None:
    """Let Keras load on torch, unless the user has chosen a backend.

    Another backend is no error here, because the mixin works without Keras.
    """
    if "keras" not in sys.modules:
        os.environ.setdefault("KERAS_BACKEND", "torch")


def select_torch_backend() -> None:
    """Make this process and its workers load Keras on torch, or say why it is too late."""
    keras = sys.modules.get("keras")
    backend = "torch" if keras is None else keras.backend.backend()
    if backend != "torch":
        raise ImportError(
            f"skorch_keras_accel needs Keras's torch backend, but Keras is already loaded on "
            f"{backend!r}. Restart Python (or the notebook kernel), and either set the environment "
            "variable KERAS_BACKEND=torch, or unset it and import skorch_keras_accel before keras."
        )
    os.environ["KERAS_BACKEND"] = "torch"
