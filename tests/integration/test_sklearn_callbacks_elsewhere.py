"""scikit-learn's callbacks in a search, a pipeline, a stack and the workers of a fit."""

import pickle

from skorch_keras_accel import vectorized
from skorch_keras_accel._tracing.stacking.stack import Stack

import keras
import pytest
from helpers import assert_same_weights, classification, classifier, torch_net
from sklearn.base import clone
from sklearn.callback import ProgressBar
from sklearn.metrics import log_loss
from sklearn.model_selection import GridSearchCV, StratifiedKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn_callbacks import Acts, Recorder, SlowsDown, logged, monitor, scores
from stacked_nets import assert_stacks, fit_both_ways, seeds

X, y = classification(48)


def scores_of_shorter_fits(net, X, y):
    """Return the score after each epoch, from one fit without callbacks for each."""
    net = clone(net).set_callbacks()
    shorter = [clone(net).set_params(max_epochs=n + 1) for n in range(net.max_epochs)]
    expected = [-log_loss(y, each.fit(X, y).predict_proba(X)) for each in shorter]
    return pytest.approx(expected, rel=1e-4)


def finished_bars(capsys, name):
    lines = capsys.readouterr().out.splitlines()
    return [line for line in lines if name in line and "100%" in line]


@pytest.fixture(autouse=True)
def _wide_screen(monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")


def test_a_pipelines_bar_and_a_nets_monitor_follow_the_epochs(capsys):
    scoring = monitor()
    net = classifier().set_callbacks(scoring)
    pipeline = make_pipeline(StandardScaler(), net).set_callbacks(ProgressBar()).fit(X, y)

    assert len(finished_bars(capsys, "KerasClassifier - fit")) == 1
    assert [row["task_id_path"] for row in logged(scoring)] == [(0, 1, 0), (0, 1, 1)]
    assert scores(scoring) == scores_of_shorter_fits(net, pipeline[0].transform(X), y)
    assert b"ProgressBar" not in pickle.dumps(net)


@pytest.mark.parametrize(
    ("make", "n_jobs"), [(torch_net, None), pytest.param(classifier, 2, marks=pytest.mark.slow)]
)
def test_a_search_reports_the_epochs_of_all_fits(make, n_jobs, capsys):
    scoring = monitor()
    net = make(lr=0.1).set_callbacks(scoring)
    search = GridSearchCV(net, {"lr": [0.1]}, cv=2, refit=False, n_jobs=n_jobs, error_score="raise")
    search.set_callbacks(ProgressBar()).fit(X, y)

    assert len(finished_bars(capsys, f"{type(net).__name__} - fit")) == 2
    for fold, (rows, _) in enumerate(StratifiedKFold(2).split(X, y)):
        of_fold = [row["score"] for row in logged(scoring) if row["task_id_path"][-2] == fold]
        assert of_fold == scores_of_shorter_fits(net, X[rows], y[rows])


# Stacks


@pytest.fixture
def epochs_per_turn(monkeypatch):
    found = []
    train = Stack.train

    def counting_train(stack):
        found.append(max(member.n_epochs for member in stack.members))
        train(stack)

    monkeypatch.setattr(Stack, "train", counting_train)
    return found


def test_monitored_nets_stack_and_run_epochs_ahead(epochs_per_turn, capsys):
    scoring = monitor()
    net = classifier(max_epochs=4, batch_size=4, module__dropout=0.2).set_callbacks(scoring)
    search = GridSearchCV(net, {"lr": [0.01, 0.02]}, cv=2, refit=False, error_score="raise")
    with vectorized(progress=False) as report:
        search.set_callbacks(ProgressBar()).fit(X, y)
    assert report.stacked == 4
    assert max(epochs_per_turn) > 1
    assert len(finished_bars(capsys, "KerasClassifier - fit")) == 4

    stacked_scores = scores(scoring)
    search.fit(X, y)
    assert len(stacked_scores) == 16
    assert stacked_scores == pytest.approx(scores(scoring), rel=1e-4)


def halve_rate(net):
    net.set_params(lr=net.lr / 2)


def test_a_stack_waits_for_a_callback_that_may_steer(epochs_per_turn):
    callbacks = Acts(halve_rate), Recorder(last_epoch=2)
    nets = assert_stacks([net.set_callbacks(*callbacks) for net in seeds(lr=0.1)])
    assert set(epochs_per_turn) == {1}
    assert [len(net.history) for net in nets] == [3, 3, 3]


def test_fits_do_not_take_turns_if_a_callback_shares_a_variable_with_the_loss():
    factor = keras.Variable(1.0, trainable=False)

    def loss(y_true, y_pred):
        return factor * keras.losses.sparse_categorical_crossentropy(y_true, y_pred)

    anneal = Acts(lambda net: factor.assign(1 / len(net.history)))
    nets = [net.set_callbacks(anneal) for net in seeds(count=2, criterion=loss, max_epochs=2)]
    assert "shares a variable" in fit_both_ways(nets)[0].engine_reason_


# Workers


@pytest.mark.slow
@pytest.mark.parametrize(
    ("params", "stoppers"),
    [({"max_epochs": 9}, [Recorder(last_epoch=1)]), ({"distribution": "fsdp"}, [])],
    ids=["stopped", "sharded"],
)
def test_workers_report_each_epoch_once(params, stoppers, capsys):
    scoring = monitor()
    callbacks = [scoring, *stoppers]
    net = classifier(num_processes=2, **params).set_callbacks(*callbacks)
    make_pipeline(net).set_callbacks(ProgressBar()).fit(X, y)

    assert_same_weights(net, classifier().fit(X, y), atol=1e-5)
    assert scores(scoring) == scores_of_shorter_fits(classifier(), X, y)
    assert scores(scoring, "fit") == pytest.approx(scores(scoring)[-1:])
    assert len(finished_bars(capsys, "KerasClassifier - fit")) == 1
    assert list(net._skl_callbacks) == callbacks


@pytest.mark.slow
@pytest.mark.parametrize(
    ("callback", "name"), [(Acts(halve_rate), "lr"), (SlowsDown(0.5), "the optimizer's .* rate")]
)
def test_a_callback_may_not_set_a_parameter_in_one_worker_alone(callback, name):
    net = classifier(lr=0.1, num_processes=2).set_callbacks(callback)
    with pytest.raises(ValueError, match=f"has set {name}, but with num_processes"):
        net.fit(X, y)
