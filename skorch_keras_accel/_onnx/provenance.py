"""`Provenance`: what earlier steps did to some data, as far as a later step must know it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Provenance:
    """What has happened to the columns of a `Flow`."""

    #: Whether an imputer has just replaced each missing text.
    is_imputed: bool = False
    #: The positions of the columns whose last digits may differ from scikit-learn's.
    approximate_columns: frozenset[int] = frozenset()

    def select(self, positions: Sequence[int]) -> "Provenance":
        """Return the provenance of the columns at some positions."""
        approximate = frozenset(
            new for new, old in enumerate(positions) if old in self.approximate_columns
        )
        return Provenance(is_imputed=self.is_imputed, approximate_columns=approximate)

    def margin(self, column: int, thresholds: np.ndarray, dtype: np.dtype) -> float:
        """Return how far to move a column's sorted thresholds, so that rounding crosses none.

        A threshold that is a quantile is often a value that many rows have. Those rows must stay
        on their side of it if the graph computes that value a rounding higher or lower.
        """
        if column not in self.approximate_columns:
            return 0.0
        rounding = 1e-12 if dtype == np.float64 else 2e-6
        largest_error = rounding * abs(thresholds).max(initial=0)
        narrowest_gap = np.diff(thresholds).min(initial=np.inf)
        return min(largest_error, 1e-3 * narrowest_gap)
