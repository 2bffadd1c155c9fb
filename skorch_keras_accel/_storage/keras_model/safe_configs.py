"""Keras configs in files that must not run code of their own, such as those of skops."""

import re
from typing import Any

from ..._compat import keras as keras_compat
from ..._utils.introspection import is_called_by

#: The modules that hold the parts of a Keras model. "builtins" is how Keras names an activation.
KERAS_PARTS = re.compile(
    r"(builtins|keras)$|keras\.(src\.)?(layers|models|activations|initializers|regularizers"
    r"|constraints|dtype_policies|quantizers|ops|random|losses|metrics|optimizers"
    r"|applications|backend\.torch\.optimizers)\b"
)


def is_required() -> bool:
    """Tell whether skops is storing or loading a model, and Keras's safe mode is still on.

    A pickle can run any code anyway. A skops file must run only what its user has trusted.
    """
    return is_called_by("skops") and keras_compat.in_safe_mode() is not False


def check(config: object, objects: dict[str, Any]) -> None:
    """Refuse a config that would run code which is neither a part of a model nor in `objects`."""
    if isinstance(config, list | tuple):
        for item in config:
            check(item, objects)
    if not isinstance(config, dict):
        return
    kind = config.get("class_name")
    if kind in ("__lambda__", "TorchModuleWrapper"):
        raise ValueError(
            "The model's config holds a lambda's code or a pickled torch module, which cannot "
            "be checked. Store this net with pickle. To open such a file that you trust, call "
            "keras.config.enable_unsafe_deserialization() first."
        )
    name = config.get("config") if kind == "function" else config.get("registered_name")
    module = config.get("module") if kind else None
    is_listed = isinstance(name, str) and name in objects
    if isinstance(module, str) and not is_listed and not KERAS_PARTS.match(module):
        raise ValueError(f"The model's config names code in {module!r}, which cannot be checked.")
    check(list(config.values()), objects)
