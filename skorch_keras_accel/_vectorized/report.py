"""What a user sees of `vectorized`: a progress bar, and which nets were stacked."""

from collections import Counter
from typing import Any

from tqdm.auto import tqdm


class _Bar(tqdm):
    monitor_interval = 0  # Else tqdm starts a thread that it never ends.


class Report:
    """What became of the fits inside one `with vectorized()`.

    Attributes
    ----------
    stacked : int
        How many nets trained in a stack.
    unstacked : collections.Counter
        How many did not, by reason.
    other_tasks : int
        How many of joblib's tasks trained no Keras net.
    """

    def __init__(self) -> None:
        self.stacked = self.other_tasks = 0
        self.unstacked: Counter[str] = Counter()

    def __repr__(self) -> str:
        lines = [f"{self.stacked} stacked"]
        lines += [f"{n} alone, because {reason}" for reason, n in self.unstacked.most_common()]
        if self.other_tasks:
            lines.append(f"{self.other_tasks} without a Keras net")
        return "\n".join(lines)


class Progress:
    """One bar for all fits, which appears with the first."""

    def __init__(self, is_shown: bool) -> None:
        self.is_shown = is_shown
        self.bar: Any = None

    def advance(self, new_fits: int, progress: float) -> None:
        if not self.is_shown:
            return
        if self.bar is None:
            layout = "{l_bar}{bar}| {n:.0f}/{total} fits [{elapsed}<{remaining}]"
            self.bar = _Bar(total=new_fits, bar_format=layout, miniters=0)
        else:
            self.bar.total += new_fits
        self.bar.n = min(round(self.bar.n + progress, 9), self.bar.total)
        self.bar.update(0)

    def close(self) -> None:
        if self.bar is not None:
            self.bar.n = round(self.bar.n)
            self.bar.close()
            self.bar = None
