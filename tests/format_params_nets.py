"""The net whose `save_params` files are in `format_params/`. Never write those again.

`python format_params_nets.py <name>` wrote each: "plain" with release 0.1.0, and "described" with
the first version whose files describe the data.
"""

import json
import sys
from pathlib import Path

from skorch_keras_accel import KerasClassifier

import keras
import numpy as np
import pandas as pd

DIRECTORY = Path(__file__).parent / "format_params"
ROWS = np.arange(30)
FRAME = pd.DataFrame({"sine": np.sin(ROWS), "cosine": np.cos(ROWS)})
LABELS = np.array(["a", "b", "c"])[ROWS % 3]


def build(input_shape, n_outputs):
    layers = [keras.layers.Normalization(), keras.layers.Dense(n_outputs)]
    return keras.Sequential([keras.Input(input_shape), *layers])


def net(random_state):
    return KerasClassifier(build, lr=0.1, max_epochs=2, random_state=random_state, verbose=0)


if __name__ == "__main__":
    DIRECTORY.mkdir(exist_ok=True)
    fitted = net(random_state=0).fit(FRAME, LABELS)
    fitted.save_params(f_params=DIRECTORY / f"{sys.argv[1]}.pt")
    probabilities = fitted.predict_proba(FRAME[:3]).tolist()
    (DIRECTORY / f"{sys.argv[1]}.json").write_text(json.dumps(probabilities))
