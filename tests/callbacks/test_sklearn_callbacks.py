"""`set_callbacks`: the tasks that a fit reports, and what a callback gets and may do in them."""

import copy
import pickle
import random
import signal
import threading

from skorch_keras_accel import KerasClassifier, KerasTransformer, TabularRegressor
from skorch_keras_accel.callbacks import EMA, ResumeCheckpoint

import keras
import numpy as np
import pandas as pd
import pytest
import sklearn
import skorch
import torch
from helpers import (
    QUIET,
    On,
    TorchNet,
    assert_same_weights,
    classification,
    classifier,
    distance,
    mlp,
    torch_net,
)
from sklearn.base import clone
from sklearn.callback import ProgressBar, ScoringMonitor
from sklearn.metrics import get_scorer, log_loss
from sklearn_callbacks import (
    OLD_SKLEARN,
    Acts,
    Recorder,
    SlowsDown,
    events_of_fit,
    logged,
    monitor,
    scores,
)
from skorch.callbacks import Checkpoint, EarlyStopping
from skorch.dataset import ValidSplit
from skorch.exceptions import SkorchTrainingImpossibleError

X, y = classification(48)
both_nets = pytest.mark.parametrize("make", [classifier, torch_net])


def score(net, **weights):
    return pytest.approx(-log_loss(y, net.predict_proba(X), **weights), rel=1e-5)


@both_nets
def test_a_fit_is_a_task_with_one_for_each_epoch(make):
    recorder = Recorder()
    net = make(max_epochs=3).set_callbacks(recorder).fit(X, y)
    assert recorder.events == events_of_fit(3)
    assert all(given_X is X and given_y is y for given_X, given_y in recorder.data)

    recorder.events.clear()
    net.partial_fit(X, y, epochs=1)
    net.set_params(warm_start=True).fit(X, y, epochs=0)
    assert recorder.events == events_of_fit(1) + events_of_fit(0)
    assert len(recorder.fitted[-1].history) == 4


def test_a_subclass_may_run_more_epochs_than_max_epochs():
    class TwoStages(TorchNet):
        def fit_loop(self, *args, **kwargs):
            super().fit_loop(*args, **kwargs)
            return super().fit_loop(*args, **kwargs)

    recorder = Recorder()
    torch_net(TwoStages).set_callbacks(recorder).fit(X, y)
    assert recorder.events == events_of_fit(4)


#: With these settings the validation loss rises after the first epochs.
OVERSHOOTS = {"lr": 3.0, "train_split": ValidSplit(0.3)}
ENDINGS = {
    "keras": lambda _: classifier(module__dropout=0.3, module__norm=True),
    "torch": lambda _: torch_net(module__dropout=0.3),
    "EMA": lambda _: classifier(callbacks=[EMA(0.9)]),
    "use_ema": lambda _: classifier(optimizer__use_ema=True, optimizer__ema_momentum=0.9),
    "load_best": lambda _: classifier(callbacks=[EarlyStopping(load_best=True)], **OVERSHOOTS),
    "restore_best_weights": lambda _: classifier(
        callbacks=[keras.callbacks.EarlyStopping(patience=5, restore_best_weights=True)],
        **OVERSHOOTS,
    ),
    "Checkpoint": lambda folder: classifier(
        callbacks=[Checkpoint(dirname=folder, load_best=True)], **OVERSHOOTS
    ),
}


@pytest.mark.parametrize("make", ENDINGS.values(), ids=ENDINGS)
def test_each_epochs_estimator_is_the_net_trained_for_that_many_epochs(make, tmp_path):
    recorder = Recorder()
    scoring = monitor()
    net = make(tmp_path).set_params(max_epochs=4).set_callbacks(recorder, scoring).fit(X, y)
    shorter = [make(tmp_path).set_params(max_epochs=n).fit(X, y) for n in (1, 2, 3, 4)]

    assert_same_weights(net, shorter[-1])
    for fitted, expected in zip(recorder.fitted, [*shorter, net], strict=True):
        assert_same_weights(fitted, expected)
        assert len(fitted.history) == len(expected.history)
    assert scores(scoring) == [score(expected) for expected in shorter]
    assert scores(scoring, "fit") == [score(net)]
    if net.lr == OVERSHOOTS["lr"]:  # The test needs an epoch that is not the best so far.
        assert 0 in map(distance, shorter, shorter[1:])


