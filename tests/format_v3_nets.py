"""The nets whose files are in `format_v3/`. Running this file writes those; never do so again."""

import json
import pickle
from pathlib import Path

from skorch_keras_accel import TabularClassifier, TabularRegressor

import numpy as np
import pandas as pd

DIRECTORY = Path(__file__).parent / "format_v3"
ROWS = np.arange(30)
TABLE = pd.DataFrame(
    {
        "when": pd.date_range("2024-03-01", periods=30, freq="37h", tz="Europe/Paris"),
        "stay": pd.to_timedelta(ROWS % 7, "D"),
        "size": np.where(ROWS % 5, np.sin(ROWS), np.nan),
        "kind": ["a", "b", "c"] * 10,
        "empty": np.nan,
    }
)
# SGD does not amplify the differences in rounding between processors, as Adam would.
SETTINGS = {"optimizer": "sgd", "lr": 0.1, "batch_size": 8, "max_epochs": 2, "random_state": 0}
SETTINGS |= {"width": 4, "n_members": 2, "n_bins": 3, "embedding_size": 2, "dropout": 0}


def nets():
    """Return each unfitted net, its targets and the method that predicts."""
    return {
        "regressor": (TabularRegressor(**SETTINGS), np.cos(ROWS) + ROWS % 3, "predict"),
        "classifier": (TabularClassifier(**SETTINGS), ROWS % 3 == 0, "predict_proba"),
    }


if __name__ == "__main__":
    DIRECTORY.mkdir()
    expected = {}
    for name, (net, y, method) in nets().items():
        net.fit(TABLE, y).save_state(DIRECTORY / f"{name}.safetensors")
        (DIRECTORY / f"{name}.pickle").write_bytes(pickle.dumps(net))
        stored = getattr(net, method)(TABLE[:3]).tolist()
        expected[name] = [stored, getattr(net.partial_fit(TABLE, y), method)(TABLE[:3]).tolist()]
    (DIRECTORY / "expected.json").write_text(json.dumps(expected))
