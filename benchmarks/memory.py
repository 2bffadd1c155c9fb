"""Peak memory above an idle interpreter's: sharded fits, searches, loading, and many classes.

    python benchmarks/memory.py [part ...]

Each figure comes from new processes. It is the anonymous and shared memory of the highest one,
which is what the system cannot drop at will. All parts together need about 16 GB of RAM.
"""

import argparse
import tempfile
from pathlib import Path

from skorch_keras_accel import KerasClassifier

import keras
import numpy as np
import sharding
import sharing
from peaks import held_megabytes, watched


def save(path):
    """Save a model. Return the size of its weights in MB, and its predictions."""
    model = sharding.build(sharding.DEPTH)
    model.save(path)
    return 4e-6 * model.count_params(), model.predict(sharding.X, batch_size=128, verbose=0)


def predict(path, options):
    return KerasClassifier.from_keras(path, device="cpu", **options).forward(sharding.X).numpy()


def report_offloading(idle):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.keras")
        (size, expected), _ = watched(save, path)
        quarter = {"max_memory": int(size * 1e6 / 4), "offload_folder": folder}
        found, peaks = watched(predict, path, quarter)
    print(
        f"from_keras with max_memory at a quarter of {size:.0f} MB: {max(peaks) - idle:.0f} MB, "
        f"at most {np.abs(found - expected).max():.1e} from Keras's values"
    )


def many_classes(stage):
    def small(input_shape, n_outputs):
        layers = keras.layers.Dense(16, "relu"), keras.layers.Dense(n_outputs, "softmax")
        return keras.Sequential([keras.Input(input_shape), *layers])

    X, y = np.random.default_rng(0).normal(size=(100_000, 3)), np.arange(100_000) % 5000
    net = KerasClassifier(small, "categorical_crossentropy", max_epochs=1, device="cpu", verbose=0)
    if stage == "fit":
        net.fit(X, y)
    else:
        net.initialize(X, y).predict(X)


def report_many_classes(idle):
    for stage in ("fit", "predict"):
        _, peaks = watched(many_classes, stage)
        print(f"5,000 classes, {stage}: {max(peaks) - idle:.0f} MB")


PARTS = {
    "sharding": sharding.report_all,
    "sharing": sharing.report_all,
    "offloading": report_offloading,
    "classes": report_many_classes,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", default=list(PARTS), help=", ".join(PARTS))
    parts = parser.parse_args().parts

    idle, _ = watched(held_megabytes)
    print(f"Idle interpreter: {idle:.0f} MB")
    for part in parts:
        PARTS[part](idle)


if __name__ == "__main__":
    main()
