"""What a user sees of `vectorized`: a progress bar, and which nets were stacked."""

import sys
from collections import Counter

from tqdm.auto import tqdm

from ..._utils.screen import has_screen


class _Bar(tqdm):
    monitor_interval = 0  # Otherwise tqdm starts a thread that it never ends.


class Report:
    """How many nets stacked inside one `with vectorized()`, and why the others did not.

    `vectorized` yields the report and fills it in as the fits end. Printing it gives one line for
    each outcome.

    Attributes
    ----------
    stacked : int
        How many nets trained in a stack.
    unstacked : collections.Counter of str
        How many nets trained alone, for each reason.
    other_tasks : int
        How many of joblib's tasks trained no Keras net.

    See Also
    --------
    vectorized : The context manager that yields a report.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from sklearn.dummy import DummyClassifier
    >>> from sklearn.model_selection import cross_val_score
    >>> from skorch_keras_accel import vectorized
    >>> with vectorized(progress=False) as report:
    ...     scores = cross_val_score(DummyClassifier(), *load_iris(return_X_y=True))
    >>> report
    0 stacked
    5 without a Keras net
    """

    def __init__(self) -> None:
        self.stacked = 0
        self.unstacked: Counter[str] = Counter()
        self.other_tasks = 0

    def __repr__(self) -> str:
        lines = [f"{self.stacked} stacked"]
        for reason, n_nets in self.unstacked.most_common():
            lines.append(f"{n_nets} alone, because {reason}")
        if self.other_tasks:
            lines.append(f"{self.other_tasks} without a Keras net")
        return "\n".join(lines)


class Progress:
    """One progress bar for all fits. It appears when the first net reports progress.

    A file or a pipe gets the bar only once a net that is not silent has trained.
    """

    def __init__(self, *, is_shown: bool) -> None:
        self.is_shown = is_shown
        self.has_verbose_net = False
        self.bar: _Bar | None = None

    def advance(self, *, new_fits: int, done_fits: float) -> None:
        """Add `new_fits` to the total, and `done_fits`, which may be a fraction, to the count."""
        if not self.is_shown:
            return
        if not (self.has_verbose_net or has_screen(sys.stderr)):
            return

        if self.bar is None:
            layout = "{l_bar}{bar}| {n:.0f}/{total} fits [{elapsed}<{remaining}]"
            self.bar = _Bar(total=new_fits, bar_format=layout, miniters=0)
        else:
            self.bar.total += new_fits

        # Rounding lets the fractions of a fit add up to exactly one.
        self.bar.n = min(round(self.bar.n + done_fits, 9), self.bar.total)
        self.bar.update(0)

    def close(self) -> None:
        if self.bar is not None:
            self.bar.n = round(self.bar.n)
            self.bar.close()
            self.bar = None
