"""What a net shows of itself in trackers and in the HTML view."""

import re

import keras
import numpy as np
import pytest
from accelerate import Accelerator
from helpers import On, classification, classifier, torch_net
from sklearn import config_context
from sklearn.pipeline import make_pipeline
from sklearn.utils import estimator_html_repr
from skorch.callbacks import EarlyStopping
from skorch.dataset import ValidSplit
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

X, y = classification()
#: Stops in the second epoch, before the callbacks that follow it have run.
IMPATIENT = {"patience": 1, "threshold": 10}


@pytest.mark.parametrize(
    ("make", "params"),
    [
        (classifier, {"metrics": ["accuracy"]}),
        (torch_net, {"train_split": ValidSplit(4), "num_processes": 2}),
    ],
)
def test_epochs_reach_the_trackers_of_the_accelerator(make, params, tmp_path):
    accelerator = Accelerator(log_with="tensorboard", project_dir=tmp_path)
    accelerator.init_trackers("run")
    own = On("on_epoch_end", lambda net, **_: net.history.record("own", np.float32(0.25)))
    net = make(accelerator=accelerator, callbacks=[own, EarlyStopping(**IMPATIENT)], **params)
    net.set_params(max_epochs=9).fit(X, y)
    accelerator.end_training()

    events = EventAccumulator(str(tmp_path / "run")).Reload()
    keys = {"train_loss", "valid_loss", "valid_acc", "dur", "own"}
    keys |= {"train_accuracy", "valid_accuracy"} if "metrics" in params else set()
    assert set(events.Tags()["scalars"]) == keys
    for key in keys:
        assert [each.step for each in events.Scalars(key)] == [1, 2]
        logged = [each.value for each in events.Scalars(key)]
        np.testing.assert_allclose(logged, net.history[:, key], rtol=1e-6)


def test_trackers_that_were_never_started_are_pointed_out(tmp_path):
    accelerator = Accelerator(log_with="tensorboard", project_dir=tmp_path)
    with pytest.warns(UserWarning, match="init_trackers"):
        classifier(accelerator=accelerator).fit(X, y)


def view(net):
    """Return the text after scikit-learn's own diagram."""
    return re.sub("<.*?>", "", net._repr_mimebundle_()["text/html"].rpartition("</body>")[2])


def test_the_html_view_of_a_fitted_net():
    net = classifier(mixed_precision="bf16", device="cpu", max_epochs=3)
    assert not view(net)
    # 6 * 8 + 8 + 8 * 3 + 3 weights of four bytes.
    assert view(net.fit(X, y)).split(" &middot; ") == [
        "Size 83 weights, 332 B",
        "Device cpu",
        "Precision float32, mixed with bf16",
        "Engine traced",
    ]
    assert "Engine eager, because a fit of fewer" in view(net.set_params(max_epochs=1).fit(X, y))
    assert "Size 83 weights" in view(torch_net().fit(X, y))
    in_pipeline = estimator_html_repr(make_pipeline(net))
    assert "83 weights" in in_pipeline
    assert "cuda_dependent" not in in_pipeline
    with config_context(display="text"):
        assert list(net._repr_mimebundle_()) == ["text/plain"]


def test_the_html_view_names_a_keras_policy():
    keras.config.set_dtype_policy("mixed_bfloat16")
    try:
        assert "float32, mixed_bfloat16" in view(classifier().initialize(X, y))
    finally:
        keras.config.set_dtype_policy("float32")
