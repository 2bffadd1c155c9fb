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
    """

    # It goes last, so that it sees every score.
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
        if self.keys is not None and not (isinstance(self.keys, list | tuple) and self.keys):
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
        self._display_id_, self._due_ = uuid.uuid4().hex, -math.inf
        if in_notebook():  # Takes its place now, so as not to come between the lines of the log.
            _show({"text/plain": ""}, self._display_id_, update=False)
        if (path := self._file()) is not None:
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
        return assumed.harmless(only_logs=True, stays_with_caller=True, affects_result=False)

    def _file(self) -> Path | None:
        return None if self.path is None and in_notebook() else Path(self.path or DEFAULT_FILE)

    def _draw(self, history: Iterable[dict[str, Any]]) -> None:
        if not (curves := _curves(history, self.keys)):
            return
        figure = _figure(curves)
        if (path := self._file()) is not None:
            with replacing(path) as temporary:
                figure.savefig(temporary, format=path.suffix[1:])
        if in_notebook():
            figure.savefig(png := io.BytesIO(), format="png")
            picture = {"image/png": base64.b64encode(png.getvalue()).decode()}
            _show(picture, self._display_id_, update=True)


#: For each key, its value by epoch.
Curves = dict[str, dict[float, float]]


def _curves(history: Iterable[dict[str, Any]], keys: Sequence[str] | None) -> Curves:
    found: Curves = {}
    for row in map(figures, history):
        for key in [key for key in row if key != "epoch"]:
            found.setdefault(key, {})[row["epoch"]] = row[key]
    if keys is None or not found:
        return {key: curve for key, curve in found.items() if key != "dur"}
    if missing := [key for key in keys if key not in found]:
        raise ValueError(f"LivePlot cannot draw {missing}: the history has {sorted(found)}.")
    return {key: found[key] for key in keys}


def _figure(curves: Curves) -> Any:
    from matplotlib.figure import Figure  # Not pyplot, which would keep every figure alive.

    panels: dict[str, list[str]] = {}
    for key in sorted(curves, key=lambda key: (not key.endswith("loss"), key)):
        panels.setdefault(key.removeprefix("train_").removeprefix("valid_"), []).append(key)
    columns, rows = min(len(panels), PANELS_PER_ROW), math.ceil(len(panels) / PANELS_PER_ROW)
    figure = Figure((4 * columns, 3 * rows), dpi=90, layout="constrained")
    for place, (title, keys) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(rows, columns, place, title=title, xlabel="epoch")
        for key in keys:
            color = "C1" if key.startswith("valid_") else "C0"
            axes.plot(*zip(*curves[key].items(), strict=True), ".-", color=color, label=key)
        axes.locator_params("x", integer=True, min_n_ticks=1)
        axes.grid(alpha=0.3)
        axes.legend()
    return figure


def _show(data: dict[str, str], display_id: str, update: bool) -> None:
    from IPython.display import display

    display(data, raw=True, display_id=display_id, update=update)
