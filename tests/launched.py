"""Fits that a launcher runs in several processes, and the tests again in one.

Run as a script with a directory, into which each process pickles what came of every case.
"""

import contextlib
import io
import math
import os
import pickle
import sys
import traceback
from functools import partial
from pathlib import Path
from unittest import mock

from skorch_keras_accel import KerasNet
from skorch_keras_accel._distributed import shared_sum
from skorch_keras_accel._distributed.group import Group
from skorch_keras_accel.callbacks import EMA, ResumeCheckpoint

import cloudpickle
import keras
import numpy as np
import tasks
import torch
import torch.distributed as dist
from accelerate import Accelerator, PartialState
from accelerate.utils import (
    DDPCommunicationHookType,
    DistributedDataParallelKwargs,
    ProjectConfiguration,
)
from helpers import (
    On,
    TorchMLP,
    TorchNet,
    TwoOfEach,
    classification,
    classifier,
    mlp,
    torch_net,
    weights,
)
from keras import layers
from sklearn.metrics import accuracy_score
from sklearn.model_selection import KFold, cross_val_score
from skorch import callbacks
from skorch.dataset import Dataset, ValidSplit
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode

RANK = int(os.environ.get("RANK", 0))
# Batches of 16 leave one row over. The 21 validation rows go evenly into neither 2 nor 3.
X, y = classification(81)
X_val, y_val = classification(21, seed=1)
WEIGHT = np.random.default_rng(0).uniform(0, 3, 81) * (np.arange(81) % 7 > 0)
VALID = {"X_val": X_val, "y_val": y_val}
COMMON = {"batch_size": 16, "max_epochs": 4}


def net(module=mlp, **params):
    return classifier(module, **{**COMMON, "optimizer": "sgd", "lr": 0.1, **params})


def plain(**params):
    return torch_net(**{**COMMON, "iterator_train__shuffle": True, **params})


def penalized(input_shape, n_outputs):
    hidden = layers.Dense(8, "tanh", kernel_regularizer="l2", activity_regularizer="l2")
    return keras.Sequential([keras.Input(input_shape), hidden, layers.Dense(n_outputs, "softmax")])


def masked():
    def build():
        steps = [keras.Input((4,), dtype="int32"), layers.Embedding(5, 4, mask_zero=True)]
        return keras.Sequential([*steps, layers.Dense(5, "softmax")])

    tokens = np.random.default_rng(0).integers(0, 5, (81, 4)) * (np.arange(81) % 16 > 3)[:, None]
    tokens[:, 0] = 1
    params = {**COMMON, "metrics": ["acc"], "random_state": 0, "verbose": 0, "optimizer": "sgd"}
    return KerasNet(build, "sparse_categorical_crossentropy", **params).fit(tokens, tokens)


def two_heads():
    def build():
        x = keras.Input((6,))
        return keras.Model(x, {name: layers.Dense(1, name=name)(x) for name in "uv"})

    made = KerasNet(build, "mse", **COMMON, optimizer="sgd", random_state=0, verbose=0)
    return made.fit(X, {"u": X[:, :1], "v": X[:, 1:2]})