def test_a_table_is_scored_in_its_raw_form():
    table = pd.DataFrame({"size": X[:, 0], "color": np.array(["red", "green", "blue"])[y]})
    net = TabularRegressor(width=8, n_members=2, n_bins=4, random_state=0, max_epochs=2)
    scoring = monitor("r2")
    clone(net).set_callbacks(scoring).fit(table, X[:, 1])
    shorter = [
        net.set_params(max_epochs=n).fit(table, X[:, 1]).score(table, X[:, 1]) for n in (1, 2)
    ]
    assert scores(scoring) == pytest.approx(shorter)


def test_a_transformers_estimator_transforms():
    recorder = Recorder()
    net = KerasTransformer(mlp, layer="hidden", **QUIET).set_callbacks(recorder)
    features = net.fit_transform(X, y)
    assert recorder.events == events_of_fit(2)
    np.testing.assert_allclose(recorder.fitted[1].transform(X), features, atol=1e-6)


def test_the_estimator_evaluates_and_pickles_but_has_no_callbacks_and_cannot_train():
    uncopyable = On("on_epoch_end", lambda net, **_: None)
    uncopyable.lock = threading.Lock()
    recorder = Recorder()
    net = classifier(callbacks=[("mine", uncopyable)], callbacks__mine__hook="on_epoch_end")
    net.set_callbacks(recorder).fit(X, y)

    fitted = pickle.loads(pickle.dumps(recorder.fitted[1]))
    assert fitted.evaluate(X, y) == pytest.approx(net.evaluate(X, y))
    with pytest.raises(SkorchTrainingImpossibleError):
        fitted.partial_fit(X, y)


@both_nets
def test_watching_changes_neither_the_training_nor_the_global_generators(make):
    def draw(_=None):
        return random.random(), np.random.rand(), torch.rand(()).item()

    def fit(*callbacks):
        keras.utils.set_random_seed(1)
        net = make(module__dropout=0.3, iterator_train__shuffle=True, random_state=None)
        return net.set_callbacks(*callbacks).fit(X, y), draw()

    watched, next_numbers = fit(monitor(), Acts(draw))
    alone, expected_numbers = fit()
    assert_same_weights(watched, alone)
    assert next_numbers == expected_numbers


def test_no_copy_is_made_unless_a_hook_takes_it():
    class Uncopyable(TorchNet):
        def __getstate__(self):
            raise AssertionError("The net was copied.")

    torch_net(Uncopyable).set_callbacks(Acts(id)).fit(X, y)


def test_a_stream_is_not_handed_to_callbacks():
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return zip(X, y, strict=True)

    recorder = Recorder()
    classifier().set_callbacks(recorder).fit(Stream())
    assert recorder.data == [(None, None)] * 3


@both_nets
def test_a_monitor_that_would_log_no_score_is_refused(make):
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(X)

    labelled = torch.utils.data.TensorDataset(torch.tensor(X), torch.tensor(y))
    net = make().set_callbacks(monitor())
    with pytest.raises(ValueError, match=r"ScoringMonitor .* fit has got no y"):
        net.fit(labelled, None)
    with pytest.raises(ValueError, match=r"ScoringMonitor .* X is a stream"):
        net.fit(Stream(), y)
    assert not net.initialized_


def test_a_monitor_scores_a_dataset_that_comes_with_y():
    labelled = torch.utils.data.TensorDataset(torch.tensor(X), torch.tensor(y))
    scoring = monitor()
    net = classifier().set_callbacks(scoring).fit(labelled, y)
    assert scores(scoring)[-1] == score(net)


def test_scores_are_weighted():
    weights = np.arange(1.0, len(y) + 1)
    scoring = monitor()
    net = classifier().set_callbacks(scoring).fit(X, y, sample_weight=weights)
    assert scores(scoring)[-1] == score(net, sample_weight=weights)


