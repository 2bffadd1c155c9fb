"""Checks the Keras configs in files that must not run code of their own: skops and state files."""

import re
from typing import Any

from ..._compat import keras as keras_compat
from ..._utils.introspection import is_called_by

#: The modules that hold the parts of a Keras model. "builtins" is how Keras names an activation.
KERAS_MODULES = re.compile(
    r"(builtins|keras)$|keras\.(src\.)?(layers|models|activations|initializers|regularizers"
    r"|constraints|dtype_policies|quantizers|ops|random|losses|metrics|optimizers"
    r"|applications|backend\.torch\.optimizers)\b"
)


def is_required() -> bool:
    """Tell whether skops is storing or loading a model, and Keras's safe mode is still on.

    A pickle can run any code anyway. A skops file must run only what its user has trusted.
    """
    # `in_safe_mode` returns None until the user turns the mode on or off.
    return is_called_by("skops") and keras_compat.in_safe_mode() is not False


def check(config: object, objects: dict[str, Any]) -> None:
    """Refuse a config that would run code which is neither a part of Keras nor in `objects`."""
    if isinstance(config, dict):
        _check_one_object(config, objects)
        for value in config.values():
            check(value, objects)
    elif isinstance(config, list | tuple):
        for item in config:
            check(item, objects)


def _check_one_object(config: dict[str, Any], objects: dict[str, Any]) -> None:
    class_name = config.get("class_name")
    if not class_name:  # The dict is only data.
        return
    if class_name in ("__lambda__", "TorchModuleWrapper"):
        raise ValueError(
            "The model's config holds a lambda's code or a pickled torch module, which cannot "
            "be checked. Store this net with pickle. To open such a file that you trust, call "
            "keras.config.enable_unsafe_deserialization() first."
        )

    name = config.get("config") if class_name == "function" else config.get("registered_name")
    if isinstance(name, str) and name in objects:
        return

    module = config.get("module")
    if isinstance(module, str) and not KERAS_MODULES.match(module):
        raise ValueError(f"The model's config names code in {module!r}, which cannot be checked.")