class Sparse(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.unused = torch.nn.Embedding(3, 3, sparse=True), torch.nn.Linear(1, 1)

    def forward(self, x):
        return self.table((x[:, 0] > 0).long() + (x[:, 1] > 0))


class OwnBackward(TorchNet):
    def train_step_single(self, batch):
        self.module_.train()
        y_pred = self.infer(batch[0])
        loss = self.get_loss(y_pred, batch[1])
        loss.backward()
        return {"loss": loss, "y_pred": y_pred}


class Clipping(TorchNet):
    def train_step_single(self, batch):
        step = super().train_step_single(batch)
        self.accelerator.clip_grad_norm_(self.module_.parameters(), 0.2)
        return step


class TwoPasses(TorchNet):
    def train_step_single(self, batch):
        super().train_step_single((batch[0] + 1, batch[1]))
        return super().train_step_single(batch)


class Routed(TorchMLP):
    """Uses one layer only for rare rows, and another never. Adam would move them on zeros."""

    def __init__(self):
        super().__init__()
        self.rare, self.unused = torch.nn.Linear(6, 3), torch.nn.Linear(1, 1)

    def forward(self, x):
        y_pred, is_rare = super().forward(x), x[:, :1] > 3.5
        return y_pred + is_rare * self.rare(x) if is_rare.any() else y_pred


class Aliased(TorchMLP):
    """Has two parameters whose gradients share their memory, and some of unusual forms."""

    def __init__(self):
        super().__init__()
        self.left, self.right = (torch.nn.Parameter(torch.rand(18)) for _ in range(2))
        self.scale = torch.nn.Parameter(torch.ones((), dtype=torch.float64))
        self.transposed = torch.nn.Parameter(torch.rand(3, 6).T)
        self.empty = torch.nn.Parameter(torch.ones(0, 3))

    def forward(self, x):
        weight = self.left.view(6, 3) + self.right.view(6, 3)
        return super().forward(x) + x @ weight * self.scale.float() + x @ self.transposed


class Adversarial(keras.Model):
    """Has two optimizers, and logs a loss and a running metric."""

    def __init__(self):
        super().__init__()
        self.first, self.second = mlp((6,), 6, head=None, norm=True), mlp((6,), 1, head=None)
        self.optimizers = [keras.optimizers.SGD(0.05, 0.9), keras.optimizers.SGD(0.02)]
        self.size, self.built = keras.metrics.Mean("size"), True

    def call(self, x):
        return self.first(x)

    def train_step(self, data):
        for part, optimizer in zip((self.first, self.second), self.optimizers, strict=True):
            made = self.first(data[0], training=True)
            loss = (made - data[0]).square().mean() + self.second(made).square().mean()
            weights = part.trainable_weights
            gradients = torch.autograd.grad(loss, [each.value for each in weights])
            with torch.no_grad():
                optimizer.apply_gradients(zip(gradients, weights, strict=True))
        self.size.update_state(made.detach().abs())
        return {"loss": loss, "size": self.size.result()}


def adversarial(**params):
    params = {**COMMON, "random_state": 0, "verbose": 0, "sync_batchnorm": True, **params}
    return KerasNet(Adversarial, **params).fit(X[:67], X[:67])


class OwnStep(keras.Sequential):
    def train_step(self, data):
        return super().train_step(data)


def masked_norm(input_shape, n_outputs):
    steps = layers.Reshape((3, 2)), layers.Masking(), layers.BatchNormalization(momentum=0.5)
    head = layers.GlobalAveragePooling1D(), layers.Dense(n_outputs)
    return keras.Sequential([keras.Input(input_shape), *steps, *head])


class Normed(TorchMLP):
    def __init__(self):
        super().__init__()
        self.flat = torch.nn.BatchNorm1d(6, momentum=None)
        self.image = torch.nn.BatchNorm2d(2, affine=False)

    def forward(self, x):
        return super().forward(self.image(self.flat(x).view(-1, 2, 3, 1) ** 2).flatten(1))


#: The rows that this process has read from a lazy dataset.
READS = []


class Lazy(torch.utils.data.Dataset):
    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        READS.append(index)
        return X[index], y[index]


class Batches(keras.utils.PyDataset):
    def __len__(self):
        return 7

    def __getitem__(self, index):
        READS.extend(rows := range(81)[13 * index : 13 * index + 13])
        return X[rows], np.array(list("abc"))[y[rows]], WEIGHT[rows] + 0.1


class Sampling(Batches):
    """Ignores the index, so that processes which took turns would all load the same batch."""

    def on_epoch_begin(self):
        self.rng = np.random.default_rng(0)

    def __getitem__(self, index):
        rows = self.rng.permutation(81)[:16] if hasattr(self, "rng") else range(16)
        return X[rows], y[rows]


def centering(rows):
    features, labels = torch.utils.data.default_collate(rows)
    return features - features.mean(0), labels


def note_batch(net, batch, y_pred, **_):
    values = [batch[0][-1, 0], batch[0].sum(), y_pred[-1, 0], len(batch[1])]
    net.history.record_batch("seen", sum(torch.as_tensor(each).item() for each in values))


def with_ddp(**settings):
    return Accelerator(kwargs_handlers=[DistributedDataParallelKwargs(**settings)])


#: Each fits on the 81 rows of a lazy dataset.
LAZY = {
    "lazy": lambda **p: net(**p).fit(Lazy()),
    "lazy loader": lambda **p: net(**p).fit(torch.utils.data.DataLoader(Lazy(), 16, True)),
    "lazy batches": lambda **p: net(metrics=["acc"], **p).fit(Batches()),
    "lazy torch": lambda **p: plain(**p).fit(Lazy(), None),
    "lazy collated": lambda **p: plain(iterator_train__collate_fn=centering, **p).fit(Lazy(), None),
    "lazy seen": lambda **p: plain(callbacks=[On("on_batch_end", note_batch)], **p).fit(
        Lazy(), None
    ),
}


def freezing():
    names = ["hidden/*", "first.*"]
    return [callbacks.Freezer(names), callbacks.Unfreezer(names, at=3)]


def scoring():
    train = callbacks.EpochScoring("neg_log_loss", on_train=True, name="score")
    return [train, callbacks.BatchScoring("accuracy", name="batch_acc")]


class ErrorMetric(keras.Metric):
    """Folds the absolute errors of each batch into one variable."""

    def __init__(self, fold, name, **kwargs):
        super().__init__(name=name, **kwargs)
        self.fold = fold
        self.state = self.add_variable((), "zeros")

    def get_config(self):
        return {**super().get_config(), "fold": self.fold}

    def update_state(self, y_true, y_pred, sample_weight=None):
        self.state.assign(self.fold(self.state.value, (y_true - y_pred).abs()))

    def result(self):
        return self.state.value


def add_errors(state, errors):
    return state + errors.sum()


def keep_largest(state, errors):
    return torch.maximum(state, errors.max())


def batch_mean(y_true, y_pred):
    return (y_true - y_pred).abs().mean()


def batch_root(y_true, y_pred):
    return (y_true - y_pred).square().mean().sqrt()


class Tracked(layers.Layer):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.size = keras.metrics.Mean("size")

    def call(self, x):
        self.size.update_state(x.detach().abs().mean())
        return x

    def compute_output_shape(self, shape):
        return shape


def regression(*metrics, weight=None, **params):
    def build():
        hidden = layers.Dense(5, activity_regularizer="l2", kernel_regularizer="l2")
        return keras.Sequential([keras.Input((6,)), hidden, Tracked(), layers.Dense(1)])

    params = {**COMMON, "criterion": "mse", "optimizer": "sgd", "random_state": 0, **params}
    made = KerasNet(build, metrics=list(metrics), verbose=0, **params)
    return made.fit(X, X[:, :1], weight, X_val=X_val, y_val=X_val[:, :1])


def by_weights(**params):
    loss = keras.losses.MeanSquaredError(reduction="mean_with_sample_weight")
    return regression("mae", criterion=loss, weight=WEIGHT + 0.1, **params)


#: Each gives a fitted net, which must not depend on the number of processes.
EQUAL = {
    "weights": lambda: net(penalized, class_weight="balanced").fit(X, y, WEIGHT, **VALID),
    "adam": lambda: net(optimizer="adam", lr=0.01, optimizer__global_clipnorm=0.5).fit(X, y),
    "eager": lambda: net(penalized, engine="eager", metrics=["acc"]).fit(X, y, WEIGHT),
    "metrics": lambda: net(metrics=["acc", keras.metrics.F1Score("macro", name="f1")]).fit(
        X, y, **VALID
    ),
    "custom metrics": lambda: regression(
        ErrorMetric(add_errors, "total"), batch_mean, keras.losses.Huber(), batch_size=13
    ),
    "activity": by_weights,
    "activity eager": lambda: by_weights(engine="eager"),
    "tiny batches": lambda: net(batch_size=3, max_epochs=1, metrics=["acc"]).fit(X, y),
    "accumulation": lambda: net(penalized, gradient_accumulation_steps=4).fit(X, y, WEIGHT),
    "summed": lambda: net(
        penalized, criterion=keras.losses.SparseCategoricalCrossentropy(reduction="sum"), lr=0.01
    ).fit(X, y),
    "masks": masked,
    "two heads": two_heads,
    "scoring": lambda: net(callbacks=scoring()).fit(X, y, **VALID),
    "freezing": lambda: net(callbacks=freezing()).fit(X, y),
    "partial_fit": lambda: net(callbacks=[EMA(0.5)]).fit(X, y).partial_fit(X_val, y_val),
    "stopping": lambda: net(
        callbacks=[callbacks.EarlyStopping(patience=2, threshold=0.2, load_best=True)],
        max_epochs=30,
    ).fit(X, y),
    "keras stopping": lambda: net(
        callbacks=[keras.callbacks.EarlyStopping(min_delta=0.1)], max_epochs=30
    ).fit(X, y),
    "schedule": lambda: net(
        callbacks=[callbacks.LRScheduler("ExponentialLR", gamma=0.9, step_every="batch")]
    ).fit(X, y),
    "torch": lambda: plain(train_split=ValidSplit(0.26), callbacks=scoring()).fit(X, y),
    "torch accelerator": lambda: plain(accelerator=Accelerator(gradient_accumulation_steps=2)).fit(
        X, y
    ),
    "torch class weights": lambda: plain(criterion__weight=torch.tensor([1.0, 5, 0.1])).fit(X, y),
    "torch freezing": lambda: plain(callbacks=freezing()).fit(X, y).partial_fit(X, y),
    "torch sparse": lambda: plain(module=Sparse).fit(X, y),
    "torch two of each": lambda: plain(cls=TwoOfEach).fit(X, y),
    "torch own backward": lambda: plain(cls=OwnBackward).fit(X, y),
    "torch clipping": lambda: plain(cls=Clipping, accelerator=Accelerator()).fit(X, y),
    "torch two passes": lambda: plain(cls=TwoPasses).fit(X, y),
    "torch unused": lambda: plain(module=Routed, optimizer=torch.optim.AdamW, lr=0.01).fit(X, y),
    "torch aliased": lambda: plain(module=Aliased).fit(X, y),
    "torch aliased buckets": lambda: plain(
        module=Aliased, accelerator=with_ddp(bucket_cap_mb=1e-5)
    ).fit(X, y),
    "torch buckets": lambda: plain(
        accelerator=with_ddp(bucket_cap_mb=1e-5, gradient_as_bucket_view=True),
        gradient_accumulation_steps=2,
    ).fit(X, y),
    "small buckets": lambda: net(accelerator=with_ddp(bucket_cap_mb=1e-5)).fit(X, y),
    "torch synced": lambda: plain(module=Normed, sync_batchnorm=True).fit(X[:67], y[:67]),
    "synced": lambda: net(module__norm=True, sync_batchnorm=True).fit(X, y, WEIGHT, **VALID),
    "synced masks": lambda: net(masked_norm, sync_batchnorm=True).fit(
        X * (np.arange(6) // 2 <= y[:, None]), y
    ),
    "own step": lambda: net(
        lambda: OwnStep([keras.Input((6,)), layers.Dense(3, "softmax")]), metrics=["acc"]
    ).fit(X, y, WEIGHT, **VALID),
    "two optimizers": adversarial,
    "seen": lambda: net(callbacks=[On("on_batch_end", note_batch)]).fit(X, y, **VALID),
    "sampling": lambda: net().fit(Sampling()),
    **LAZY,
    **{f"task {name}": partial(tasks.fitted, name) for name in tasks.TASKS},
    "torch closure": lambda: plain(
        optimizer=torch.optim.LBFGS, optimizer__max_iter=2, max_epochs=1
    ).fit(X[:80], y[:80]),
}

#: The cases that run again as if the processes were on several machines.
APART = ["weights", "torch sparse", "torch clipping", "torch two passes", "torch unused"]


@contextlib.contextmanager
def machines_apart():
    """Let the second process miss the file in which the first one offers shared memory."""
    with mock.patch.object(shared_sum, "FOLDER", os.devnull if RANK == 1 else shared_sum.FOLDER):
        yield


HALF = {
    "bf16": lambda: net(mixed_precision="bf16").fit(X, y),
    "compressed": lambda: net(accelerator=with_ddp(comm_hook=DDPCommunicationHookType.FP16)).fit(
        X, y
    ),
    "fp16": lambda: plain(mixed_precision="fp16").fit(X, y),
}


def unseeded(make):
    keras.utils.set_random_seed(RANK)
    return make(random_state=None).fit(X, y)


def torch_norm():
    return torch.nn.Sequential(torch.nn.BatchNorm1d(6), torch.nn.Dropout(), torch.nn.Linear(6, 3))


def noisy(input_shape, n_outputs):
    middle = [layers.GaussianNoise(0.1), layers.BatchNormalization(momentum=0.5)]
    return keras.Sequential([keras.Input(input_shape), *middle, layers.Dense(n_outputs)])


def predict_here(net, **_):
    if RANK == 1:
        net.predict(X_val)


def stop_here(net, **_):
    if RANK == 1 and len(net.history) == 2:
        raise KeyboardInterrupt


#: Each gives a fitted net, which must be the same in all processes.
AGREED = {
    "unseeded": lambda: unseeded(
        lambda **p: net(module__norm=True, module__dropout=0.3, train_split=0.2, **p)
    ),
    "unseeded torch": lambda: unseeded(
        lambda **p: plain(module=torch_norm(), train_split=ValidSplit(0.2), **p)
    ),
    "noise": lambda: net(noisy).fit(X, y, **VALID),
    "one predicts": lambda: plain(callbacks=[On("on_epoch_begin", predict_here)]).fit(X, y),
    "one stops": lambda: net(callbacks=[On("on_epoch_end", stop_here)]).fit(X, y),
}


def summary(fitted):
    history = [dict(row) for row in fitted.history]
    return {
        "weights": weights(fitted),
        "history": history,
        "engine": getattr(fitted, "engine_", None),
    }


# Cases with results of their own


def masks(folder):
    found = []
    for layer in (lambda: layers.Dropout(0.5), lambda: layers.Dropout(0.5, seed=1)):
        seen = []

        class Spy(layers.Layer):
            def call(self, x, training=False, seen=seen):
                if training:
                    seen.append((x[:2] == 0).tolist())
                return x

        def build(n_outputs, layer=layer):
            return keras.Sequential([keras.Input((6,)), layer(), Spy(), layers.Dense(n_outputs)])

        net(build, max_epochs=1).fit(X[:80], y[:80])
        found.append(seen)
    return found


def predictions(folder):
    seen = []

    class Predicts(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs):
            seen.append(accuracy_score(y_val, self.model.predict(X_val, verbose=0).argmax(1)))

    def through_net(net, **_):
        if RANK == 0:
            seen.append(net.score(X_val, y_val))

    hooks = [Predicts(), On("on_epoch_end", through_net)]
    fitted = net(callbacks=hooks, lr=0.02, metrics=["acc"], module__norm=True).fit(X, y, **VALID)
    result = {"seen": seen, "logged": fitted.history[:, "valid_acc"], "engine": fitted.engine_}
    if RANK == 1:
        rows = classification(101)[0]
        copy = pickle.loads(cloudpickle.dumps(fitted))
        by_hand = fitted.module_(rows).detach().numpy()
        result.update(
            alone=fitted.predict_proba(rows), copy=copy.predict_proba(rows), by_hand=by_hand
        )
    return result


def output(folder):
    lines, own = [], folder / f"files-{RANK}"
    own.mkdir()
    writers = [
        callbacks.Checkpoint(None, dirname=own, f_pickle="net.pkl"),
        callbacks.TrainEndCheckpoint(dirname=own),
        keras.callbacks.CSVLogger(own / "log.csv"),
        keras.callbacks.ModelCheckpoint(own / "model.keras"),
        ResumeCheckpoint(own / "resume"),
        keras.callbacks.LearningRateScheduler(math.hypot, verbose=1),
    ]
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        net(verbose=1, callbacks=writers, max_epochs=2).fit(X, y)
    net(callbacks__print_log__sink=lines.append, max_epochs=2).fit(X, y)
    best = callbacks.Checkpoint(dirname=folder / "best", load_best=True)
    loaded = weights(net(callbacks=[best], lr=3.0).fit(X, y, **VALID))
    files = sorted(path.name for path in own.iterdir())
    return {"printed": printed.getvalue(), "lines": lines, "files": files, "loaded": loaded}


def each_node(folder):
    configuration = ProjectConfiguration(save_on_each_node=True)
    accelerator, own = Accelerator(project_config=configuration), folder / f"node-{RANK}"
    hooks = [callbacks.Checkpoint(None, dirname=own), ResumeCheckpoint(own)]
    # As if each process were the first of its machine.
    with mock.patch.dict(PartialState._shared_state, local_process_index=0):
        plain(accelerator=accelerator, callbacks=hooks).fit(X, y)
    return sorted(path.suffix for path in own.iterdir())


def resumable(folder, *hooks):
    schedule = callbacks.LRScheduler("ExponentialLR", gamma=0.9)
    params = {"module__norm": True, "module__dropout": 0.3, "optimizer": "adam", "lr": 0.01}
    return net(
        callbacks=[schedule, EMA(0.9), *hooks, ResumeCheckpoint(folder)], max_epochs=6, **params
    )


def resuming(folder):
    epochs = []

    def crash(net, **_):
        epochs.append(len(net.history))
        if os.environ.get("POWER_CUT") and RANK == 1 and len(net.history) == 4:
            raise OSError("power cut")

    whole = resumable(folder / "whole", On("on_batch_end", crash)).fit(X, y)
    with mock.patch.dict(os.environ, POWER_CUT="1"):
        error = outcome(lambda: resumable(folder / "broken", On("on_batch_end", crash)).fit(X, y))
    epochs.clear()
    resumed = resumable(folder / "broken", On("on_batch_end", crash)).fit(X, y)
    return {
        "whole": summary(whole),
        "resumed": summary(resumed),
        "error": error,
        "from": min(epochs),
    }


def calls_of(owner, name, function):
    with mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name)) as spy:
        function()
    return spy.call_count


