"""Fits that need the eager engine get it, and their Python runs on every batch."""

from skorch_keras_accel import KerasClassifier

import numpy as np
import pytest
from engines import X, both_engines, y
from helpers import On, assert_same_weights, classifier, mlp


def test_hooks_keep_being_called():
    calls = []

    def register(net, **_):
        net.module_.weights[0].value.register_hook(lambda gradient: calls.append(1))

    net = classifier(max_epochs=4, callbacks=[On("on_train_begin", register)]).fit(X, y)
    assert (len(calls), net.engine_) == (24, "eager")


def test_run_eagerly_is_obeyed():
    model = mlp((6,), 3)
    model.compile("adam", run_eagerly=True)
    assert "run_eagerly" in both_engines(model).engine_reason_


@pytest.mark.parametrize(
    "method", ["train_step", "train_step_single", "infer", "get_loss", "validation_step"]
)
def test_an_overridden_step_method_runs_on_every_batch(method):
    calls = []

    def counted(self, *args, **kwargs):
        calls.append(1)
        return getattr(KerasClassifier, method)(self, *args, **kwargs)

    cls = type("Net", (KerasClassifier,), {method: counted})
    params = {"batch_size": 8, "max_epochs": 4, "verbose": 0, "random_state": 0}
    net = cls(mlp, **params).fit(X, y, X_val=X, y_val=y)
    assert net.engine_reason_.startswith(f"Net overrides {method};")
    assert len(calls) == (48 if method in ("infer", "get_loss") else 24)
    assert_same_weights(net, classifier(**params).fit(X, y), 1e-6)


def test_a_step_written_for_skorch_gets_encoded_labels_weights_and_metrics():
    class Net(KerasClassifier):
        def train_step_single(self, batch):
            self._set_training(True)
            Xi, yi = batch
            y_pred = self.infer(Xi)
            loss = self.get_loss(y_pred, yi, X=Xi, training=True)
            loss.backward()
            return {"loss": loss, "y_pred": y_pred}

    reference = classifier(metrics=["acc"], gradient_accumulation_steps=2, module__norm=True)
    data = X, np.array(list("abc"))[y], np.arange(44)
    net = Net(**reference.get_params()).fit(*data)
    assert_same_weights(net, reference.fit(*data), 1e-6)
    assert net.history[:, "train_acc"] == reference.history[:, "train_acc"]


def test_a_short_fit_is_not_traced(recordings):
    net = classifier(max_epochs=1).fit(X, y)
    assert (net.engine_, len(recordings)) == ("eager", 0)
    assert "fewer than" in net.engine_reason_
