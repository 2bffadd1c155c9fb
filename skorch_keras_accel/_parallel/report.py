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

    def __init__(self, progress: bool) -> None:
        self.stacked = self.other_tasks = 0
        self.unstacked: Counter[str] = Counter()
        self._progress = progress
        self._bar: Any = None

    def count(self, reason: str | None) -> None:
        if reason is None:
            self.stacked += 1
        else:
            self.unstacked[reason] += 1

    def advance(self, new_fits: int, progress: float) -> None:
        if not self._progress:
            return
        if self._bar is None:
            layout = "{l_bar}{bar}| {n:.0f}/{total} fits [{elapsed}<{remaining}]"
            self._bar = _Bar(total=new_fits, bar_format=layout, miniters=0)
        else:
            self._bar.total += new_fits
        self._bar.n = min(round(self._bar.n + progress, 9), self._bar.total)
        self._bar.update(0)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.n = round(self._bar.n)
            self._bar.close()
            self._bar = None

    def __repr__(self) -> str:
        lines = [f"{self.stacked} stacked"]
        lines += [f"{n} alone, because {reason}" for reason, n in self.unstacked.most_common()]
        if self.other_tasks:
            lines.append(f"{self.other_tasks} without a Keras net")
        return "\n".join(lines)
