"""`LivePlot`: the curves of a fit, as they grow."""

import base64
import importlib.util
import io
import math
import time
import uuid
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Self

from skorch import NeuralNet

from .._callbacks.traits import OwnCallback, Traits
from .._utils.files import PathLike, replacing
from .._utils.history import figures
from .._utils.screen import in_notebook

DEFAULT_FILE = "live_plot.png"
FORMATS = (".png", ".svg", ".pdf")
PANELS_PER_ROW = 3


class LivePlot(OwnCallback):
    """Draw the loss and the metrics of each epoch: under the cell in a notebook, else to a file.

    The training and the validation curve of a metric share a panel. It needs matplotlib.

    Parameters
    ----------
    keys : list of str or None, default=None
        The entries of `history` to draw. None takes all losses and scores.
    path : str, path-like or None, default=None
        A PNG, SVG or PDF file to keep up to date. None writes no file in a notebook, and
        "live_plot.png" elsewhere.
    interval : float, default=1.0
        The fewest seconds between two drawings. The end of a fit is always drawn.

    Notes
    -----
    With several processes, only one draws. In a search each fit draws its own picture, and all
    write the same file.
    """

    # This callback runs after the others, so that it sees every score.
    _order = 1

    def __init__(
        self, keys: Sequence[str] | None = None, path: PathLike | None = None, interval: float = 1.0
    ) -> None:
        self.keys = keys
        self.path = path
        self.interval = interval

    def initialize(self) -> Self:
        """Check the parameters, and that matplotlib is installed.

        Returns
        -------
        self : LivePlot
            This callback.
        """
        if importlib.util.find_spec("matplotlib") is None:
            raise ImportError("LivePlot needs matplotlib. Install it with pip install matplotlib.")

        has_keys = isinstance(self.keys, list | tuple) and len(self.keys) > 0
        if self.keys is not None and not has_keys:
            raise ValueError(f"LivePlot's keys must be a list of names or None, got {self.keys!r}.")
        if self.path is not None and Path(self.path).suffix not in FORMATS:
            raise ValueError(f"LivePlot's path must end in one of {FORMATS}, got {self.path!r}.")
        if not isinstance(self.interval, int | float) or not self.interval >= 0:
            raise ValueError(f"LivePlot's interval must be 0 or more, got {self.interval!r}.")
        return self

    def state_dict(self) -> dict[str, Any]:
        """Return the state to save with the net.

        Returns
        -------
        state : dict
            An empty dict, because a resumed fit has a cell of its own to draw in.
        """
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Do nothing, because the plot is drawn from the net's history alone.

        Parameters
        ----------
        state : dict
            What `state_dict` returned.
        """

    def on_train_begin(self, net: NeuralNet, **kwargs: object) -> None:
        """Reserve the plot's place in a notebook, and create the folder of its file.

        Parameters
        ----------
        net : skorch.NeuralNet
            The net that is training.
        **kwargs : dict
            The hook's other arguments, which are ignored.
        """
        self._display_id_ = uuid.uuid4().hex
        self._due_ = -math.inf

        # The plot takes its place now, so that it does not come between the lines of the log.
        if in_notebook():
            _show({"text/plain": ""}, self._display_id_, update=False)

        path = self._file()
        if path is not None:
            path.parent.mkdir(parents=True, exist_ok=True)

    def on_epoch_end(self, net: NeuralNet, **kwargs: object) -> None:
        """Draw the curves, unless the last drawing is less than `interval` seconds old.

        Parameters
        ----------
        net : skorch.NeuralNet
            The net that is training.
        **kwargs : dict
            The hook's other arguments, which are ignored.
        """
        if time.monotonic() >= self._due_:
            self._draw(net.history)
            self._due_ = time.monotonic() + self.interval

    def on_train_end(self, net: NeuralNet, **kwargs: object) -> None:
        """Draw the final curves.

        Parameters
        ----------
        net : skorch.NeuralNet
            The net that is training.
        **kwargs : dict
            The hook's other arguments, which are ignored.
        """
        self._draw(net.history)

    def _traits(self, assumed: Traits) -> Traits:
        return assumed.leaving_model_alone(
            steers_training=False, only_logs=True, stays_with_caller=True, affects_result=False
        )

    def _file(self) -> Path | None:
        if self.path is not None:
            return Path(self.path)
        return None if in_notebook() else Path(DEFAULT_FILE)

    def _draw(self, history: Iterable[dict[str, Any]]) -> None:
        curves = _curves(history, self.keys)
        if not curves:
            return
        figure = _figure(curves)

        path = self._file()
        if path is not None:
            with replacing(path) as temporary:
                figure.savefig(temporary, format=path.suffix.removeprefix("."))

        if in_notebook():
            png = io.BytesIO()
            figure.savefig(png, format="png")
            picture = {"image/png": base64.b64encode(png.getvalue()).decode()}
            _show(picture, self._display_id_, update=True)


#: For each key of the history, its value by epoch.
Curves = dict[str, dict[float, float]]


def _curves(history: Iterable[dict[str, Any]], keys: Sequence[str] | None) -> Curves:
    """Return the curves of the given keys, or of all losses and scores."""
    curves: Curves = {}
    for epoch in history:
        measurements = figures(epoch)
        for key, value in measurements.items():
            if key != "epoch":
                curves.setdefault(key, {})[measurements["epoch"]] = value

    if keys is None or not curves:
        return {key: curve for key, curve in curves.items() if key != "dur"}

    missing = [key for key in keys if key not in curves]
    if missing:
        raise ValueError(f"LivePlot cannot draw {missing}: the history has {sorted(curves)}.")
    return {key: curves[key] for key in keys}


def _panels(keys: Iterable[str]) -> dict[str, list[str]]:
    """Group the keys by the metric that they measure, with the losses first."""
    panels: dict[str, list[str]] = {}
    for key in sorted(keys, key=lambda key: (not key.endswith("loss"), key)):
        metric = key.removeprefix("train_").removeprefix("valid_")
        panels.setdefault(metric, []).append(key)
    return panels


def _figure(curves: Curves) -> Any:
    # A figure of pyplot's would be kept alive for ever.
    from matplotlib.figure import Figure

    panels = _panels(curves)
    n_columns = min(len(panels), PANELS_PER_ROW)
    n_rows = math.ceil(len(panels) / PANELS_PER_ROW)
    figure = Figure(figsize=(4 * n_columns, 3 * n_rows), dpi=90, layout="constrained")

    for position, (metric, keys) in enumerate(panels.items(), start=1):
        axes = figure.add_subplot(n_rows, n_columns, position, title=metric, xlabel="epoch")
        for key in keys:
            epochs = list(curves[key])
            values = list(curves[key].values())
            color = "C1" if key.startswith("valid_") else "C0"
            axes.plot(epochs, values, ".-", color=color, label=key)
        axes.locator_params("x", integer=True, min_n_ticks=1)
        axes.grid(alpha=0.3)
        axes.legend()
    return figure


def _show(data: dict[str, str], display_id: str, *, update: bool) -> None:
    from IPython.display import display

    display(data, raw=True, display_id=display_id, update=update)
