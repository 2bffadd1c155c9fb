"""What a net shows of itself: epochs to the accelerator's trackers, and facts in a notebook."""

import html
import warnings

from accelerate import Accelerator
from sklearn.utils import estimator_html_repr

from .._storage.state import MACHINERY
from .._utils.history import Figures, figures
from .._utils.types import Params
from .adapter import ModelAdapter
from .settings import Settings


def check_trackers(accelerator: Accelerator | None) -> None:
    is_wanted = accelerator and accelerator.log_with and accelerator.is_main_process
    if accelerator and is_wanted and not accelerator.trackers:
        warnings.warn(
            "The accelerator has log_with, but its trackers are not started, so nothing is "
            "logged. Call accelerator.init_trackers(name) before fit.",
            stacklevel=2,
        )


def report_epoch(adapter: ModelAdapter) -> None:
    """Send the last epoch to the trackers or, in a worker, to the process that has them."""
    if adapter.state.relay is not None:
        adapter.state.relay(adapter.net.history)
    elif adapter.net.accelerator is not None:
        track(adapter.net.accelerator, figures(adapter.net.history[-1]))


def track(accelerator: Accelerator | None, epoch: Figures) -> None:
    if accelerator is not None and accelerator.trackers:
        values = {key: value for key, value in epoch.items() if key != "epoch"}
        accelerator.log(values, step=int(epoch["epoch"]))


def html_view(adapter: ModelAdapter) -> str:
    """Return scikit-learn's diagram of a net, with a line of facts below it."""
    parts = [f"<b>{name}</b> {html.escape(value)}" for name, value in _facts(adapter).items()]
    line = f"<p>{' &middot; '.join(parts)}</p>" if parts else ""
    return estimator_html_repr(adapter.net) + line


def fitted_rows(adapter: ModelAdapter, rows: Params) -> Params:
    """Edit scikit-learn's rows under "Fitted attributes", which a pipeline's view has too."""
    for name in MACHINERY:
        rows.pop(name, None)
    for name, value in _facts(adapter).items():
        rows[name] = {"type_name": "", "value": _WholeText(value)}
    return rows


def _facts(adapter: ModelAdapter) -> dict[str, str]:
    """Describe the size, device and precision of a fitted net."""
    if not adapter.net.initialized_:
        return {}
    weights, settings = adapter.weights(), Settings(adapter)
    count, size = sum(each.numel() for each in weights), sum(each.nbytes for each in weights)
    power = min((len(str(size)) - 1) // 3, 3)
    dtypes = {str(each.dtype).removeprefix("torch.") for each in weights}
    precision = adapter.net.mixed_precision or settings.defaults().get("mixed_precision", "no")
    mixed = "" if precision == "no" else f", mixed with {precision}"
    facts = {
        "Size": f"{count:,} weights, {size / 1000**power:.4g} {('B', 'kB', 'MB', 'GB')[power]}",
        "Device": str(settings.device()),
        "Precision": " and ".join(sorted(dtypes)) + mixed,
    }
    return adapter.describe(facts)


class _WholeText(str):
    """Text for scikit-learn's HTML view, which would cut a plain string to nine characters."""

    __repr__ = str.__str__