def test_routed_weights_reach_both_the_scorer_and_the_training():
    class Subclass(KerasClassifier):
        def fit(self, X, y, **fit_params):
            return super().fit(X, y, **fit_params)

    weights = np.arange(1.0, len(y) + 1)
    with sklearn.config_context(enable_metadata_routing=True):
        scoring = monitor(get_scorer("neg_log_loss").set_score_request(sample_weight=True))
        net = Subclass(mlp, **QUIET).set_callbacks(scoring).fit(X, y, sample_weight=weights)
    assert scores(scoring)[-1] == score(net, sample_weight=weights)
    assert_same_weights(net, classifier().fit(X, y, sample_weight=weights))


@pytest.mark.skipif(OLD_SKLEARN, reason="Callbacks request metadata from scikit-learn 1.10 on.")
@both_nets
def test_validation_data_are_routed_to_a_monitor(make):
    X_train, y_train = classification(seed=1)
    scoring = ScoringMonitor(scoring_val="neg_log_loss")
    with sklearn.config_context(enable_metadata_routing=True):
        net = make().set_callbacks(scoring)
        assert net.get_metadata_routing().consumes("fit", ["X_val"]) == {"X_val"}
        net.fit(X_train, y_train, X_val=X, y_val=y)
    assert scoring.get_logs().val_scores[-1]["neg_log_loss"] == score(net)
    assert ("valid_loss" in net.history[-1]) == (make is classifier)


# Stopping


@both_nets
def test_a_callback_can_stop_the_fit(make, capsys):
    recorder = Recorder(last_epoch=1)
    net = make(max_epochs=9, verbose=1).set_callbacks(recorder).fit(X, y)
    assert recorder.events == events_of_fit(2)
    assert_same_weights(net, make().fit(X, y))
    assert capsys.readouterr().out.splitlines()[-1].split()[0] == "2"


STOPPERS = {
    "skorch": lambda: EarlyStopping(patience=1, threshold=1e9, threshold_mode="abs"),
    "keras": lambda: keras.callbacks.EarlyStopping(patience=1, min_delta=1e9),
}


@pytest.mark.parametrize("make_stopper", STOPPERS.values(), ids=STOPPERS)
def test_the_epoch_that_stops_early_is_reported_in_full(make_stopper):
    recorder = Recorder()
    net = classifier(max_epochs=9, callbacks=[make_stopper()]).set_callbacks(recorder).fit(X, y)
    assert recorder.events == events_of_fit(2)
    assert_same_weights(recorder.fitted[1], net)


def fail(*_):
    raise ZeroDivisionError


def press_ctrl_c():
    signal.raise_signal(signal.SIGINT)


