"""A table with a column of each kind, and estimators that are small enough to fit it quickly."""

from skorch_keras_accel import TabularClassifier, TabularRegressor

import numpy as np
import pandas as pd

SMALL = {"width": 16, "n_members": 3, "n_bins": 6, "embedding_size": 4, "random_state": 0}
SMALL |= {"lr": 0.02, "batch_size": 32, "max_epochs": 4}


def table_regressor(**params):
    return TabularRegressor(**SMALL | params)


def table_classifier(**params):
    return TabularClassifier(**SMALL | params)


def rides(n_rows=200, seed=0):
    """Return a table of rides, and their fares, which have noise with a deviation of 0.3."""
    rng = np.random.default_rng(seed)
    start = pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(90 * 24, size=n_rows), "h")
    table = pd.DataFrame(
        {
            "start": start,
            "distance": rng.lognormal(0, 2, n_rows),
            "zone": rng.choice(["north", "south", "airport"], n_rows),
            "is_shared": rng.random(n_rows) < 0.5,
            "tip": np.where(rng.random(n_rows) < 0.3, np.nan, rng.normal(size=n_rows)),
            "vendor": 1,
        }
    )
    fares = (
        np.log(table["distance"])
        + 2 * (table["zone"] == "airport")
        + 2 * (start.hour > 17)
        + 2 * table["tip"].isna()
        - table["is_shared"]
    )
    return table, fares.to_numpy() + rng.normal(0, 0.3, n_rows)
