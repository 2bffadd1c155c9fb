"""Peak memory above an idle interpreter: FSDP, offloaded prediction, and many classes.

Each figure comes from new processes, and is the peak resident size that Linux reports for them.
"""

import multiprocessing
import re
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from skorch_keras_accel import KerasClassifier

import keras
import numpy as np
import torch
from skorch.callbacks import Callback

WIDTH = 2048
X, y = np.random.default_rng(0).normal(size=(64, WIDTH)).astype("float32"), np.arange(64) % 10


def megabytes(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 976.5625


def build(depth):
    hidden = [keras.layers.Dense(WIDTH, "tanh") for _ in range(depth)]
    return keras.Sequential([keras.Input((WIDTH,)), *hidden, keras.layers.Dense(10, "softmax")])


def in_new_process(function, *args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def idle():
    return megabytes("VmRSS")


class Peak(Callback):
    """Notes the highest peak of any worker: in the epochs, and since it started."""

    def on_train_begin(self, net, **_):
        self.before = megabytes("VmHWM")
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.

    def on_batch_end(self, net, **_):
        self.in_epochs = megabytes("VmHWM")

    def on_train_end(self, net, **_):
        found = [None, None]
        own = self.in_epochs, max(self.before, megabytes("VmHWM"))
        torch.distributed.all_gather_object(found, own)
        net.history.record("peaks", np.max(found, 0).tolist())


def train(distribution):
    options = {"batch_size": 16, "max_epochs": 2, "lr": 1e-5, "random_state": 0, "verbose": 0}
    net = KerasClassifier(build, module__depth=25, distribution=distribution, **options)
    net.set_params(num_processes=2, device="cpu", callbacks=[Peak()]).fit(X, y)
    size = 4e-6 * net.module_.count_params()
    return size, np.array(net.history[-1, "peaks"]), net.history[-1, "train_loss"]


def save(path):
    (model := build(64)).save(path)
    return 4e-6 * model.count_params(), model.predict(X, batch_size=128, verbose=0)


def predict(path, options):
    found = KerasClassifier.from_keras(path, device="cpu", **options).forward(X).numpy()
    return found, megabytes("VmHWM")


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
    return megabytes("VmHWM")


def main():
    base = in_new_process(idle)
    print(f"Idle interpreter: {base:.0f} MB")
    for stage in ("fit", "predict"):
        peak = in_new_process(many_classes, stage)
        print(f"5,000 classes, {stage}: {peak - base:.0f} MB, or {peak:.0f} MB in all")
    runs = {name: in_new_process(train, name) for name in (None, "fsdp")}
    for name, (size, peaks, loss) in runs.items():
        (epochs, whole), ratios = peaks - base, (peaks - base) / (runs[None][1] - base)
        print(
            f"{name or 'data-parallel':14} model {size:.0f} MB, loss {loss:.6f}: {epochs:.0f} MB "
            f"in the epochs ({ratios[0]:.2f}), {whole:.0f} MB with start and end ({ratios[1]:.2f})"
        )
    with tempfile.TemporaryDirectory() as folder:
        size, expected = in_new_process(save, path := Path(folder, "model.keras"))
        quarter = {"max_memory": int(size * 1e6 / 4), "offload_folder": folder}
        for name, options in {"in memory": {}, "offloaded": quarter}.items():
            found, peak = in_new_process(predict, path, options)
            print(
                f"{name:14} model {size:.0f} MB: {peak - base:.0f} MB ({(peak - base) / size:.2f} "
                f"of it), at most {np.abs(found - expected).max():.1e} from Keras's values"
            )


if __name__ == "__main__":
    main()
