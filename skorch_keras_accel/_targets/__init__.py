"""What a net learns to predict: how the user's y becomes the target of the loss, and back."""

from dataclasses import fields
from typing import Any

from .base import Targets
from .labels import Labels
from .values import BaseRegression, Reconstruction, Regression, Values
from .wide import WideRegression

#: The name under which each class is stored. Users' files hold these names, and the names of the
#: classes' fields, so neither may change.
KINDS: dict[str, type[Targets]] = {
    "values": Values,
    "regression": Regression,
    "reconstruction": Reconstruction,
    "labels": Labels,
    "wide": WideRegression,
}


def to_plain(targets: Targets) -> dict[str, Any]:
    """Return the form in which targets are stored: their kind and their fields."""
    kind = next(name for name, cls in KINDS.items() if type(targets) is cls)
    plain = {"kind": kind}
    for field in fields(targets):  # type: ignore[arg-type]
        if field.init:
            plain[field.name] = getattr(targets, field.name)
    return plain


def from_plain(plain: dict[str, Any]) -> Targets:
    """Rebuild the targets that `to_plain` was given."""
    arguments = dict(plain)
    cls = KINDS[arguments.pop("kind")]
    return cls(**arguments)