@pytest.fixture
def with_ctrl_c():
    """A shell's background job ignores the signal, unless it sets a handler."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


@pytest.mark.parametrize("hook", ["on_batch_end", "on_epoch_end"])
@pytest.mark.parametrize(
    ("act", "error"), [(fail, ZeroDivisionError), (press_ctrl_c, KeyboardInterrupt)]
)
def test_an_error_or_ctrl_c_ends_the_tasks_without_an_estimator(act, error, hook, with_ctrl_c):
    recorder = Recorder()
    in_second_epoch = On(hook, lambda net, **_: len(net.history) == 2 and act())
    net = torch_net(max_epochs=9, callbacks=[in_second_epoch]).set_callbacks(recorder)
    with pytest.raises(error):
        net.fit(X, y)
    assert recorder.events == events_of_fit(2)
    assert [fitted is None for fitted in recorder.fitted] == [False, True, True]


@both_nets
def test_a_callback_that_fails_before_training_leaves_the_net_as_it_was(make):
    recorder = Recorder()
    net = make().fit(X, y).set_callbacks(recorder, Acts(fail))
    module = net.module_
    with pytest.raises(ZeroDivisionError):
        net.fit(X, y)
    assert recorder.events[-2:] == ["end fit 0", "teardown"]
    assert net.module_ is module

    recorder.events.clear()
    net.set_callbacks(recorder).fit(X, y)
    assert recorder.events == events_of_fit(2)


# ResumeCheckpoint


def resumable(directory, *callbacks, **params):
    net = classifier(callbacks=[ResumeCheckpoint(directory)], lr=0.1, **params)
    return net.set_callbacks(*callbacks).fit(X, y)


def checkpoint_keys(directory):
    return {path.name.rpartition("-")[0] for path in directory.glob("*.safetensors")}


def test_a_resumed_fit_goes_on_with_the_ids_and_stops_at_the_same_epoch(tmp_path):
    resumable(tmp_path, Recorder(last_epoch=2), max_epochs=2)
    for _ in range(2):
        recorder = Recorder(last_epoch=2)
        net = resumable(tmp_path, recorder, max_epochs=9)
        assert recorder.events == events_of_fit(3)
        assert len(recorder.fitted) == 2  # In this run, only the last epoch and the fit have ended.
        assert_same_weights(net, classifier(lr=0.1, max_epochs=3).fit(X, y))


def test_a_callbacks_settings_tell_checkpoints_apart(tmp_path):
    resumable(tmp_path, SlowsDown(1.0))
    net = resumable(tmp_path, SlowsDown(0.1))
    assert_same_weights(net, classifier(lr=0.1).set_callbacks(SlowsDown(0.1)).fit(X, y))
    assert len(checkpoint_keys(tmp_path)) == 2


def test_a_steering_callback_goes_on_where_it_was(tmp_path):
    resumable(tmp_path, SlowsDown(0.5), max_epochs=2)
    callback = SlowsDown(0.5)
    net = resumable(tmp_path, callback, max_epochs=4)
    assert len(checkpoint_keys(tmp_path)) == 1
    assert callback.n_epochs == 4
    assert net.optimizer_.param_groups[0]["lr"] == pytest.approx(0.1 * 0.5 ** (1 + 2 + 3 + 4))
    unbroken = classifier(lr=0.1, max_epochs=4).set_callbacks(SlowsDown(0.5)).fit(X, y)
    assert_same_weights(net, unbroken)


def test_a_bar_and_a_monitor_leave_the_name_of_a_checkpoint_as_it_is(tmp_path):
    resumable(tmp_path)
    scoring = monitor()
    net = resumable(tmp_path, ProgressBar(), scoring, max_epochs=3)
    assert len(checkpoint_keys(tmp_path)) == 1
    assert [row["task_id"] for row in logged(scoring)] == [2]
    assert scores(scoring) == [score(net)]


# Copies and spellings


@both_nets
def test_clones_share_the_callbacks_and_copies_have_their_own(make):
    scoring = monitor()
    net = clone(make().set_callbacks(scoring)).fit(X, y)
    assert len(scores(scoring)) == 2

    for twin in (copy.copy(net), copy.deepcopy(net), pickle.loads(pickle.dumps(net))):
        twin.partial_fit(X, y, epochs=1)
        (copied,) = twin._skl_callbacks
        assert scores(copied) == [score(twin)]
    assert len(scoring.get_logs(select="all")) == 1


def test_state_files_and_pickles_from_within_a_fit_have_no_callbacks(tmp_path):
    checkpoint = Checkpoint(monitor=None, f_pickle="net.pkl", dirname=tmp_path)
    net = torch_net(callbacks=[checkpoint]).set_callbacks(monitor()).fit(X, y)
    net.save_state(tmp_path / "state")
    for name in ("net.pkl", "state"):
        assert b"sklearn.callback" not in (tmp_path / name).read_bytes()


@both_nets
def test_a_callback_in_the_wrong_place_gets_the_right_spelling(make):
    for given in ([ProgressBar()], [("bar", ProgressBar())], [ProgressBar], ProgressBar()):
        with pytest.raises(TypeError, match=r"net\.set_callbacks\(ProgressBar\("):
            make(callbacks=given).fit(X, y)
    with pytest.raises(TypeError, match=r"skorch or Keras.*callbacks=\[ProgressBar\("):
        make().set_callbacks(skorch.callbacks.ProgressBar())
    with pytest.raises(TypeError, match=r"callbacks=\[EarlyStopping\("):
        make().set_callbacks([keras.callbacks.EarlyStopping()])
    with pytest.raises(TypeError, match=r"set_callbacks\(\*callbacks\)"):
        make().set_callbacks([ProgressBar()])
