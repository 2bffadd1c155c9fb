"""The facts about a fitted net that scikit-learn's HTML view shows in a notebook."""

import html

from .._storage.state import MACHINERY
from .._utils.types import Params
from .settings import Settings

#: Text by the name of what it describes.
Facts = dict[str, str]

UNITS = ("B", "kB", "MB", "GB")


def facts_of(settings: Settings) -> Facts:
    """Describe the size, the device and the precision of a fitted model."""
    weights = settings.model.weights()
    n_values = sum(weight.numel() for weight in weights)
    n_bytes = sum(weight.nbytes for weight in weights)
    power = min((len(str(n_bytes)) - 1) // 3, len(UNITS) - 1)

    dtypes = {str(weight.dtype).removeprefix("torch.") for weight in weights}
    precision = " and ".join(sorted(dtypes))
    mixed = settings.mixed_precision or settings.defaults().get("mixed_precision", "no")
    if mixed != "no":
        precision += f", mixed with {mixed}"

    return {
        "Size": f"{n_values:,} weights, {n_bytes / 1000**power:.4g} {UNITS[power]}",
        "Device": str(settings.device()),
        "Precision": precision,
    }


def as_html_line(facts: Facts) -> str:
    """Return the line that goes below scikit-learn's diagram."""
    parts = [f"<b>{name}</b> {html.escape(value)}" for name, value in facts.items()]
    return f"<p>{' &middot; '.join(parts)}</p>" if parts else ""


def with_facts(rows: Params, facts: Facts) -> Params:
    """Edit scikit-learn's rows under "Fitted attributes", which a pipeline's view has too."""
    for name in MACHINERY:
        rows.pop(name, None)
    for name, value in facts.items():
        rows[name] = {"type_name": "", "value": _WholeText(value)}
    return rows


class _WholeText(str):
    """Text for scikit-learn's HTML view, which would cut a plain string to nine characters."""

    __repr__ = str.__str__