@machines_apart()
def syncs(folder):
    fits = (
        net(gradient_accumulation_steps=4, metrics=["acc"], engine=e) for e in ("auto", "eager")
    )
    return [calls_of(dist, "all_reduce", partial(each.fit, X, y, **VALID)) for each in fits]


@machines_apart()
def wrapped(folder):
    fits = net(), net(engine="eager"), plain(), plain(gradient_accumulation_steps=3)
    return [calls_of(DistributedDataParallel, "forward", partial(each.fit, X, y)) for each in fits]


def shared(folder):
    """Count the all-reduces and the signals of each batch, and look for what a fit leaves."""
    fits = net(), net(engine="eager"), plain(train_split=ValidSplit(0.2))
    all_reduces = [calls_of(dist, "all_reduce", partial(each.fit, X, y)) for each in fits]
    five, ten = (
        calls_of(Group, "signal", partial(plain(batch_size=size, max_epochs=1).fit, X[:80], y[:80]))
        for size in (16, 8)
    )
    return {
        "all-reduces": all_reduces,
        "signals": (ten - five) / 5,
        "is_mapped": "skorch-gradients" in Path("/proc/self/maps").read_text(),
    }


class RowByRow(Dataset):
    pass


def by_rows_and_by_batches(folder):
    """Fit with dropout, once on a dataset that must be read by rows. Count the rows so read."""
    found = []
    for dataset in (RowByRow, Dataset):
        fitted = plain(dataset=dataset, module=torch_norm, train_split=ValidSplit(0.2))
        n_reads = calls_of(Dataset, "__getitem__", partial(fitted.fit, X, y))
        found.append(summary(fitted) | {"reads": n_reads})
    return found


