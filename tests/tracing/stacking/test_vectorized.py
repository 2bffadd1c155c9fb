"""Stacked fits against the same fits one after the other."""

import pickle
from functools import partial

from skorch_keras_accel import KerasClassifier, KerasNet, KerasTransformer, vectorized
from skorch_keras_accel._tracing.stacking import cost
from skorch_keras_accel._tracing.stacking.stack import Stack
from skorch_keras_accel.callbacks import EMA, ResumeCheckpoint

import keras
import numpy as np
import pytest
import torch
from architectures import FLAT, SEQUENCE, around, as_layer
from architectures import stack as architecture
from helpers import (
    On,
    assert_same_weights,
    distance,
    mlp,
    regression,
    regressor,
    torch_net,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import layers
from sklearn.base import clone
from sklearn.datasets import load_digits
from sklearn.ensemble import BaggingClassifier
from sklearn.exceptions import FitFailedWarning
from sklearn.experimental import enable_halving_search_cv  # noqa: F401
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import (
    GridSearchCV,
    HalvingGridSearchCV,
    RandomizedSearchCV,
    cross_val_score,
    cross_validate,
    learning_curve,
)
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.parallel import Parallel, delayed
from skorch.callbacks import Checkpoint, EarlyStopping, EpochScoring, Freezer, LRScheduler
from stacked_nets import X, assert_stacks, fit_both_ways, net, seeds, y


@pytest.fixture
def sizes(monkeypatch):
    """Collect the number of nets in each stack."""
    found = []
    train = Stack.train

    def counting_train(stack):
        found.append(len(stack.members))
        train(stack)

    monkeypatch.setattr(Stack, "train", counting_train)
    return found


def fold_scores(search):
    return np.array([search.cv_results_[f"split{i}_test_score"] for i in range(search.n_splits_)])


def test_a_grid_search_on_the_digits_gives_the_serial_scores(sizes):
    digits, labels = load_digits(return_X_y=True)
    digits = digits[:403]
    labels = labels[:403]
    pipe = make_pipeline(StandardScaler(), net(module__norm=True, batch_size=20, max_epochs=8))
    grid = {"kerasclassifier__lr": [0.001, 0.03], "kerasclassifier__module__hidden": [16, 32]}
    rows = np.arange(403)
    uneven = [(rows[size:], rows[:size]) for size in (60, 61, 130)]
    serial = GridSearchCV(pipe, grid, scoring="neg_log_loss", cv=uneven).fit(digits, labels)
    with vectorized(progress=False) as report:
        search = clone(serial).fit(digits, labels)
    np.testing.assert_allclose(fold_scores(search), fold_scores(serial), atol=1e-3)
    assert search.best_params_ == serial.best_params_
    assert (report.stacked, report.unstacked, max(sizes)) == (12, {}, 6)
    assert_same_weights(search.best_estimator_[-1], serial.best_estimator_[-1])


GRID = {"lr": [0.001, 0.01, 0.1]}
LOSS = {"scoring": "neg_log_loss", "cv": 3}
USES = {
    "randomized": lambda: fold_scores(
        RandomizedSearchCV(net(), GRID, n_iter=2, random_state=0, **LOSS).fit(X, y)
    ),
    "halving": lambda: fold_scores(
        HalvingGridSearchCV(net(batch_size=2), GRID, min_resources=24, random_state=0, **LOSS).fit(
            X, y
        )
    ),
    "weights": lambda: cross_validate(
        net(class_weight="balanced"), X, y, params={"sample_weight": np.arange(77)}, **LOSS
    )["test_score"],
    "curve": lambda: learning_curve(net(batch_size=4), X, y, train_sizes=[0.5, 1.0], **LOSS)[2],
    "bagging": lambda: BaggingClassifier(net(), 5, random_state=0).fit(X, y).predict_proba(X),
    "scorer": lambda: cross_val_score(
        net(), X, y, cv=3, scoring=lambda fitted, *_: fitted.history[-1, "train_loss"]
    ),
    "nested": lambda: cross_val_score(GridSearchCV(net(), GRID, **LOSS), X, y, **LOSS),
    "regressor": lambda: cross_val_score(regressor(max_epochs=4), *regression(), cv=3),
    "two nets in a pipeline": lambda: cross_val_score(
        make_pipeline(KerasTransformer(**regressor(max_epochs=4).get_params()), net()), X, y, **LOSS
    ),
    "unseeded": lambda: (
        keras.utils.set_random_seed(1)
        or cross_val_score(net(random_state=None, module__dropout=0.2), X, y, **LOSS)
    ),
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_scikit_learns_tools_stack(use):
    with vectorized(progress=False) as report:
        result = use()
    np.testing.assert_allclose(result, use(), atol=1e-5)
    assert report.stacked >= 3
    assert not report.unstacked


def regularized(input_shape, n_outputs, l2=0.01, rate=0.1):
    hidden = layers.Dense(8, "tanh", kernel_regularizer=keras.regularizers.L2(l2))
    head = layers.Dense(n_outputs, activity_regularizer=keras.regularizers.L1(l2))
    return keras.Sequential([keras.Input(input_shape), hidden, layers.Dropout(rate), head])


def test_nets_stack_whatever_their_numbers_are(sizes):
    variants = [
        {},
        {"lr": 0.02, "random_state": 1},
        {"optimizer__beta_1": 0.5, "optimizer__beta_2": 0.9, "optimizer__epsilon": 0.01},
        {"optimizer": "adamw", "optimizer__weight_decay": 3.0},
        {"optimizer": "sgd"},
        {"optimizer": "sgd", "optimizer__momentum": 0.9},
        {"optimizer": "sgd", "optimizer__momentum": 0.9, "optimizer__nesterov": True},
        {"optimizer": "rmsprop", "optimizer__rho": 0.5},
        {"optimizer": "rmsprop", "optimizer__momentum": 0.5},
        {"module__l2": 0.3},
        {"module__rate": 0.6},
        {"max_epochs": 3},
    ]
    nets = [net(regularized, **params) for params in variants for _ in range(2)]
    data = [(X[: 77 - 9 * (i % 4)], y[: 77 - 9 * (i % 4)]) for i in range(len(nets))]
    assert_stacks(nets, data)
    assert max(sizes) == len(nets)


def constrained():
    return layers.Dense(8, kernel_constraint=keras.constraints.MaxNorm(0.5))


SETTINGS = {
    "clipping": {"optimizer__global_clipnorm": 0.1, "optimizer": "sgd"},
    "schedule": {"lr": keras.optimizers.schedules.CosineDecay(0.05, 30)},
    "nadam": {"optimizer": "nadam"},
    "keras ema": {"optimizer__use_ema": True, "optimizer__ema_momentum": 0.8},
    "torch": {"optimizer": torch.optim.AdamW, "criterion": torch.nn.NLLLoss},
    "constraint": {"module": around(constrained)},
    "metrics": {"metrics": ["accuracy", keras.metrics.SparseTopKCategoricalAccuracy(2)]},
    "validation": {"train_split": 0.3, "module__norm": True},
    "narrow layers": {"batch_size": 16, "module__hidden": 3},
    "narrow logits": {"batch_size": 16, "module__head": None},
    "one batch": {"batch_size": -1, "max_epochs": 20, "count": 5},
    "train scores": {"callbacks": [EpochScoring("neg_log_loss", on_train=True, name="score")]},
    "skorch schedule": {"callbacks": [LRScheduler("StepLR", step_size=1, gamma=0.5)]},
    "keras schedule": {
        "callbacks": [keras.callbacks.LearningRateScheduler(lambda e: 0.1 / (e + 1))]
    },
    "freezing": {"callbacks": [Freezer("hidden/*", at=3)]},
    "noise": {"module": around(as_layer(lambda x: x + torch.randn_like(x) * torch.rand(8)))},
    "gpu dropout": {"module": around(as_layer(lambda x: torch.native_dropout(x, 0.3, True)[0]))},
}


@pytest.mark.parametrize("params", SETTINGS.values(), ids=SETTINGS)
def test_each_net_keeps_its_own_training(params):
    assert_stacks(seeds(**params))


def test_a_group_with_much_work_is_split(sizes, monkeypatch):
    monkeypatch.setattr(cost, "average_work", lambda graph: 30_000)
    assert_stacks(seeds(module__hidden=13, count=12, max_epochs=2))
    assert max(sizes) == 6


def test_a_stack_compiles_its_step_once_though_it_shrinks():
    batched_graphs = []

    def backend(graph, inputs):
        if any(getattr(tensor, "ndim", 0) == 3 for tensor in inputs):
            batched_graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    options = {"compile": True, "compile__backend": backend, "module__norm": True}
    assert_stacks([net(max_epochs=epochs, **options) for epochs in (2, 3, 4, 4)], (X[:72], y[:72]))
    assert len(batched_graphs) == 1


def test_half_precision_stacks():
    assert_stacks(seeds(mixed_precision="bf16", optimizer="sgd"), atol=0.02)


def test_several_inputs_and_outputs_stack():
    def build():
        a = keras.Input((2,), name="a")
        b = keras.Input((), dtype="int32", name="b")
        hidden = layers.Concatenate()([layers.Dense(4)(a), layers.Embedding(3, 4)(b)])
        return keras.Model({"a": a, "b": b}, {k: layers.Dense(1, name=k)(hidden) for k in "uv"})

    nets = [KerasNet(build, "mse", batch_size=8, random_state=s, verbose=0) for s in range(3)]
    assert_stacks(nets, ({"b": y, "a": X[:, :2]}, {"u": X[:, 2:3], "v": X[:, 3:4]}))


@pytest.mark.parametrize("name", SEQUENCE)
def test_keras_layers_stack(name):
    assert_stacks(seeds(architecture([name], []), optimizer="sgd", max_epochs=2))


@settings(max_examples=12)
@given(
    sequence=st.lists(st.sampled_from(["conv", "separable", "pool", "group norm"]), max_size=1),
    flat=st.lists(st.sampled_from(sorted(FLAT)), max_size=3),
    lengths=st.lists(st.integers(40, 77), min_size=3, max_size=4),
)
def test_generated_architectures_and_folds_agree(sequence, flat, lengths):
    module = architecture(sequence, flat)
    nets = [net(module, optimizer="sgd", lr=0.01 / (i + 1)) for i in range(len(lengths))]
    assert_stacks(nets, [(X[:n], y[:n]) for n in lengths], atol=1e-4)


@pytest.mark.parametrize(
    "stopper",
    [EarlyStopping, partial(keras.callbacks.EarlyStopping, min_delta=1e-5)],
    ids=["skorch", "keras"],
)
def test_each_net_stops_in_its_own_epoch(stopper):
    common = {"max_epochs": 25, "callbacks": [stopper(patience=2)]}
    nets = assert_stacks([net(lr=lr, **common) for lr in (0.0, 0.002, 0.3, 0.003)])
    lengths = [len(fitted.history) for fitted in nets]
    assert lengths[0] == 3
    assert 3 < lengths[2] < lengths[1] == 25


def test_dropout_masks_are_each_nets_own_and_a_rerun_repeats(recordings):
    start = mlp((6,), 3, dropout=0.5)
    nets = seeds(start, iterator_train__shuffle=False, lr=0.01)
    first = assert_stacks(nets)
    second = assert_stacks(nets)
    assert distance(first[0], first[1]) > 1e-3
    for a, b in zip(first, second, strict=True):
        assert_same_weights(a, b)


def test_a_stacked_net_is_an_ordinary_one():
    first, *_ = assert_stacks(seeds(module__norm=True))
    for variable in first.module_.variables:
        assert variable.value.untyped_storage().nbytes() == variable.value.nbytes
    copy = pickle.loads(pickle.dumps(first)).partial_fit(X, y)
    assert copy.engine_ == "traced"
    assert_same_weights(copy, net(module__norm=True, max_epochs=8).fit(X, y), 1e-5)


class OwnHook(KerasClassifier):
    def on_batch_begin(self, *args, **kwargs):
        super().on_batch_begin(*args, **kwargs)


ALONE = {
    "engine='eager'": net(engine="eager"),
    "values in a tensor": net(around(as_layer(lambda x: x if x.mean() > 0 else -x))),
    "callback EMA acts on every batch": net(callbacks=[EMA(0.5)]),
    "callback LRScheduler": net(
        callbacks=[LRScheduler("ExponentialLR", gamma=0.9, step_every="batch")]
    ),
    "overrides on_batch_begin": OwnHook(**net().get_params()),
    "accumulation": net(gradient_accumulation_steps=2),
    "GradScaler": net(mixed_precision="fp16"),
    "closure": net(optimizer=torch.optim.LBFGS, optimizer__max_iter=2, lr=0.1),
    "custom iterator": net(iterator_train__num_workers=0),
    "so large": net(module__hidden=8192, batch_size=64, max_epochs=8),
    "random": net(around(as_layer(lambda x: x * torch.bernoulli(x.detach().sigmoid())))),
    "seeded random layer": net(around(lambda: keras.layers.GaussianNoise(0.3))),
    "as_strided": net(around(as_layer(lambda x: x.as_strided(x.shape, (8, 0))))),
}


@pytest.mark.parametrize("reason", ALONE)
def test_what_cannot_stack_runs_as_usual_and_says_why(reason):
    for fitted in fit_both_ways([ALONE[reason]] * 3, atol=0.0):
        assert fitted.engine_ != "stacked"
        assert reason in fitted.engine_reason_


def test_large_frozen_weights_are_not_copied_into_a_stack(monkeypatch):
    monkeypatch.setattr("skorch_keras_accel._tracing.stacking.member.MAX_FROZEN_BYTES", 1000)
    frozen = net(around(lambda: layers.Dense(64, trainable=False)))
    for fitted in fit_both_ways([frozen] * 3, atol=0.0):
        assert "frozen weights" in fitted.engine_reason_


def test_fits_that_share_a_checkpoint_file_load_their_own_weights(tmp_path):
    checkpoint = Checkpoint(dirname=tmp_path, load_best=True)
    for fitted in fit_both_ways(seeds(callbacks=[checkpoint]), atol=0.0):
        assert "Checkpoint would share its files" in fitted.engine_reason_


def test_a_vectorized_search_resumes(tmp_path):
    def scores(epochs, *callbacks):
        with vectorized(progress=False) as report:
            found = cross_val_score(net(max_epochs=epochs, callbacks=[*callbacks]), X, y, **LOSS)
        assert report.stacked == 3
        return found

    scores(3, ResumeCheckpoint(tmp_path))
    np.testing.assert_allclose(scores(6, ResumeCheckpoint(tmp_path)), scores(6), atol=1e-5)


def test_the_report_counts_each_kind_of_fit():
    pipe = make_pipeline(StandardScaler(), net())
    others = [net(), net(engine="eager"), LogisticRegression(), torch_net()]
    with vectorized(progress=False) as report:
        GridSearchCV(pipe, {"kerasclassifier": others}, cv=3, refit=False).fit(X, y)
        Parallel()([delayed(net().fit)(X, y)])
    assert str(report).splitlines() == [
        "3 stacked",
        "3 alone, because it runs eagerly: the net has engine='eager'",
        "1 alone, because too few nets with its architecture and batch size were training",
        "6 without a Keras net",
    ]
    assert {name for name in dir(report) if name[0] != "_"} == {
        "stacked",
        "unstacked",
        "other_tasks",
    }


def fail_in_epoch_two(net, **_):
    if len(net.history) == 2:
        raise OSError("no space")


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"lr": [1e30]}, "stopped being finite in epoch"),
        (
            {"callbacks": [[keras.callbacks.LearningRateScheduler(lambda e: 1e30 if e else 0.1)]]},
            "in epoch 2",
        ),
        ({"callbacks": [[On("on_epoch_end", fail_in_epoch_two)]]}, "no space"),
        ({"batch_size": [0]}, "batch_size"),
    ],
)
@pytest.mark.parametrize("clip", [None, 1e38])
def test_a_candidate_fails_alone(bad, message, clip):
    options = {"optimizer__weight_decay": 0.1, "optimizer__clipvalue": clip}
    base = net(module__head=None, optimizer="sgd", **options)
    search = GridSearchCV(base, [{"lr": [0.1]}, bad, {"lr": [0.2]}], error_score=-9, **LOSS)
    with pytest.warns(FitFailedWarning, match=message), vectorized(progress=False) as report:
        scores = fold_scores(search.fit(X, y))
    expected = fold_scores(GridSearchCV(base, {"lr": [0.1, 0.2]}, **LOSS).fit(X, y))
    np.testing.assert_allclose(scores, np.insert(expected, 1, -9, axis=1), atol=1e-5)
    assert report.stacked >= 6


def test_a_net_whose_data_break_the_stack_fails_alone():
    def build(n_outputs):
        steps = [keras.Input((1,), dtype="int32"), layers.Embedding(3, 4), layers.Flatten()]
        return keras.Sequential([*steps, layers.Dense(n_outputs)])

    rows = np.arange(77)
    tokens = y[:, None].copy()
    tokens[70] = 3  # In the next net's table, if a stack joined them.
    cv = [(rows[:72], rows[:9]), (rows[:64], rows[:9]), (rows[:70], rows[:9])]
    search = net(build, iterator_train__shuffle=False)
    with pytest.warns(FitFailedWarning, match="index out of range"):
        expected = cross_val_score(search, tokens, y, cv=cv, scoring="neg_log_loss")
    with pytest.warns(FitFailedWarning, match="index out of range"), vectorized(progress=False):
        scores = cross_val_score(search, tokens, y, cv=cv, scoring="neg_log_loss")
    np.testing.assert_allclose(scores, expected, atol=1e-5)
