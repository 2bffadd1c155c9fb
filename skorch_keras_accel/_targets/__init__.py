"""What a net learns to predict: how the user's y becomes the target of the loss, and back."""

from dataclasses import fields
from typing import Any

from .labels import Labels
from .values import Reconstruction, Regression, Targets, Values
from .wide import WideRegression

#: The name under which each class is stored. Stored files depend on these names.
KINDS = {cls.__name__.lower(): cls for cls in (Values, Regression, Reconstruction, Labels)}
KINDS["wide"] = WideRegression


def to_plain(targets: Targets) -> dict[str, Any]:
    kind = next(name for name, cls in KINDS.items() if type(targets) is cls)
    return {"kind": kind, **{each.name: getattr(targets, each.name) for each in fields(targets)}}  # type: ignore[arg-type]


def from_plain(plain: dict[str, Any]) -> Targets:
    plain = dict(plain)
    return KINDS[plain.pop("kind")](**plain)
