"""What a net shows of itself: epochs to the accelerator's trackers, and its view in a notebook."""

import html
import warnings
from collections.abc import Callable
from typing import Any

import torch
from sklearn.utils import estimator_html_repr

from .._history import Figures, figures
from ..callbacks.plot import LivePlot
from .saving import MACHINERY, Saving


class Reporting(Saving):
    """Reports each epoch once all callbacks have added their scores."""

    #: In a worker: sends the history to the calling process, where trackers and plots are.
    _relay: Callable[[list[dict[str, Any]]], Any] | None = None

    def notify(self, method_name: str, **cb_kwargs: Any) -> None:
        """Call a hook on the net and on each callback."""
        if method_name == "on_train_begin":
            self._check_trackers()
        if method_name != "on_epoch_end":
            return super().notify(method_name, **cb_kwargs)
        try:
            super().notify(method_name, **cb_kwargs)
        except KeyboardInterrupt:  # As from early stopping, whose last epoch counts too.
            self._report()
            raise
        self._report()

    def _callbacks_for(self, method_name: str) -> list[Any]:
        callbacks = super()._callbacks_for(method_name)
        if self._relay is None:
            return callbacks
        return [each for each in callbacks if not isinstance(each[1], LivePlot)]

    def _report(self) -> None:
        if self._relay is not None:
            self._relay(self.history)
        elif self.accelerator is not None:
            self._track(figures(self.history[-1]))

    def _track(self, epoch: Figures) -> None:
        if getattr(self.accelerator, "trackers", None):
            values = {key: value for key, value in epoch.items() if key != "epoch"}
            self.accelerator.log(values, step=int(epoch["epoch"]))

    def _check_trackers(self) -> None:
        accelerator = self.accelerator
        wanted = getattr(accelerator, "log_with", None)
        if wanted and accelerator.is_main_process and not accelerator.trackers:
            warnings.warn(
                "The accelerator has log_with, but its trackers are not started, so nothing is "
                "logged. Call accelerator.init_trackers(name) before fit.",
                stacklevel=2,
            )

    # scikit-learn's HTML view

    def _html_repr(self) -> str:
        facts = self._facts() if self.initialized_ else {}
        parts = (f"<b>{name}</b> {html.escape(value)}" for name, value in facts.items())
        return estimator_html_repr(self) + (f"<p>{' &middot; '.join(parts)}</p>" if facts else "")

    def _get_fitted_attr_html(self, doc_link: str = "") -> Any:
        """Return the rows under "Fitted attributes", which a pipeline's view has too."""
        rows = super()._get_fitted_attr_html(doc_link)
        for name in MACHINERY:
            rows.pop(name, None)
        for name, value in self._facts().items() if self.initialized_ else ():
            rows[name] = {"type_name": "", "value": _Text(value)}
        return rows

    def _facts(self) -> dict[str, str]:
        weights = self._weights()
        count, size = sum(each.numel() for each in weights), sum(each.nbytes for each in weights)
        dtypes = {str(each.dtype).removeprefix("torch.") for each in weights}
        precision = self.mixed_precision or self._defaults().get("mixed_precision", "no")
        mixed = "" if precision == "no" else f", mixed with {precision}"
        return {
            "Size": f"{count:,} weights, {_readable(size)}",
            "Device": str(self._resolve_device()),
            "Precision": " and ".join(sorted(dtypes)) + mixed,
        }

    def _weights(self) -> list[Any]:
        found = (param for _, param in self.get_all_learnable_params())
        return [each for each in found if not torch.nn.parameter.is_lazy(each)]


class _Text(str):
    """scikit-learn would cut a plain string down to nine characters."""

    __repr__ = str.__str__


def _readable(n_bytes: int) -> str:
    power = min((len(str(n_bytes)) - 1) // 3, 3)
    return f"{n_bytes / 1000**power:.4g} {('B', 'kB', 'MB', 'GB')[power]}"
