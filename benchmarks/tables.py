"""Compares our estimators for tables with gradient boosting and with the `tabm` package.

    python benchmarks/tables.py [table ...] [--seeds 3] [--jobs 2]

Each seed splits a table into three quarters to fit and a quarter to test. The error is the log loss
or the RMSE, averaged over the seeds. Our estimators and boosting get no argument but the seed. Each
fit has one thread, and the three fits of a split follow one another in one process. The
times are those of the last seed.
"""

import argparse
import time

from skorch_keras_accel import TabularClassifier, TabularRegressor

import numpy as np
import pandas as pd
import torch
from joblib import Parallel, delayed
from public_tables import SOURCES, for_other_libraries, load
from scipy.stats import gmean
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.metrics import log_loss, root_mean_squared_error
from sklearn.model_selection import train_test_split
from tabm_loop import TabM
from threadpoolctl import threadpool_limits


def compare(name, seed):
    """Return the errors and the times of the three models on one split of a table."""
    torch.set_num_threads(1)
    is_classification = SOURCES[name].is_classification
    raw, y = load(name)
    prepared = for_other_libraries(raw)
    train, test = train_test_split(
        np.arange(len(y)), random_state=seed, stratify=y if is_classification else None
    )
    result = {"table": name, "seed": seed, "rows": len(y)}

    def measure(label, model, table):
        start = time.perf_counter()
        with threadpool_limits(1):
            model.fit(table.iloc[train], y[train])
        result[f"{label} s"] = time.perf_counter() - start
        if is_classification:
            result[label] = log_loss(y[test], model.predict_proba(table.iloc[test]))
        else:
            result[label] = root_mean_squared_error(y[test], model.predict(table.iloc[test]))

    boosting = (
        HistGradientBoostingClassifier if is_classification else HistGradientBoostingRegressor
    )
    measure("boosting", boosting(random_state=seed), prepared)

    ours = (TabularClassifier if is_classification else TabularRegressor)(random_state=seed)
    measure("ours", ours, raw)

    n_valid = sum(ours.history[-1, "batches", :, "valid_batch_size"])
    peer = TabM(ours.get_params(), is_classification=is_classification, n_valid=n_valid)
    measure("tabm", peer, prepared)

    # The means include validation, and our first epoch, in which the step is recorded.
    result["epoch ratio"] = np.mean(ours.history[:, "dur"]) / np.mean(peer.epoch_seconds)
    print(result, flush=True)
    return result


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", default=list(SOURCES))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--jobs", type=int, default=2)
    args = parser.parse_args()

    # The largest tables start first, so that the jobs end at about the same time.
    splits = [(name, seed) for seed in range(args.seeds) for name in reversed(args.tables)]
    results = pd.DataFrame(Parallel(args.jobs)(delayed(compare)(*split) for split in splits))

    by_table = results.drop(columns="seed").groupby("table")
    errors = by_table[["boosting", "ours", "tabm"]].mean()
    summary = by_table.last().sort_values("rows")
    summary["boosting"] = errors["boosting"]
    for label in ("ours", "tabm"):
        summary[label] = errors[label] / errors["boosting"]
    print("\nThe errors of the nets are relative to boosting's, and our epoch to one of tabm.")
    print(summary.round(3).to_string())
    for column in ("ours", "tabm", "epoch ratio"):
        ratios = summary[column]
        print(f"{column}: geometric mean {gmean(ratios):.3f}, most {ratios.max():.3f}")


if __name__ == "__main__":
    main()
