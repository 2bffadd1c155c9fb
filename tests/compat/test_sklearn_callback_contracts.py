"""Contracts of `_compat/sklearn_callbacks.py`, checked on scikit-learn's own estimators."""

from skorch_keras_accel._compat import sklearn_callbacks
from skorch_keras_accel._compat.skorch import forbid_training

import pytest
import sklearn
import torch
from sklearn.callback import FitCallback, ScoringMonitor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn_callbacks import OLD_SKLEARN
from skorch import NeuralNetRegressor
from skorch.exceptions import SkorchTrainingImpossibleError


def test_the_attributes_that_an_estimator_has_for_its_callbacks():
    class Looks(FitCallback):
        def on_fit_task_begin(self, estimator, context):
            self.names = set(vars(estimator))

    looks = Looks()
    scaler = StandardScaler().set_callbacks(looks)
    make_pipeline(scaler).fit([[0.0], [1.0]])
    assert sklearn_callbacks.callbacks_in(vars(scaler)) == [looks]
    assert looks.names - vars(scaler).keys() == set(sklearn_callbacks.FIT_ATTRIBUTES)


def test_metadata_is_routed_to_hooks_from_version_1_10_on():
    assert sklearn_callbacks.ROUTES_METADATA != OLD_SKLEARN
    if OLD_SKLEARN:
        return
    estimator = StandardScaler().set_callbacks(ScoringMonitor(scoring_val="accuracy"))
    with sklearn.config_context(enable_metadata_routing=True):
        routed = sklearn_callbacks.routed_to_hooks(estimator, {"X_val": 1, "y_val": 2, "other": 3})
    assert routed == {"on_fit_task_begin": {}, "on_fit_task_end": {"X_val": 1, "y_val": 2}}


def test_a_net_can_be_forbidden_to_train():
    net = NeuralNetRegressor(torch.nn.Linear(1, 1))
    forbid_training(net)
    with pytest.raises(SkorchTrainingImpossibleError):
        net.check_training_readiness()