def pickled(folder):
    def count(size):
        params = {"metrics": ["acc"], "module__norm": True, "callbacks": scoring()}
        fit = partial(net(batch_size=size, **params).fit, X, y, **VALID)
        return calls_of(dist, "all_gather_object", fit)

    return count(40), count(8)


def overlap(folder):
    """Note each product and each all-reduce in the last recorded step."""
    events, all_reduce = [], dist.all_reduce

    class Products(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            events.extend("p" * (op is torch.ops.aten.mm.default))
            return op(*args, **kwargs or {})

    fitted = net(accelerator=with_ddp(bucket_cap_mb=1e-5)).fit(X[:80], y[:80])
    spy = mock.patch.object(
        dist, "all_reduce", lambda *a, **k: events.append("s") or all_reduce(*a, **k)
    )
    with spy, Products():
        fitted.set_params(callbacks=[On("on_batch_begin", lambda *_, **__: events.clear())])
        fitted.partial_fit(X[:80], y[:80])
    return fitted.engine_, "".join(events)


def reads(folder):
    found = {}
    for name, fit in LAZY.items():
        for epochs in (1, 6):
            READS.clear()
            fit(max_epochs=epochs)
            found[name, epochs] = len(READS)
    return found


class Failing(torch.autograd.Function):
    """Fails in one process in the middle of a backward pass, after some buckets have been sent."""

    calls = 0

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        Failing.calls += 1
        if RANK == 1 and Failing.calls == 5:
            raise OSError("out of memory")
        return gradient


def failing(folder):
    class Module(TorchMLP):
        def forward(self, x):
            return self.last(Failing.apply(self.first(x)))

    errors = []
    for accelerator in (with_ddp(bucket_cap_mb=1e-5), None):
        Failing.calls = 0
        errors.append(outcome(partial(plain(module=Module, accelerator=accelerator).fit, X, y)))

    # The last process fails as it adds up the gradients in shared memory.
    failure = OSError("out of memory") if dist.get_world_size() - 1 == RANK else None
    with mock.patch.object(torch, "add", wraps=torch.add, side_effect=failure):
        errors.append(outcome(partial(plain().fit, X, y)))
    return errors, summary(EQUAL["torch"]())


class ByHand(keras.Sequential):
    def train_step(self, data):
        self.weights[1].assign_add(data[0][0, :3])
        return {"loss": 1.0}


class OwnUpdate(TorchNet):
    def train_step(self, batch):
        return self.validation_step(batch)


class Rotated(Lazy):
    def __getitem__(self, index):
        return super().__getitem__(index - RANK)


def shuffled_folds():
    cv = KFold(2, shuffle=True, random_state=RANK)
    return cross_val_score(net(), X, y, cv=cv, error_score="raise")


#: What each of these must raise in every process.
REFUSED = {
    "different data": shuffled_folds,
    "have different data": lambda: plain().fit(Rotated(), None),
    "different parameters (lr)": lambda: net(lr=0.1 + RANK).fit(X, y),
    "out of step": lambda: plain(
        iterator_train__sampler=torch.utils.data.DistributedSampler(X),
        iterator_train__shuffle=False,
    ).fit(X, y),
    "with different weights": lambda: net(lambda: ByHand([layers.Dense(3)])).fit(X, y),
    "broadcast_buffers": lambda: plain(accelerator=with_ddp(broadcast_buffers=False)).fit(X, y),
    "steps the optimizers itself": lambda: plain(cls=OwnUpdate).fit(X, y),
    "metric 'largest' cannot": lambda: regression(ErrorMetric(keep_largest, "largest")),
    "metric 'batch_root' cannot": lambda: regression(batch_root),
    "Dice with axis=None": lambda: regression(criterion="dice"),
    "lazy module": lambda: plain(module=torch.nn.LazyLinear(3)).fit(X, y),
    "already runs as": lambda: net(num_processes=7).fit(X, y),
    "stopped being finite": lambda: net(
        lr=1e30, module__head=None, optimizer__weight_decay=1.0
    ).fit(X, y),
}


def outcome(function):
    try:
        return function()
    except Exception:
        return traceback.format_exc(chain=False)


def main(folder):
    results = {
        name: outcome(lambda f=f: summary(f())) for name, f in {**EQUAL, **HALF, **AGREED}.items()
    }
    results.update({name: str(outcome(function)) for name, function in REFUSED.items()})
    with machines_apart():
        for name in APART:
            results[f"{name} apart"] = outcome(lambda f=EQUAL[name]: summary(f()))
    for function in (
        masks,
        predictions,
        output,
        each_node,
        resuming,
        syncs,
        wrapped,
        shared,
        by_rows_and_by_batches,
        pickled,
        overlap,
        reads,
        failing,
    ):
        results[function.__name__ + "()"] = outcome(lambda f=function: f(folder))
    results["search"] = outcome(lambda: cross_val_score(net(), X, y, cv=2, scoring="neg_log_loss"))
    results["alone"] = RANK == 0 and summary(net(num_processes=1, metrics=["acc"]).fit(X, y))
    (folder / f"{RANK}.pkl").write_bytes(pickle.dumps(results))
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
