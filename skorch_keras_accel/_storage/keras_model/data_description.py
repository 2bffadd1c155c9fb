"""What a model's weights mean: the columns, categories and classes that they were trained on.

A file of `save_params` holds this description, since the same weights would fit the shapes of a
net for other data, and then predict wrongly.
"""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ..._keras.model import FittedKerasModel
from ..._targets import Labels
from ..._utils.types import Params

#: An error shows this many names of a longer list.
MOST_SHOWN = 6


def describe(model: FittedKerasModel, feature_names: Sequence[str]) -> Params:
    """Return the description in JSON's types. Users' files hold its keys."""
    inputs = model.inputs
    frames = dict(inputs.frames)
    columns = inputs.column_labels or list(feature_names)
    if columns:
        # A model with an input for each column finds the columns by name, in any order.
        frames["X"] = columns if inputs.input_columns is None else sorted(columns)

    description = {
        "frames": frames,
        "categories": inputs.categories,
        "code_tables": inputs.code_tables,
        "classes": _labels_of_units(model.targets) if isinstance(model.targets, Labels) else None,
    }
    return json.loads(json.dumps(description, default=str))


def _labels_of_units(labels: Labels) -> list[Any]:
    order = slice(None) if labels.units is None else np.argsort(labels.units)
    return labels.classes[order].tolist()


def to_tensor(description: Params) -> torch.Tensor:
    """Return a description as bytes in a tensor, which is all that a safetensors file can hold."""
    return torch.frombuffer(bytearray(json.dumps(description).encode()), dtype=torch.uint8)


def from_tensor(tensor: torch.Tensor) -> Params:
    return json.loads(tensor.cpu().numpy().tobytes())


def check_same(stored: Params, own: Params) -> None:
    """Raise if two descriptions contradict each other. What only one of them knows is accepted."""
    for place, stored_names in stored["frames"].items():
        own_names = own["frames"].get(place, stored_names)
        # A single column cannot be mixed up with another, so its name does not matter.
        if own_names != stored_names and max(len(own_names), len(stored_names)) > 1:
            raise _other_data_error(f"the columns of {place}", stored_names, own_names)

    if stored["categories"] and own["categories"]:
        _check_same_encodings(stored["categories"], own["categories"], own["frames"].get("X"))
    if stored["classes"] and own["classes"]:
        _check_same_classes(stored["classes"], own["classes"])


def _check_same_encodings(stored: list[Any], own: list[Any], names: list[str] | None) -> None:
    if len(stored) != len(own):
        raise _other_data_error("the numbers of columns", len(stored), len(own))

    for name, in_file, in_net in zip(names or range(len(own)), stored, own, strict=True):
        if in_file != in_net:
            are_categories = isinstance(in_file, list) and isinstance(in_net, list)
            subject = "categories" if are_categories else "conversions to numbers"
            raise _other_data_error(f"the {subject} of the column {name!r}", in_file, in_net)


def _check_same_classes(stored: list[Any], own: list[Any]) -> None:
    # A net that was built without y numbers its classes, and a number is not mistaken for a name.
    are_numbered = list(range(len(own))) in (stored, own)
    are_named = isinstance(stored[0], str) or isinstance(own[0], str)
    if stored != own and not (are_numbered and are_named):
        raise _other_data_error("the classes", stored, own)


def _other_data_error(subject: str, stored: Any, own: Any) -> ValueError:
    start = 0
    if isinstance(stored, list) and isinstance(own, list):
        pairs = enumerate(zip(stored, own, strict=False))
        n_common = min(len(stored), len(own))
        first_difference = next((index for index, (a, b) in pairs if a != b), n_common)
        start = first_difference if first_difference >= MOST_SHOWN else 0
    return ValueError(
        f"The weights were trained on other data: {subject} are {_shown(stored, start)} in the "
        f"file, but {_shown(own, start)} in this net. Call initialize(X, y) with the data of that "
        "training, or use save_state and load_state, which restore these too. To reuse weights "
        "for other data, use save_weights and load_weights of module_."
    )


def _shown(value: object, start: int) -> str:
    """Write a value for a message. Of a long list, only a few items from `start` on are shown."""
    if not isinstance(value, list):
        return "none" if value is None else repr(value)
    end = start + MOST_SHOWN
    items = [repr(item) for item in value[start:end]]
    if start > 0:
        items.insert(0, "...")
    if end < len(value):
        items.append("...")
    return f"[{', '.join(items)}]"
