"""Optuna's own pruning callbacks, on real studies."""

import pickle

import optuna
import pytest
from helpers import classification, classifier, torch_net
from optuna.trial import TrialState
from optuna_integration import KerasPruningCallback, SkorchPruningCallback
from sklearn.base import clone
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from skorch.dataset import ValidSplit

# Each fold after the first reports the same epochs again.
pytestmark = pytest.mark.filterwarnings("ignore:The reported value is ignored")
X, y = classification(96)
CALLBACKS = [(SkorchPruningCallback, "valid_loss"), (KerasPruningCallback, "val_loss")]
CALLBACKS += [(SkorchPruningCallback, "val_loss"), (KerasPruningCallback, "valid_loss")]


def study_of(score, **options):
    """Run a good trial, and then one that learns nothing."""
    study = optuna.create_study(pruner=optuna.pruners.MedianPruner(1), **options)
    for lr in (0.05, 1e-6):
        study.enqueue_trial({"lr": lr})
    study.optimize(lambda trial: score(trial, trial.suggest_float("lr", 1e-6, 1)), n_trials=2)
    return study


def assert_pruned(study):
    good, bad = study.trials
    assert (good.state, list(good.intermediate_values)) == (TrialState.COMPLETE, [0, 1, 2])
    assert (bad.state, list(bad.intermediate_values)) == (TrialState.PRUNED, [0])


@pytest.mark.parametrize(("cls", "monitor"), CALLBACKS)
def test_a_bad_trial_is_pruned_in_cross_validation(cls, monitor):
    def score(trial, lr):
        net = classifier(lr=lr, max_epochs=3, callbacks=[("prune", cls(trial, monitor))])
        pipe = make_pipeline(StandardScaler(), net)
        return -cross_val_score(pipe, X, y, cv=2, error_score="raise").mean()

    assert_pruned(study_of(score))


def test_a_torch_net_and_its_clone_report_to_the_study():
    def score(trial, lr):
        pruning = [SkorchPruningCallback(trial, "valid_loss")]
        net = torch_net(lr=10 * lr, max_epochs=3, train_split=ValidSplit(4), callbacks=pruning)
        twin = clone(net).fit(X, y)
        assert twin.callbacks[0] is not net.callbacks[0]
        assert pickle.loads(pickle.dumps(twin)).score(X, y) == twin.score(X, y)
        return twin.history[-1, "valid_loss"]

    assert_pruned(study_of(score))


def test_a_swallowed_pruning_names_the_fix():
    def score(trial, lr):
        net = classifier(lr=lr, callbacks=[KerasPruningCallback(trial, "val_loss")])
        return -cross_val_score(net, X, y, cv=2).mean()

    with pytest.raises(ValueError, match="error_score='raise' to let Optuna"):
        study_of(score)


def in_other_processes(trial, lr):
    net = classifier(lr=lr, max_epochs=3, callbacks=[KerasPruningCallback(trial, "val_loss")])
    return pickle.loads(pickle.dumps(net)).fit(X, y).history[-1, "valid_loss"]


def test_a_pickled_net_reports_to_a_shared_storage(tmp_path):
    journal = optuna.storages.journal.JournalFileBackend(str(tmp_path / "study.log"))
    assert_pruned(study_of(in_other_processes, storage=optuna.storages.JournalStorage(journal)))


def test_a_pickled_net_refuses_a_study_in_memory():
    with pytest.raises(ValueError, match="a copy of its study"):
        study_of(in_other_processes)


@pytest.mark.parametrize(
    ("monitor", "direction"), [("valid_acc", "minimize"), ("val_loss", "maximize")]
)
def test_a_score_that_runs_against_the_study_is_refused(monitor, direction):
    trial = optuna.create_study(direction=direction).ask()
    with pytest.raises(ValueError, match="would prune the trials with the best"):
        classifier(callbacks=[SkorchPruningCallback(trial, monitor)]).fit(X, y)
